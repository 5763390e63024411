"""Refuses a request whose images the shards could not run, before it is queued."""

from tgi_py.errors import InvalidRequest
from tgi_py.front.scheduler.images import feature_bytes
from tgi_py.protocol.media import bidirectional_ranges
from tgi_py.protocol.request import Request
from tgi_py.protocol.worker import Capabilities
from tgi_py.specs.vision.spec import VisionSpec

_MIB = 1 << 20


def check_images(request: Request, capabilities: Capabilities, vision: VisionSpec | None) -> None:
    """Raises `InvalidRequest`. `vision` is None for a model that transformers runs."""
    if not request.images:
        return
    if not capabilities.takes_images:
        raise InvalidRequest("this model does not take images", field="inputs")
    previous_end = 0
    for number, image in enumerate(request.images, 1):
        span, pixels = image.span, image.pixels
        fits = previous_end <= span.start < span.end <= len(request.prompt)
        if vision and fits:
            num_tokens = request.prompt[span.start : span.end].count(vision.image_token_id)
            fits = num_tokens == vision.num_rows(pixels.shape, pixels.layout)
        if not fits:
            raise InvalidRequest(
                f"the prompt does not have the tokens that image {number} needs", field="inputs"
            )
        previous_end = span.end

    needed, limit = feature_bytes(request.images, capabilities), capabilities.image_cache_bytes
    if needed > limit:
        raise InvalidRequest(
            f"the request's images take {needed / _MIB:.1f} MiB once encoded, and the server has "
            f"room for {limit / _MIB:.1f} MiB: send fewer or smaller images, or raise "
            "--image-cache-size",
            field="inputs",
        )
    spans = [image.span for image in request.images]
    ranges = bidirectional_ranges(capabilities.span_attention, spans, len(request.prompt))
    if (longest := max(map(len, ranges), default=0)) > capabilities.max_step_tokens:
        raise InvalidRequest(
            f"{longest} tokens of this prompt attend to each other, and a step holds "
            f"{capabilities.max_step_tokens}: raise --max-batch-prefill-tokens",
            field="inputs",
        )
