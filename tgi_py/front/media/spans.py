"""Finds the images in a tokenised prompt, and truncates a prompt around them."""

from collections.abc import Sequence

from msgspec.structs import replace

from tgi_py.errors import InvalidRequest
from tgi_py.front.media.processors.base import ProcessedImage
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.media import ImageSpan, PromptImage


def place_images(
    ids: list[int],
    images: Sequence[ProcessedImage],
    image_token_id: int,
    tokenizer: Tokenizer,
    max_tokens: int | None = None,
) -> tuple[list[int], tuple[PromptImage, ...]]:
    """The prompt's last `max_tokens` tokens at most, and the images that lie in those.

    An image is kept whole, with the tokens that open and close it, or dropped whole.
    """
    spans = _find_spans(ids, images, image_token_id)
    if max_tokens is None or len(ids) <= max_tokens:
        return ids, tuple(map(PromptImage, spans, (image.pixels for image in images)))
    pairs = list(zip(spans, images, strict=True))
    opens = [span.start - image.num_opening_tokens for span, image in pairs]
    closes = [span.end + image.num_closing_tokens for span, image in pairs]
    keeps_bos = max_tokens > 1 and ids[0] in tokenizer.special_ids and opens[0] > 0
    cut = len(ids) - max_tokens + keeps_bos
    for start, end, next_start in zip(opens, closes, [*opens[1:], len(ids)], strict=True):
        if start < cut < end:
            cut = min(end, max(next_start, cut))  # in Idefics, neighbours share a boundary token
    if cut >= len(ids):
        raise InvalidRequest(
            f"The prompt ends with an image that does not fit in the {max_tokens} tokens that it "
            "is to be truncated to"
        )
    shift = cut - keeps_bos
    kept = tuple(
        PromptImage(replace(span, start=span.start - shift, end=span.end - shift), image.pixels)
        for span, image in pairs
        if span.start >= cut
    )
    return ids[:keeps_bos] + ids[cut:], kept


def _find_spans(
    ids: list[int], images: Sequence[ProcessedImage], image_token_id: int
) -> list[ImageSpan]:
    """Each runs from an image's first image token to its last."""
    positions = [position for position, token in enumerate(ids) if token == image_token_id]
    if len(positions) != (expected := sum(image.num_tokens for image in images)):
        raise InvalidRequest(
            f"The prompt has {len(positions)} image tokens, but its images take {expected}: "
            "the chat template, or one of its variables, writes some of its own"
        )
    spans, done = [], 0
    for image in images:
        start, done = positions[done], done + image.num_tokens
        end = positions[done - 1] + 1
        spans.append(ImageSpan(digest=image.pixels.digest, start=start, end=end, grid=image.grid))
    return spans
