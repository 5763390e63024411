"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math

from PIL import Image

from tgi_py.front.media.processors.base import ImageProcessor, Positive, Tiles


class QwenProcessor(ImageProcessor):
    """The image near its own size, in whole tokens, within a budget of pixels."""

    defaults = {
        "resample": Image.Resampling.BICUBIC.value,
        "size": {},  # its "edges" are counts of pixels
        "min_pixels": None,
        "max_pixels": None,
    }

    def _configure(self) -> None:
        size = self._size("size")
        least: int | None = self._option("min_pixels", Positive | None)
        most: int | None = self._option("max_pixels", Positive | None)
        self._min_pixels = least or size.shortest_edge or 56 * 56
        self._max_pixels = most or size.longest_edge or 28 * 28 * 1280
        self._marker_format = (
            f"{self._token('<|vision_start|>')}{{}}{self._token('<|vision_end|>')}"
        )

    def _tile(self, image: Image.Image) -> Tiles:
        unit, lengths = self._vision.patch * self._vision.merge, (image.height, image.width)
        area = image.height * image.width
        rows, columns = (round(length / unit) for length in lengths)
        if rows * columns * unit**2 > self._max_pixels:
            shrink = math.sqrt(area / self._max_pixels)
            rows, columns = (max(1, math.floor(length / shrink / unit)) for length in lengths)
        elif rows * columns * unit**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / area)
            rows, columns = (math.ceil(length * grow / unit) for length in lengths)
        return Tiles([self._resize(image, rows * unit, columns * unit)])
