"""Plain descriptions of a layer's arithmetic, shared by model families and kernels."""

from enum import IntEnum


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # exact, through erf
    GELU_TANH = 2
    RELU = 3
