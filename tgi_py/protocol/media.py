"""Images on their way from the front, which decodes and resizes them, to a shard's vision tower."""

from msgspec import Struct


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
    grid: tuple[int, int] = (0, 0)  # rows and columns of image tokens, for M-RoPE


class PromptImage(Struct, frozen=True):
    """An image of a request. The front keeps the pixels, since a restarted shard has lost them."""

    span: ImageSpan
    pixels: ImagePixels
