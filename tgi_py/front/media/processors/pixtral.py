"""Pixtral and Mistral 3."""

from PIL import Image

from tgi_py.front.media.processors.base import ImageProcessor, Layout, Shape, Tiles, round_up


class PixtralProcessor(ImageProcessor):
    """The image at its own size up to a longest edge, with a token after each row of tokens."""

    defaults = {"resample": Image.Resampling.BICUBIC.value, "size": {"longest_edge": 1024}}

    def _configure(self) -> None:
        longest = self._size("size").longest_edge
        self._max_height = longest or self._edge("size", "height")
        self._max_width = longest or self._edge("size", "width")
        self._unit = self._vision.patch * self._vision.merge
        self._break, self._end = self._token("[IMG_BREAK]"), self._token("[IMG_END]")

    def _tile(self, image: Image.Image) -> Tiles:
        excess = max(image.height / self._max_height, image.width / self._max_width, 1)
        height, width = (max(int(length / excess), 1) for length in (image.height, image.width))
        return Tiles(
            [self._resize(image, round_up(height, self._unit), round_up(width, self._unit))]
        )

    def _text(self, shape: Shape, layout: Layout) -> str:
        row = self.image_token * (shape[2] // self._unit)
        return self._break.join([row] * (shape[1] // self._unit)) + self._end
