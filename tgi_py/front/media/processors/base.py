"""What every family's processor does, and what it is told of the model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct
from PIL import Image

from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.media import ImagePixels
from tgi_py.specs.vision.spec import VisionSpec
from tgi_py.system.offload import checkpoint

Positive = Annotated[int, Meta(ge=1)]
Shape = tuple[int, int, int]  # tiles, height, width
Layout = tuple[int, ...]


class UnusableConfig(Exception):
    """Why a model's files do not describe a processor that fits its vision tower."""


class Size(Struct, frozen=True):
    """A size in a processor's config. Which fields are set depends on the family."""

    height: Positive | None = None
    width: Positive | None = None
    shortest_edge: Positive | None = None
    longest_edge: Positive | None = None


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What a processor is made from."""

    options: Mapping[str, Any]  # the processor's config
    vision: VisionSpec | None  # None if transformers runs the model
    tokenizer: Tokenizer
    named_tokens: Mapping[str, str]  # `bos_token` and the like


@dataclass(frozen=True, slots=True)
class ProcessedImage:
    """An image's pixels, and the text that replaces its placeholder in a prompt."""

    pixels: ImagePixels
    text: str
    num_tokens: int  # how many image tokens `text` has
    grid: tuple[int, int]  # as in `ImageSpan`
    # The tokens that open and close the image, before its first image token and after its last
    num_opening_tokens: int
    num_closing_tokens: int


class Tiles(NamedTuple):
    """An image as the tower takes it. All of `images` have one size."""

    images: Sequence[Image.Image]
    layout: Layout = ()


class ImageProcessor(ABC):
    """Resizes and tiles images, and writes their tokens. It is safe to share between threads."""

    # The options that the family reads, with transformers' defaults.
    defaults: ClassVar[Mapping[str, Any]]
    default_image_token: ClassVar[str] = "<image>"
    adds_special_tokens: ClassVar[bool] = True  # whether the tokenizer adds BOS to a plain prompt

    def __init__(self, model: ModelFacts) -> None:
        """Raises `UnusableConfig`."""
        self._model = model
        self.reserved: list[str] = []  # the tokens that only an image may put in a prompt
        image_token = self.default_image_token
        if model.vision:
            image_token = self._text_of(model.vision.image_token_id)
        self.image_token = self._token(image_token)  # each takes a row of the tower's output
        self.image_token_id = model.tokenizer.added_tokens[image_token]
        self.placeholder = image_token  # what a chat template writes for an image
        self._marker_format = "{}"
        try:
            self._resample = Image.Resampling(self._option("resample", int))
        except ValueError:
            raise UnusableConfig("`resample` must be one of Pillow's filters, 0 to 5") from None
        self._configure()

    @property
    def marker(self) -> str:
        """What stands for an image where no template writes it: the placeholder and its frame."""
        return self._marker_format.format(self.placeholder)

    def process(self, image: Image.Image) -> ProcessedImage:
        """`image` is RGB. It blocks. Raises `BadImage`."""
        tiles, layout = self._tile(image)
        shape = (len(tiles), tiles[0].height, tiles[0].width)
        data = b"".join(tile.tobytes() for tile in tiles)
        digest = hashlib.sha256(repr((shape, layout)).encode())
        digest.update(data)
        text = self._text(shape, layout)
        framed = self._marker_format.format(text).strip()
        opening, closing = framed.partition(self.image_token), framed.rpartition(self.image_token)
        encode = self._model.tokenizer.encode_continuation
        return ProcessedImage(
            pixels=ImagePixels(digest=digest.digest(), data=data, shape=shape, layout=layout),
            text=text,
            num_tokens=text.count(self.image_token),
            grid=self._grid(shape, layout),
            num_opening_tokens=len(encode(opening[0])),
            num_closing_tokens=len(encode(closing[2])),
        )

    def _grid(self, shape: Shape, layout: Layout) -> tuple[int, int]:
        return self._model.vision.grid(shape) if self._model.vision else (0, 0)

    def expand(self, prompt: str, images: Sequence[ProcessedImage]) -> str:
        """The prompt with each image's text for its placeholder. It has one for each."""
        first, *rest = prompt.split(self.placeholder)
        return first + "".join(image.text + text for image, text in zip(images, rest, strict=True))

    def join_plain_prompt(self, texts: Sequence[str]) -> str:
        """A prompt that has no chat template, with an image between each two of `texts`."""
        return self.marker.join(texts)

    @abstractmethod
    def _configure(self) -> None:
        """Reads the family's options and tokens. Raises `UnusableConfig`."""

    @abstractmethod
    def _tile(self, image: Image.Image) -> Tiles: ...

    def _text(self, shape: Shape, layout: Layout) -> str:
        return self.image_token * self._vision.num_rows(shape, layout)

    @property
    def _vision(self) -> VisionSpec:
        assert self._model.vision  # the registry gives a native family nothing else
        return self._model.vision

    @property
    def _tower_side(self) -> int:
        """Of a tile, for a family whose tiles have one size."""
        assert self._vision.image_size
        return self._vision.image_size

    def _resize(self, image: Image.Image, height: int, width: int) -> Image.Image:
        checkpoint()
        size = (width, height)
        return image if image.size == size else image.resize(size, self._resample)

    def _option(self, name: str, kind: Any) -> Any:
        value = self._model.options.get(name)
        try:
            return msgspec.convert(self.defaults[name] if value is None else value, kind)
        except msgspec.ValidationError as error:
            raise UnusableConfig(f"`{name}` is not valid: {error}") from None

    def _size(self, name: str, bare_number_is_square: bool = True) -> Size:
        # One form at a time: msgspec crashes on a union of these three.
        given: object = self._option(name, Any)
        if isinstance(given, int):
            edge: int = self._option(name, Positive)
            return Size(edge, edge) if bare_number_is_square else Size(shortest_edge=edge)
        if isinstance(given, list):
            return Size(*self._option(name, tuple[Positive, Positive]))
        size: Size = self._option(name, Size)
        return size

    def _edge(self, name: str, edge: str) -> int:
        length: int | None = getattr(self._size(name), edge)
        if length is None:
            raise UnusableConfig(f"`{name}` lacks `{edge}`")
        return length

    def _check_tower_takes(self, name: str, height: int | None, width: int | None) -> None:
        side = self._tower_side
        if (height, width) != (side, side):
            raise UnusableConfig(
                f"`{name}` gives {height}x{width} pixels, but the vision tower takes {side}x{side}"
            )

    def _token(self, default: str, name: str = "") -> str:
        """A token that belongs to images, which the tokenizer's config may call `name`."""
        text = self._model.named_tokens.get(name, default)
        if text not in self._model.tokenizer.added_tokens:
            raise UnusableConfig(f"the tokenizer has no added token {text}")
        self.reserved.append(text)
        return text

    def _text_of(self, token_id: int) -> str:
        for text, index in self._model.tokenizer.added_tokens.items():
            if index == token_id:
                return text
        raise UnusableConfig(f"the image token, {token_id}, is not an added token of the tokenizer")


def split_into_tiles(image: Image.Image, side: int) -> list[Image.Image]:
    """Square tiles, row by row."""
    return [
        image.crop((left, top, left + side, top + side))
        for top in range(0, image.height, side)
        for left in range(0, image.width, side)
    ]


def pad(
    image: Image.Image,
    height: int,
    width: int,
    centred: bool = False,
    colour: tuple[int, ...] = (0, 0, 0),
) -> Image.Image:
    """The image on a larger canvas: in its middle, or at its top left."""
    canvas = Image.new("RGB", (width, height), colour)
    corner = ((width - image.width) // 2, (height - image.height) // 2) if centred else (0, 0)
    canvas.paste(image, corner)
    return canvas


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
