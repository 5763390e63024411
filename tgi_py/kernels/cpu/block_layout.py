"""The layout of GGUF blocks in a panel, and the bit moves that bring a file's blocks to it.

A panel is a sequence of lines, each with 1, 2 or 4 bytes for every output, in the order in which
`native.blocks` reads them. A block has a line for its scale and one for any offset. Then, for
each 32 inputs, it has lines for the subscales and suboffsets, and the words of codes.

Byte b of a word holds bits of inputs 4q + b, for several q, so a shift and a mask give the four
codes of a dot product instruction. Codes of 3, 5 or 6 bits have their top bits in separate words.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.cpu.native.constants import INPUT_GROUP
from tgi_py.specs.block_formats import BlockFormat, Field

_QUADS = INPUT_GROUP // 4


class _Line(NamedTuple):
    width: int  # in bytes
    sources: dict[int, int]  # from each of its bits to that bit's position in the file's block
    flipped: int = 0  # bits to invert


class Moves(NamedTuple):
    """The tables that `native.repack` follows."""

    lines: Tensor  # int32 [lines, 3]: width, bits to invert, the end of its terms
    terms: Tensor  # int32 [terms, 4]: source word, left shift, right shift, mask


def _low_bits(form: BlockFormat) -> int:
    """The bits of a code that lie in the first words."""
    return 1 << form.code_bits.bit_length() - 1


def _is_signed(form: BlockFormat) -> bool:
    return form.code_bits == 8 or form.table is not None


def _bias(form: BlockFormat, dot: str | None) -> int:
    """What is added to signed codes, for an instruction that takes unsigned ones."""
    return 128 if _is_signed(form) and dot is not None and dot.startswith("vnni") else 0


def _positions(field: Field, index: int) -> list[int]:
    return [8 * byte + shift + bit for byte, shift, count in field(index) for bit in range(count)]


def _word(form: BlockFormat, first: int, start: int, count: int) -> dict[int, int]:
    """The sources of a word that holds bits [start, start + count) of the codes from `first` on."""
    sources: dict[int, int] = {}
    for quad, byte in product(range(8 // count), range(4)):
        positions = _positions(form.codes, first + 4 * quad + byte)[start : start + count]
        sources |= dict(enumerate(positions, 8 * byte + quad * count))
    return sources


def _lines(form: BlockFormat, dot: str | None) -> Iterator[_Line]:
    for at in (form.scale_at, form.offset_at):
        if at is not None:
            sources = {bit: 8 * at + bit for bit in range(8 if form.exponent_scale else 16)}
            negated = at == form.offset_at and form.suboffsets is not None
            yield _Line(2, sources, 0x8000 * negated)
    low = _low_bits(form)
    flipped = _bias(form, dot) * 0x01010101 if low == 8 else 0
    for first in range(0, form.size, INPUT_GROUP):
        for field in filter(None, (form.subscales, form.suboffsets)):
            for group in range(first // form.group, (first + INPUT_GROUP) // form.group):
                yield _Line(1, dict(enumerate(_positions(field, group))))
        for quad in range(_QUADS):
            for start, count in ((low, form.code_bits - low), (0, low)):
                if count and quad * count % 8 == 0:
                    yield _Line(4, _word(form, first + 4 * quad, start, count), flipped)


@cache
def moves(form: BlockFormat, dot: str | None) -> Moves:
    """Bits that move the same distance from the same word make one term."""
    lines, terms = [], []
    for line in _lines(form, dot):
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for bit, position in line.sources.items():
            word = position // 32
            word_start = 8 * min(4 * word, form.nbytes - 4)  # the last may overlap the one before
            masks[word, bit - (position - word_start)] |= 1 << bit
        terms += [(word, max(by, 0), max(-by, 0), mask) for (word, by), mask in masks.items()]
        lines.append((line.width, line.flipped, len(terms)))
    return Moves(torch.tensor(lines).int(), torch.tensor(terms).int())


def packed_bytes(form: BlockFormat) -> int:
    """The size of one output's block in a panel."""
    return round(form.memory_bits * form.size / 8)


def byte_table(form: BlockFormat, dot: str | None) -> Tensor | None:
    """The codes' values as the dot product takes them: 16 bytes, in 4 words."""
    if form.table is None:
        return None
    return (torch.tensor(form.table) + _bias(form, dot)).to(torch.uint8).view(torch.float32)


def constants(form: BlockFormat, dot: str | None) -> dict[str, Any]:
    """The format's values of `native.constants`."""
    groups = INPUT_GROUP // form.group
    run = _QUADS // groups
    if dot == "pairs" and not _is_signed(form):
        # As many as 16-bit sums can hold. They may wrap on the way, since they start from the
        # term for the zero point, which halves the range of the result.
        dot, run = "short pairs", min(run, 128 // (form.zero or 1 << form.code_bits))
        assert form.zero == 0 or run == _QUADS // groups
    sub_lines = groups * ((form.subscales is not None) + (form.suboffsets is not None))
    spans = form.size // INPUT_GROUP
    return {
        "BLOCK_DOT": dot or "plain",
        "BLOCK_SPANS": spans,
        "HEADER_BYTES": 2 if form.offset_at is None else 4,
        "SPAN_GROUPS": groups,
        "SPAN_BYTES": sub_lines + 4 * form.code_bits,
        "SPAN_PREFETCHES": -(-packed_bytes(form) // (8 * spans)),
        "SUB_LINES": sub_lines,
        "RUN_QUADS": run,
        "LOW_BITS": _low_bits(form),
        "HIGH_BITS": form.code_bits - _low_bits(form),
        "HAS_TABLE": form.table is not None,
        "HAS_OFFSETS": form.offset_at is not None,
        "EXPONENT_SCALE": form.exponent_scale,
        "CODE_ZERO": form.zero + _bias(form, dot),
        "SUBSCALE_ZERO": form.subscale_zero,
    }
