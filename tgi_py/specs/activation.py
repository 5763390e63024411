"""The MLP's activation functions, named once for model families and kernels."""

from enum import IntEnum


class Activation(IntEnum):
    """An activation function. It is an integer so that a kernel can take it as an argument."""

    SILU = 0
    GELU = 1  # exact, through erf
    GELU_TANH = 2
    RELU = 3
    RELU_SQUARED = 4
    QUICK_GELU = 5  # x * sigmoid(1.702 x)
    TANH = 6
