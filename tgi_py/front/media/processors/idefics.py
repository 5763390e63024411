"""Idefics 1, 2 and 3, and SmolVLM."""

import re
from collections.abc import Sequence

from PIL import Image

from tgi_py.front.media.processors.base import (
    ImageProcessor,
    Layout,
    Positive,
    ProcessedImage,
    Shape,
    Tiles,
    pad,
    round_up,
    split_into_tiles,
)
from tgi_py.front.media.source import BadImage

_BOUNDARY = "<fake_token_around_image>"
_MAX_EDGE = 4096  # transformers' own, whatever the config asks


class Idefics3Processor(ImageProcessor):
    """The image at a fixed longest edge, stretched to whole tiles, and then a thumbnail."""

    defaults = {
        "resample": Image.Resampling.LANCZOS.value,
        "do_resize": True,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }

    def _configure(self) -> None:
        self._side = self._edge("max_image_size", "longest_edge")
        self._check_tower_takes("max_image_size", self._side, self._side)
        self._resizes = self._option("do_resize", bool)
        self._longest_edge = self._edge("size", "longest_edge")
        self._splits = self._option("do_image_splitting", bool)
        self._boundary = self._token(_BOUNDARY, "fake_image_token")
        self._thumbnail_tag = self._model.named_tokens.get("global_image_token", "<global-img>")

    def _tile(self, image: Image.Image) -> Tiles:
        side = self._side
        if self._resizes:
            height, width = _with_longest_edge(image.height, image.width, self._longest_edge, 2)
            if max(height, width) > _MAX_EDGE:
                height, width = _with_longest_edge(height, width, _MAX_EDGE)
            image = self._resize(image, height, width)
        if self._splits:
            height, width = _with_longest_edge(
                image.height, image.width, round_up(max(image.size), side)
            )
            image = self._resize(image, round_up(height, side), round_up(width, side))
        thumbnail = self._resize(image, side, side)
        if not self._splits or image.size == (side, side):
            return Tiles([thumbnail], (0, 0))
        grid = (image.height // side, image.width // side)
        return Tiles([*split_into_tiles(image, side), thumbnail], grid)

    def _text(self, shape: Shape, layout: Layout) -> str:
        run = self.image_token * (self._vision.num_rows(shape, layout) // shape[0])
        (num_rows, num_columns), boundary = layout, self._boundary
        text = ""
        for row in range(1, num_rows + 1):
            for column in range(1, num_columns + 1):
                text += f"{boundary}<row_{row}_col_{column}>{run}"
            text += "\n\n" if row == num_rows else "\n"
        return f"{text}{boundary}{self._thumbnail_tag}{run}{boundary}"


class Idefics2Processor(ImageProcessor):
    """The image with its edges within bounds, after its four quarters if the model splits."""

    defaults = {
        "resample": Image.Resampling.BILINEAR.value,
        "size": {"shortest_edge": 378, "longest_edge": 980},
        "do_image_splitting": False,
        "image_seq_len": 64,
    }

    def _configure(self) -> None:
        self._shortest_edge = self._edge("size", "shortest_edge")
        self._longest_edge = self._edge("size", "longest_edge")
        self._splits = self._option("do_image_splitting", bool)
        self._num_tokens: int = self._option("image_seq_len", Positive)
        self._boundary = self._token(_BOUNDARY, "image_boundary_token")

    def expand(self, prompt: str, images: Sequence[ProcessedImage]) -> str:
        boundary = self._boundary
        expanded = super().expand(prompt, images).replace(boundary * 2, boundary)
        return re.sub(rf"(?<={re.escape(boundary)})(?=[^\s<])", " ", expanded)

    def _tile(self, image: Image.Image) -> Tiles:
        if not self._splits:
            return Tiles([self._within_bounds(image)])
        if min(image.size) < 2:
            raise BadImage("must be at least 2 pixels wide and high for this model")
        (width, height), x, y = image.size, image.width // 2, image.height // 2
        boxes = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        parts = [self._within_bounds(part) for part in (*map(image.crop, boxes), image)]
        height, width = max(part.height for part in parts), max(part.width for part in parts)
        sizes = tuple(length for part in parts for length in (part.height, part.width))
        return Tiles([pad(part, height, width) for part in parts], sizes)

    def _within_bounds(self, image: Image.Image) -> Image.Image:
        width, height = image.size
        if max(height, width) > self._longest_edge:
            height, width = _with_longest_edge(height, width, self._longest_edge)
        shortest = self._shortest_edge
        return self._resize(image, max(height, shortest), max(width, shortest))

    def _text(self, shape: Shape, layout: Layout) -> str:
        return (self._boundary + self.image_token * self._num_tokens) * shape[0] + self._boundary


class IdeficsProcessor(ImageProcessor):
    """One square, and one token: the model reads images by cross-attention."""

    defaults = {"resample": Image.Resampling.BICUBIC.value, "image_size": 224}
    adds_special_tokens = False

    def _configure(self) -> None:
        self._side: int = self._option("image_size", Positive)
        self._boundary = self._token(_BOUNDARY)
        self._marker_format = f"{self._boundary}{{}}{self._boundary}"

    def expand(self, prompt: str, images: Sequence[ProcessedImage]) -> str:
        return prompt.replace(self._boundary * 2, self._boundary)

    def join_plain_prompt(self, texts: Sequence[str]) -> str:
        bos = self._model.named_tokens.get("bos_token", "")
        return bos + self.marker.join(text.strip(" ") for text in texts)

    def _tile(self, image: Image.Image) -> Tiles:
        return Tiles([self._resize(image, self._side, self._side)])

    def _text(self, shape: Shape, layout: Layout) -> str:
        return self.image_token


def _with_longest_edge(height: int, width: int, edge: int, multiple: int = 1) -> tuple[int, int]:
    """The size of the same proportions, with the short edge rounded up to `multiple`.

    It divides in transformers' order, since the result is truncated.
    """
    ratio = width / height
    short = max(round_up(int(edge / ratio if width >= height else edge * ratio), multiple), 1)
    return (short, edge) if width >= height else (edge, short)
