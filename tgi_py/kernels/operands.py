"""What ops take beside activations: weights before packing, and a layer's constants."""

from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from tgi_py.specs.block_formats import BlockFormat
from tgi_py.specs.positions import QueryScaling
from tgi_py.specs.routing import Routing


class Code(Enum):
    """What a quantised weight's stored bits mean, before its scale."""

    INT8 = auto()  # a signed byte
    INT4 = auto()  # an unsigned nibble
    TABLE4 = auto()  # a nibble that indexes `table`
    FP8 = auto()  # float8 e4m3fn


@dataclass(frozen=True, slots=True)
class Quantized:
    """A quantised weight, in the one layout that every format but GGUF's is converted to.

    weight[n, k] = (value of codes[n, k] - zeros[n, k // group]) * scales[n, k // group]
    """

    code: Code
    codes: Tensor  # uint8 [outputs, width], or [outputs, width / 2] with the low nibble first
    scales: Tensor  # [outputs, width / group], in any float type, which a back end keeps
    group: int  # divides the width; a multiple of 16, unless it is the whole width
    # uint8, shaped as scales. None is 8 for INT4, and 0 otherwise. FP8 never has any.
    zeros: Tensor | None = None
    table: Tensor | None = None  # fp32 [16]
    # int32 [width]: stored column k multiplies input columns[k]. For GPTQ's act-order and for
    # padding to whole groups, so an input may appear twice. None: the inputs in their order.
    columns: Tensor | None = None
    integer_math: bool = False  # inputs may be rounded to 8 bits, each token by itself
    is_sensitive: bool = False  # then they must get the full range of 8 bits, or else more bits


@dataclass(frozen=True, slots=True)
class Blocks:
    """A weight in one of GGUF's block formats, with its bytes as the file has them.

    Inputs may be rounded to 8 bits, each token by itself.
    """

    format: BlockFormat
    data: Tensor  # uint8 [outputs, blocks * bytes in a block]
    # int32 [width]: stored column k multiplies input columns[k], or nothing if that is -1, as where
    # two shards hold the same block. Each input appears once. None: the inputs in their order.
    columns: Tensor | None = None

    @property
    def width(self) -> int:
        """The number of stored columns."""
        return self.data.shape[1] // self.format.nbytes * self.format.size


# A dense one is [outputs, inputs], in fp32, fp16 or bf16, with any strides.
Weight = Tensor | Quantized | Blocks


@dataclass(frozen=True, slots=True)
class NormParams:
    """The constants of an RMS norm, or of a LayerNorm if `centered`.

    Gemma's `1 + w` is added at load.
    """

    weight: Tensor  # fp32 on the device: [width], or [heads, width] for `norm_heads`
    bias: Tensor | None
    eps: float
    centered: bool = False


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """The constants of one layer's attention on this shard.

    Consecutive query heads share a KV head.
    """

    heads: int
    kv_heads: int  # divides `heads`
    head_size: int  # even
    scale: float
    window: int | None = None  # sliding window: a token sees this many, itself included
    cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    slopes: Tensor | None = None  # fp32 [heads]: ALiBi adds slope * (key - query position)
    paired: bool = False  # RoPE rotates (2i, 2i + 1), rather than (i, i + half)
    clip: float | None = None  # Q, K and V are clamped to this before RoPE
    chunked: bool = False  # the window does not slide: it starts at a multiple of its size
    sinks: Tensor | None = None  # fp32 [heads]: one more score in each softmax, with no value
    query_scaling: QueryScaling | None = None  # applied by `rope_store`
    sees_ahead: bool = False  # up to any `Batch.last_visible`; a window limits only the past


@dataclass(frozen=True, slots=True)
class RouterParams:
    """The constants of one layer's router: its rule, and fp32 tensors of a value an expert."""

    routing: Routing
    selection_bias: Tensor | None = None
    expert_scales: Tensor | None = None  # multiply the final weights


@dataclass(frozen=True, slots=True)
class LoraPart:
    """An adapter's change to the outputs [start, start + width) of one linear layer."""

    start: int
    a: Tensor  # [rank, inputs]
    b: Tensor  # [width, rank], scaling included
    # Afterwards those outputs become out * gain + shift: for DoRA and trained biases.
    gain: Tensor | None = None  # fp32 [width]
    shift: Tensor | None = None  # fp32 [width]
