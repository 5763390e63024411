"""What the scans' kernels share: the base position in a log, and the time step."""

import triton
import triton.language as tl

from tgi_py.kernels.batch import SHORT_ROW

LOG_TOKENS = tl.constexpr(SHORT_ROW)
_BASE_MODULUS = tl.constexpr(256)  # so that a float holds any base exactly


@triton.jit
def num_accepted(base: tl.tensor, position: tl.tensor) -> tl.tensor:
    """How many of a log's tokens precede `position`. `base` points to the log's base position."""
    stored = tl.load(base, position > 0, other=0).to(tl.int32)
    return tl.minimum((position - stored) & (_BASE_MODULUS - 1), LOG_TOKENS)


@triton.jit
def as_base(position: tl.tensor) -> tl.tensor:
    return (position % _BASE_MODULUS).to(tl.float32)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)). Time steps are small, and a series keeps what 1 + y would round away."""
    y = tl.exp(-tl.abs(x))
    series = y * (1 - y * (0.5 - y * (1 / 3)))
    return tl.where(x < 0, 0, x) + tl.where(y < 0.01, series, tl.log(1 + y))
