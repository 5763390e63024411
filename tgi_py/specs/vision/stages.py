"""The steps from which patch embeddings and projectors are composed. Names in them are whole."""

from dataclasses import replace

from msgspec import Struct

from tgi_py.specs.activation import Activation
from tgi_py.specs.pieces import NormKind, NormSource, Parameter, Piece
from tgi_py.specs.projection import Part, Projection, Role


class BaseStage(Struct, frozen=True, tag=True):
    """A function of a matrix of rows. It is tagged so that its kind reaches the shard."""

    @property
    def weights(self) -> tuple[Piece, ...]:
        return ()


class Convolution(BaseStage, frozen=True):
    """A convolution whose stride is its size, so a linear layer on each patch.

    A 3-D one sees the image in each of its frames.
    """

    module: str
    shape: tuple[int, ...]  # [outputs, channels, (frames,) rows, columns]
    bias: bool

    @property
    def weights(self) -> tuple[Piece, ...]:
        kernel = Parameter(f"{self.module}.weight", self.shape)
        return (kernel, Parameter(f"{self.module}.bias", self.shape[:1]))[: 1 + self.bias]


class Dense(BaseStage, frozen=True):
    """A linear layer."""

    module: str
    inputs: int
    outputs: int
    bias: bool = False
    bare: bool = False  # `module` names the tensor itself, which is [inputs, outputs]

    @property
    def weights(self) -> tuple[Piece, ...]:
        part = Part(self.module, self.outputs, (range(self.outputs),))
        part = replace(part, suffix="") if self.bare else part
        columns = range(self.inputs)
        return (Projection((part,), self.inputs, columns, self.bias, self.bare, Role.BODY),)


class Norm(BaseStage, frozen=True):
    """A norm of each row."""

    module: str | None  # None is an RMS norm that has no weight
    kind: NormKind
    width: int
    eps: float

    @property
    def weights(self) -> tuple[Piece, ...]:
        return (NormSource(self.module, self.kind, (self.width,), self.eps),) if self.module else ()


class Activate(BaseStage, frozen=True):
    activation: Activation


class Concatenate(BaseStage, frozen=True):
    """Joins each run of `count` rows, which are a block's patches, into one."""

    count: int
    by_channel: bool = False  # as [channel, patch], rather than patch after patch


class Pool(BaseStage, frozen=True):
    """The mean of each run of `count` rows."""

    count: int


class PoolAndStandardize(BaseStage, frozen=True):
    """(gain * mean - bias) * scale for each run of `count` rows. In fp32, as fp16 can overflow."""

    count: int
    gain: float
    bias: str
    scale: str
    width: int

    @property
    def weights(self) -> tuple[Piece, ...]:
        return Parameter(self.bias, (self.width,)), Parameter(self.scale, (self.width,))


Stage = Convolution | Dense | Norm | Activate | Concatenate | Pool | PoolAndStandardize
