"""The `x-` headers of TGI and LoRAX."""

import os
from urllib.parse import quote

from tgi_py.front.api.context import RequestContext


def at_start(call: RequestContext) -> dict[str, str]:
    info, settings = call.engine.info, call.settings
    hardware = "cpu" if info.device == "cpu" else "gpu"
    headers = {
        "x-compute-type": _printable(os.environ.get("COMPUTE_TYPE") or f"{hardware}+optimized"),
        "x-compute-characters": str(call.characters),
        "x-model-id": _printable(info.model_id),
    }
    if adapter := call.generations[0].request.adapter:
        source = adapter.source or settings.default_adapter_source or settings.adapter_source
        headers |= {"x-adapter-id": _printable(",".join(adapter.ids)), "x-adapter-source": source}
    return headers


def at_end(call: RequestContext) -> dict[str, str]:
    timings, generations = call.timings(), call.generations
    prompt = len(generations[0].request.prompt)
    generated = sum(generation.generated for generation in generations)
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
    in_seconds = call.settings.behaviour.compute_time_in_seconds
    return at_start(call) | {
        **headers,
        "x-compute-time": f"{timings.total:.6f}" if in_seconds else headers["x-total-time"],
        "x-prompt-tokens": str(prompt),
        "x-generated-tokens": str(generated),
        "x-total-tokens": str(prompt + generated),
        "x-skipped-tokens": str(sum(generation.accepted_drafts for generation in generations)),
    }


def _printable(text: str) -> str:
    """A caller's text can then neither end the header nor overflow a client's buffer."""
    return quote(text, safe="/:@,+=")[:1000]
