"""Llama 3.2 Vision (Mllama) and Llama 4."""

from collections.abc import Sequence

from PIL import Image

from tgi_py.front.media.processors.base import (
    ImageProcessor,
    Layout,
    Positive,
    Shape,
    Tiles,
    pad,
    split_into_tiles,
)


class _CanvasProcessor(ImageProcessor):
    """The image at the top left of the canvas of tiles that changes its scale the least."""

    def _read_canvases(self, max_tiles: int) -> None:
        self._side = self._edge("size", "height")
        self._grids = [
            (rows, columns)
            for rows in range(1, max_tiles + 1)
            for columns in range(1, max_tiles // rows + 1)
        ]

    def _on_canvas(self, image: Image.Image, fills_canvas: bool = False) -> Tiles:
        (width, height), side = image.size, self._side
        scales = {
            grid: min(grid[0] * side / height, grid[1] * side / width) for grid in self._grids
        }
        scale = max(scales.values())
        if not fills_canvas:
            scale = min((each for each in scales.values() if each >= 1), default=scale)
        rows, columns = min(
            (grid for grid in self._grids if scales[grid] == scale),
            key=lambda grid: grid[0] * grid[1],
        )
        room_down, room_across = rows * side, columns * side
        if not fills_canvas:  # a small image grows to one tile, and no further
            room_down = min(max(height, side), room_down)
            room_across = min(max(width, side), room_across)
        across, down = room_across / width, room_down / height
        if across < down:
            fitted = min(int(height * across) or 1, room_down), room_across
        else:
            fitted = room_down, min(int(width * down) or 1, room_across)
        canvas = pad(self._resize(image, *fitted), rows * side, columns * side)
        return Tiles(split_into_tiles(canvas, side), (rows, columns))


class MllamaProcessor(_CanvasProcessor):
    """An image is one token: the model reads its tiles by cross-attention."""

    defaults = {"resample": Image.Resampling.BILINEAR.value, "size": 224, "max_image_tiles": 4}
    default_image_token = "<|image|>"
    adds_special_tokens = False

    def _configure(self) -> None:
        self._read_canvases(self._option("max_image_tiles", Positive))

    def join_plain_prompt(self, texts: Sequence[str]) -> str:
        """BOS follows the images that open the prompt."""
        bos, texts = self._model.named_tokens.get("bos_token", ""), list(texts)
        if not any(bos in text for text in texts):
            first = next((index for index, text in enumerate(texts) if text), -1)
            texts[first] = bos + texts[first]
        return self.marker.join(texts)

    def _tile(self, image: Image.Image) -> Tiles:
        return self._on_canvas(image)

    def _grid(self, shape: Shape, layout: Layout) -> tuple[int, int]:
        return layout[0], layout[1]

    def _text(self, shape: Shape, layout: Layout) -> str:
        return self.image_token


class Llama4Processor(_CanvasProcessor):
    """The tiles, and a thumbnail if there are several."""

    defaults = {
        "resample": Image.Resampling.BILINEAR.value,
        "size": 336,
        "max_patches": 16,
        "resize_to_max_canvas": False,
        "patch_size": 14,
        "pixel_shuffle_ratio": 0.5,
    }
    default_image_token = "<|patch|>"

    def _configure(self) -> None:
        self._read_canvases(self._option("max_patches", Positive))
        self._fills_canvas = self._option("resize_to_max_canvas", bool)
        num_patches: int = (self._side // self._option("patch_size", Positive)) ** 2
        self._num_tokens = round(num_patches * self._option("pixel_shuffle_ratio", float) ** 2)
        self.placeholder = self._token("<|image|>")
        self._start, self._end = self._token("<|image_start|>"), self._token("<|image_end|>")
        self._next_column = self._token("<|tile_x_separator|>")
        self._next_row = self._token("<|tile_y_separator|>")

    def _tile(self, image: Image.Image) -> Tiles:
        tiles, grid = self._on_canvas(image, self._fills_canvas)
        thumbnail = [self._resize(image, self._side, self._side)] if len(tiles) > 1 else []
        return Tiles([*tiles, *thumbnail], grid)

    def _text(self, shape: Shape, layout: Layout) -> str:
        run, (rows, columns) = self.image_token * self._num_tokens, layout
        row = self._next_column.join([run] * columns) + self._next_row
        tiles = row * rows if shape[0] > 1 else ""
        return f"{self._start}{tiles}{self.placeholder}{run}{self._end}"
