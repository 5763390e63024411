"""PaliGemma, Gemma 3 and Gemma 4."""

import math
from collections.abc import Sequence
from typing import Literal

from PIL import Image

from tgi_py.front.media.processors.base import (
    ImageProcessor,
    Layout,
    ProcessedImage,
    Shape,
    Tiles,
)


class _SquareProcessor(ImageProcessor):
    """The image, stretched to the tower's square."""

    def _configure(self) -> None:
        size = self._size("size")
        self._check_tower_takes("size", size.height, size.width)

    def _tile(self, image: Image.Image) -> Tiles:
        return Tiles([self._resize(image, self._tower_side, self._tower_side)])


class PaliGemmaProcessor(_SquareProcessor):
    """Its prompt is the images, BOS, the text and a newline."""

    defaults = {"resample": Image.Resampling.BICUBIC.value, "size": 224}
    adds_special_tokens = False

    def expand(self, prompt: str, images: Sequence[ProcessedImage]) -> str:
        bos = self._model.named_tokens.get("bos_token", "<bos>")
        before, last, text = prompt.removeprefix(bos).rpartition(self.placeholder)
        return super().expand(f"{before}{last}{bos}{text.removeprefix(bos)}\n", images)


class Gemma3Processor(_SquareProcessor):
    """A template writes only the token that begins an image."""

    defaults = {"resample": Image.Resampling.BILINEAR.value, "size": 224}

    def _configure(self) -> None:
        super()._configure()
        self.placeholder = self._token("<start_of_image>", "boi_token")
        self._end = self._token("<end_of_image>", "eoi_token")

    def _text(self, shape: Shape, layout: Layout) -> str:
        return f"\n\n{self.placeholder}{super()._text(shape, layout)}{self._end}\n\n"


class Gemma4Processor(ImageProcessor):
    """The image in its own proportions, as large as a budget of tokens allows."""

    defaults = {"resample": Image.Resampling.BICUBIC.value, "max_soft_tokens": 280}

    def _configure(self) -> None:
        self._budget: int = self._option("max_soft_tokens", Literal[70, 140, 280, 560, 1120])
        self._begin = self._token("<|image>", "boi_token")
        self._end = self._token("<image|>", "eoi_token")

    def _tile(self, image: Image.Image) -> Tiles:
        (width, height), unit = image.size, self._vision.patch * self._vision.merge
        scale = math.sqrt(self._budget * unit**2 / (height * width))
        rows, columns = math.floor(scale * height / unit), math.floor(scale * width / unit)
        if not rows:
            rows, columns = 1, min(width // height, self._budget)
        elif not columns:
            rows, columns = min(height // width, self._budget), 1
        return Tiles([self._resize(image, rows * unit, columns * unit)])

    def _text(self, shape: Shape, layout: Layout) -> str:
        return f"{self._begin}{super()._text(shape, layout)}{self._end}"
