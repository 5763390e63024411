"""Images on their way from the front, which decodes and resizes them, to a shard's vision tower."""

from collections.abc import Sequence

from msgspec import Struct

from tgi_py.specs.vision.spec import SpanAttention


class ImagePixels(Struct, frozen=True, kw_only=True):
    """One image, resized and tiled as the model's processor would. The shard normalises it."""

    digest: bytes  # of the other fields; it keys the shard's embeddings and the prefix cache
    data: bytes  # uint8 RGB, as [tiles, height, width, 3]
    shape: tuple[int, int, int]  # tiles, height, width
    layout: tuple[int, ...] = ()  # what else the family's tower needs, such as the grid of tiles


class ImageSpan(Struct, frozen=True, kw_only=True):
    """Where an image lies in a prompt.

    Each of the model's image tokens in [start, end) takes the next row of the tower's output.
    The span's other tokens, such as the separators between tiles, are embedded as text.
    """

    digest: bytes
    start: int
    end: int
    grid: tuple[int, int] = (0, 0)  # rows and columns of image tokens, for M-RoPE; Mllama's tiles


class PromptImage(Struct, frozen=True):
    """An image of a request. The front keeps the pixels, since a restarted shard has lost them."""

    span: ImageSpan
    pixels: ImagePixels


class EncodeImage(Struct, frozen=True):
    """The control call that puts an image's features into rank 0's cache."""

    pixels: ImagePixels
    num_tokens: int  # in its span that take a row each; another number of rows is an error
    # The digests of the images to keep; all others are evicted first. It is the whole list, so
    # that a call which was cancelled, at any point, leaves nothing behind for long.
    keep: tuple[bytes, ...] = ()


def bidirectional_ranges(
    attention: SpanAttention, spans: Sequence[ImageSpan], prompt_length: int
) -> list[range]:
    """The runs of a prompt's positions that attend to each other. No row may end inside one."""
    if attention is SpanAttention.CAUSAL or not spans:
        return []
    if attention is SpanAttention.PROMPT:
        return [range(prompt_length)]
    return [range(span.start, span.end) for span in spans]
