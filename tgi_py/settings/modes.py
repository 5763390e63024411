"""Every behaviour that depends on `--mode`, which selects compatibility with TGI or with LoRAX."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Mode:
    """The points on which TGI and LoRAX differ. The defaults are TGI's."""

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
        offsets_in_bytes=False,
        compute_time_in_seconds=False,
    ),
}
