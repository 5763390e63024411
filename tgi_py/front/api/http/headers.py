"""The `x-` response headers of TGI and LoRAX."""

import os
from urllib.parse import quote

from tgi_py.front.api.context import RequestContext


def initial_headers(context: RequestContext) -> dict[str, str]:
    """The headers that are known before generation, which are all that a stream gets."""
    info, settings = context.engine.info, context.settings
    hardware = "cpu" if info.device == "cpu" else "gpu"
    headers = {
        "x-compute-type": _header_value(os.environ.get("COMPUTE_TYPE") or f"{hardware}+optimized"),
        "x-compute-characters": str(context.num_prompt_characters),
        "x-model-id": _header_value(info.model_id),
    }
    if adapter := context.adapter:
        source = adapter.source or settings.default_adapter_source or settings.adapter_source
        headers |= {
            "x-adapter-id": _header_value(",".join(adapter.ids)),
            "x-adapter-source": source,
        }
    return headers


def final_headers(context: RequestContext) -> dict[str, str]:
    """The headers of a non-streaming response: the initial ones, timings and token counts."""
    timings, generations = context.timings(), context.generations
    prompt, generated = context.num_prompt_tokens, context.num_generated_tokens
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validation,
        "x-queue-time": timings.queue,
        "x-inference-time": timings.inference,
        "x-time-per-token": timings.per_token,
        "x-time-to-first-token": timings.first_token,
        "x-time-per-output-token": (timings.total - timings.first_token) / max(generated - 1, 1),
    }
    headers = {name: str(int(time * 1000)) for name, time in seconds.items()}
    in_seconds = context.settings.behaviour.compute_time_in_seconds
    return initial_headers(context) | {
        **headers,
        "x-compute-time": f"{timings.total:.6f}" if in_seconds else headers["x-total-time"],
        "x-prompt-tokens": str(prompt),
        "x-generated-tokens": str(generated),
        "x-total-tokens": str(prompt + generated),
        "x-skipped-tokens": str(sum(generation.accepted_drafts for generation in generations)),
    }


def _header_value(text: str) -> str:
    """Escapes and truncates text, so that it cannot inject a header or overflow a buffer."""
    return quote(text, safe="/:@,+=")[:1000]
