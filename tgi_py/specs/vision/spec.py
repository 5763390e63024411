"""`VisionSpec`: how a model turns an image into rows of embeddings, and how its text sees them."""

from dataclasses import dataclass
from enum import Enum, auto

from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind, Parameter
from tgi_py.specs.quantization import QuantScheme
from tgi_py.specs.vision.stages import Stage

ImageShape = tuple[int, int, int]  # tiles, height, width


class SpanAttention(Enum):
    """Which tokens of a prompt see ahead in the decoder."""

    CAUSAL = auto()  # none
    IMAGE = auto()  # an image's tokens see each other
    IMAGE_IN_WINDOWS = auto()  # likewise, but only in layers with a sliding window
    PROMPT = auto()  # the whole prompt sees itself: a prefix LM


@dataclass(frozen=True, slots=True)
class MRope:
    """The decoder's multimodal RoPE: each frequency follows one of a token's three positions."""

    sections: tuple[int, int, int]  # how many frequencies follow time, the row and the column
    interleaved: bool  # frequency i follows axis i mod 3, rather than in consecutive runs

    def axes(self, pairs: int) -> tuple[int, ...]:
        """The axis that each rotary pair follows: 0 for time, 1 for the row, 2 for the column."""
        if self.interleaved:
            return tuple(i % 3 if i < 3 * self.sections[i % 3] else 0 for i in range(pairs))
        return tuple(axis for axis, count in enumerate(self.sections) for _ in range(count))


class AxialRope(Enum):
    """How a tower's 2-D RoPE shares out a head between a patch's row and its column."""

    SAME_FREQUENCIES = auto()  # Qwen: half of the pairs follow the row, and half the column
    ALTERNATE_FREQUENCIES = auto()  # Pixtral: likewise, with every other frequency each
    SPLIT_HEAD = auto()  # Gemma 4: each half of the head is a 1-D RoPE, the column's first


class PositionTable(Enum):
    """How learned position embeddings are stored."""

    FIXED = auto()  # [tokens of a tile, hidden]
    RESIZED = auto()  # [side * side, hidden], interpolated bilinearly to the image's grid
    AXES_FIRST = auto()  # [2, positions, hidden]: the column's embedding plus the row's
    AXES_SECOND = auto()  # [positions, 2, hidden], likewise


@dataclass(frozen=True, slots=True, kw_only=True)
class PatchEmbedding:
    """From a patch's pixels, as [row, column, channel], to the transformer's input."""

    stages: tuple[Stage, ...]
    class_token: str | None = None  # the tensor of a token that precedes the patches
    positions: Parameter | None = None
    table: PositionTable = PositionTable.FIXED
    after_positions: tuple[Stage, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class VisionTransformer:
    """A tower's bidirectional pre-norm layers. Those that no feature needs are left out."""

    layers: str  # the module that lists them
    depth: int
    attention: Attention
    mlp: Mlp
    norm: NormKind
    eps: float
    norms: tuple[str, str]  # of a layer's attention and MLP
    output_norms: tuple[str, str] | None = None  # after each, for sandwich norms
    rope: AxialRope | None = None
    theta: float = 1e4
    window: int | None = None  # attention stays within squares of this many blocks a side,
    full_layers: tuple[int, ...] = ()  # except in these layers
    clipped: bool = False  # each linear layer clamps its input and output to stored bounds


@dataclass(frozen=True, slots=True)
class Projector:
    """From the tower's hidden states to embeddings of the text model's width."""

    depths: tuple[int, ...]  # it reads the states after this many layers, side by side
    stages: tuple[Stage, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class VisionSpec:
    """A model's vision tower, with this checkpoint's tensor names."""

    family: str  # the kind of image processor and prompt that it takes
    image_token_id: int
    text_hidden: int

    patch: int  # pixels a side
    merge: int = 1  # a block of this many patches a side becomes one row of the output
    image_size: int | None = None  # pixels a side of every tile; None if images vary in size
    max_patches: int  # in one tile, as the processor's config bounds it
    # A byte of channel c is normalised to byte * pixel_scale[c] + pixel_shift[c].
    pixel_scale: tuple[float, ...] = ()
    pixel_shift: tuple[float, ...] = ()

    hidden: int
    embedding: PatchEmbedding
    transformer: VisionTransformer | None
    drop_first: bool = False  # the projector skips each tile's first token
    projectors: tuple[Projector, ...]  # the embeddings', and then deepstack's
    newline: str | None = None  # LLaVA-NeXT's tensor, which ends each row of the tiles' grid
    scheme: QuantScheme | None = None  # if the tower itself is stored quantised

    span_attention: SpanAttention = SpanAttention.CAUSAL
    mrope: MRope | None = None
    first_position: int = 0  # of a prompt's first token, for RoPE
    per_layer_token_id: int | None = None  # stands for an image's tokens in per-layer lookups

    @property
    def width(self) -> int:
        """Of a row of the output: the embedding, and then each deepstack layer's features."""
        return self.text_hidden * len(self.projectors)

    @property
    def max_rows(self) -> int:
        """The most rows that one tile gives."""
        return self.max_patches // self.merge**2 + bool(self.embedding.class_token)

    def grid(self, shape: ImageShape) -> tuple[int, int]:
        """The rows and columns of blocks in one tile."""
        side = self.patch * self.merge
        return shape[1] // side, shape[2] // side

    def tile_rows(self, shape: ImageShape) -> int:
        """The projector's rows for one tile."""
        rows, columns = self.grid(shape)
        return rows * columns + bool(self.embedding.class_token) - self.drop_first

    def num_rows(self, shape: ImageShape, layout: tuple[int, ...] = ()) -> int:
        """The rows of the output for an `ImagePixels`: the image tokens that its prompt needs."""
        if not self.newline:
            return shape[0] * self.tile_rows(shape)
        rows, columns = self.unpadded(shape, layout)
        return self.tile_rows(shape) + len(rows) * (len(columns) + 1)

    def unpadded(self, shape: ImageShape, layout: tuple[int, ...]) -> tuple[range, range]:
        """The rows and columns of patches, across LLaVA-NeXT's tiles, that are not padding."""
        tiles_down, tiles_across, height, width = layout
        side = self.grid(shape)[0]
        rows, columns = tiles_down * side, tiles_across * side
        if width / height > columns / rows:
            padding = (rows - int(round(height * (columns / width), 7))) // 2
            return range(padding, rows - padding), range(columns)
        padding = (columns - int(round(width * (rows / height), 7))) // 2
        return range(rows), range(padding, columns - padding)
