"""GGUF's block formats, as data: where each value's bits lie in a block.

In every format, weight = scale * subscale * (value of code - zero) + offset * suboffset. A block
has one scale and one offset. K-quants divide it into groups, each with a small integer subscale
and suboffset. A format may lack all but the codes and the scale.

The back ends derive their own layouts from these descriptions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Bits(NamedTuple):
    """Adjacent bits within one byte of a block."""

    byte: int
    shift: int
    width: int


# From a value's index in the block to its bits, the low ones first.
Field = Callable[[int], tuple[Bits, ...]]


@dataclass(frozen=True, slots=True, eq=False)
class BlockFormat:
    """One of ggml's quantised types."""

    name: str
    size: int  # weights in a block
    nbytes: int
    codes: Field
    scale_at: int  # the byte where its fp16 scale starts
    zero: int = 0
    table: tuple[int, ...] | None = None  # the codes' values; else themselves, signed at 8 bits
    exponent_scale: bool = False  # the scale is instead one byte: 2 ** (byte - 128)
    offset_at: int | None = None
    group: int = 32  # weights that share a subscale and a suboffset
    subscales: Field | None = None  # signed at 8 bits
    subscale_zero: int = 0
    suboffsets: Field | None = None  # a format that has them subtracts its offsets

    @property
    def code_bits(self) -> int:
        return sum(bits.width for bits in self.codes(0))

    @property
    def memory_bits(self) -> float:
        """Bits for each weight once packed: scales take 16, and subscales and suboffsets 8."""
        by_block = 1 + (self.offset_at is not None)
        by_group = (self.subscales is not None) + (self.suboffsets is not None)
        return self.code_bits + 16 * by_block / self.size + 8 * by_group / self.group


def _packed(start: int, count: int, run: int) -> Field:
    """Values of `count` bits: each `run` of them fills the next `count` bits of `run` bytes."""

    def field(index: int) -> tuple[Bits, ...]:
        chunk, layer = divmod(index // run, 8 // count)
        return (Bits(start + chunk * run + index % run, layer * count, count),)

    return field


def _joined(low: Field, high: Field) -> Field:
    return lambda index: low(index) + high(index)


def _six_bits(start: int, nibble: int) -> Field:
    """Q4_K's and Q5_K's subscales or suboffsets. The last four borrow the first four's top bits."""

    def field(index: int) -> tuple[Bits, ...]:
        if index < 4:
            return (Bits(start + index, 0, 6),)
        return Bits(8 + index, 4 * nibble, 4), Bits(start + index - 4, 6, 2)

    return field


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

BLOCK_FORMATS = {
    each.name: each
    for each in (
        BlockFormat("Q8_0", 32, 34, _packed(2, 8, 32), 0),
        BlockFormat("Q4_0", 32, 18, _packed(2, 4, 16), 0, zero=8),
        BlockFormat("Q4_1", 32, 20, _packed(4, 4, 16), 0, offset_at=2),
        BlockFormat("Q5_0", 32, 22, _joined(_packed(6, 4, 16), _packed(2, 1, 1)), 0, zero=16),
        BlockFormat("Q5_1", 32, 24, _joined(_packed(8, 4, 16), _packed(4, 1, 1)), 0, offset_at=2),
        BlockFormat(
            "Q2_K", 256, 84, _packed(16, 2, 32), 80, offset_at=82, group=16,
            subscales=lambda index: (Bits(index, 0, 4),),
            suboffsets=lambda index: (Bits(index, 4, 4),),
        ),
        BlockFormat(
            "Q3_K", 256, 110, _joined(_packed(32, 2, 32), _packed(0, 1, 32)), 108, zero=4, group=16,
            subscales=_joined(_packed(96, 4, 8), _packed(104, 2, 4)), subscale_zero=32,
        ),
        BlockFormat(
            "Q4_K", 256, 144, _packed(16, 4, 32), 0, offset_at=2,
            subscales=_six_bits(4, 0), suboffsets=_six_bits(8, 1),
        ),
        BlockFormat(
            "Q5_K", 256, 176, _joined(_packed(48, 4, 32), _packed(16, 1, 32)), 0, offset_at=2,
            subscales=_six_bits(4, 0), suboffsets=_six_bits(8, 1),
        ),
        BlockFormat(
            "Q6_K", 256, 210, _joined(_packed(0, 4, 64), _packed(128, 2, 32)), 208, zero=32,
            group=16, subscales=_packed(192, 8, 16),
        ),
        BlockFormat("IQ4_NL", 32, 18, _packed(2, 4, 16), 0, table=_IQ4),
        BlockFormat(
            "IQ4_XS", 256, 136, _packed(8, 4, 16), 0, table=_IQ4,
            subscales=_joined(_packed(4, 4, 1), _packed(2, 2, 1)), subscale_zero=32,
        ),
        BlockFormat("MXFP4", 32, 17, _packed(1, 4, 16), 0, table=_DOUBLED_FP4, exponent_scale=True),
    )
}  # fmt: skip
