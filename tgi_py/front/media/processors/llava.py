"""LLaVA and LLaVA-NeXT."""

import math

from PIL import Image

from tgi_py.front.media.processors.base import (
    ImageProcessor,
    Positive,
    Size,
    Tiles,
    UnusableConfig,
    pad,
    split_into_tiles,
)

_CLIP_DEFAULTS = {
    "resample": Image.Resampling.BICUBIC.value,
    "size": {"shortest_edge": 224},
    "crop_size": 224,
}


class LlavaProcessor(ImageProcessor):
    """The middle square of the image, as CLIP has it, or all of it stretched, as SigLIP does."""

    defaults = _CLIP_DEFAULTS | {"do_center_crop": None, "do_pad": False}

    def _configure(self) -> None:
        kind = str(self._model.options.get("image_processor_type"))
        self._resized = size = self._size("size", bare_number_is_square=False)
        crops: bool | None = self._option("do_center_crop", bool | None)
        if crops or (crops is None and not kind.startswith("Siglip")):
            size = self._size("crop_size")
        self._check_tower_takes("crop_size" if crops else "size", size.height, size.width)
        if not (self._resized.shortest_edge or (self._resized.height and self._resized.width)):
            raise UnusableConfig("`size` lacks `shortest_edge`")
        self._background = None
        if self._option("do_pad", bool) and not kind.startswith(("CLIP", "Siglip")):
            mean = self._model.options.get("image_mean") or (0.48145466, 0.4578275, 0.40821073)
            self._background = tuple(int(channel * 255) for channel in mean)

    def _tile(self, image: Image.Image) -> Tiles:
        if self._background:
            # The square of a long image could be far larger than the limit on pixels.
            image = _reduced(image, max_edge=8192)
            image = pad(image, max(image.size), max(image.size), True, self._background)
        image = self._resize(image, *_scaled(image, self._resized))
        side = self._tower_side
        left, top = (image.width - side) // 2, (image.height - side) // 2
        return Tiles([image.crop((left, top, left + side, top + side))])


class LlavaNextProcessor(ImageProcessor):
    """A thumbnail, and then the tiles of the canvas that keeps the most of the image."""

    defaults = _CLIP_DEFAULTS | {
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    }

    def _configure(self) -> None:
        size, crop = self._size("size", bare_number_is_square=False), self._size("crop_size")
        edge = size.shortest_edge
        self._check_tower_takes("size", size.height or edge, size.width or edge)
        self._check_tower_takes("crop_size", crop.height, crop.width)
        self._canvases: list[tuple[int, int]] = self._option(
            "image_grid_pinpoints", list[tuple[Positive, Positive]]
        )
        side = self._tower_side
        if not self._canvases or any(length % side for each in self._canvases for length in each):
            raise UnusableConfig(f"`image_grid_pinpoints` must be multiples of {side}")

    def _tile(self, image: Image.Image) -> Tiles:
        (width, height), side = image.size, self._tower_side

        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[1] / width, canvas[0] / height)
            kept = min(int(width * scale) * int(height * scale), width * height)
            return kept, -canvas[0] * canvas[1]

        canvas_height, canvas_width = max(self._canvases, key=merit)
        across, down = canvas_width / width, canvas_height / height
        if across < down:
            fitted = min(math.ceil(height * across), canvas_height), canvas_width
        else:
            fitted = canvas_height, min(math.ceil(width * down), canvas_width)
        canvas = pad(self._resize(image, *fitted), canvas_height, canvas_width, centred=True)
        return Tiles(
            [self._resize(image, side, side), *split_into_tiles(canvas, side)],
            (canvas_height // side, canvas_width // side, height, width),
        )


def _scaled(image: Image.Image, size: Size) -> tuple[int, int]:
    if not (short := size.shortest_edge):
        return size.height or 0, size.width or 0
    long = int(short * max(image.size) / min(image.size))
    return (long, short) if image.width <= image.height else (short, long)


def _reduced(image: Image.Image, max_edge: int) -> Image.Image:
    factor = math.ceil(max(image.size) / max_edge)
    return image.reduce(factor) if factor > 1 else image
