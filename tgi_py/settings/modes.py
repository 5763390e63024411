"""Every behaviour that depends on `--mode`: that of TGI, of LoRAX, or of OpenAI's API and vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Mode:
    """The points on which the modes differ. The defaults are TGI's."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of `Settings`, where they differ
    metric_prefix: str = "tgi"
    metric_names: Mapping[str, str] = field(default_factory=dict)  # by TGI's name

    # Adapters
    allows_adapter_sources: bool = False  # the Hub and --adapter-source, with no allow-list
    model_field_loads_adapters: bool = False  # OpenAI's `model` may name one not yet loaded

    # Defaults of requests
    samples_without_parameters: bool = True  # a /generate body that has no `parameters`
    greedy_completions: bool = False  # /v1/completions with no temperature and one choice
    root_returns_full_text: bool = True  # POST / puts the prompt before the output
    tgi_penalties: bool = True  # see `SamplingParams`

    # Replies. If False, reasoning stays in `content`, where the programs of TGI's and LoRAX's users
    # parse it, unless the request has tools or reasoning fields.
    always_separates_reasoning: bool = False

    lorax_embed_reply: bool = False  # /embed gives {"embeddings": ...}, and not TEI's bare list

    # Units in replies
    offsets_in_bytes: bool = True  # of /tokenize; otherwise in characters
    compute_time_in_seconds: bool = True  # of x-compute-time; otherwise in milliseconds


MODES = {
    "tgi": Mode(),
    "lorax": Mode(
        defaults={"max_concurrent_requests": 1024, "otlp_service_name": "lorax.router"},
        metric_prefix="lorax",
        metric_names={"queue_size": "queue_length"},
        allows_adapter_sources=True,
        model_field_loads_adapters=True,
        samples_without_parameters=False,
        greedy_completions=True,
        root_returns_full_text=False,
        tgi_penalties=False,
        lorax_embed_reply=True,
        offsets_in_bytes=False,
        compute_time_in_seconds=False,
    ),
    "openai": Mode(
        defaults={
            "generation_config": "auto",
            "max_concurrent_requests": 1024,
            "max_best_of": 128,
            "max_stop_sequences": 32,
            "max_top_n_tokens": 20,
            "max_client_batch_size": 1024,
        },
        always_separates_reasoning=True,
    ),
}
