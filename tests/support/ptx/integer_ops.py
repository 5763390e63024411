"""Integer and bit instructions, moves and selection. Arithmetic wraps, as in PTX."""

from collections.abc import Callable

import numba
import numpy as np

from tests.support.ptx.decode import (
    CARRY,
    INTEGERS,
    UNSIGNED,
    UNTYPED,
    WIDTH,
    Decoder,
    InstructionSet,
    Step,
    integer_dtype,
)
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import Array
from tests.support.ptx.threads import Cohort

INSTRUCTIONS = InstructionSet()
_ANY = (*UNTYPED, *INTEGERS, "f32", "f64")


def _as_bits(kind: str) -> str:
    return kind if kind == "pred" else f"b{WIDTH[kind]}"


@INSTRUCTIONS.decodes("mov")
def _move(d: Decoder) -> Step:
    """A vector on either side is packed or unpacked, with its first element in the low bits."""
    kind = _as_bits(d.need("pred", *_ANY))
    destination, source = d.expect(2)
    width = WIDTH[kind]
    if isinstance(source, list):
        part = width // len(source)
        parts, write = [d.bits(name, part) for name in source], d.writer(destination, kind)

        def pack(cohort: Cohort) -> None:
            value: Array = parts[-1](cohort).astype(UNSIGNED[width])
            for read in parts[-2::-1]:
                value = value << part | read(cohort)
            write(cohort, value)

        return pack
    if isinstance(destination, list):
        part = width // len(destination)
        whole, writers = d.bits(source, width), [d.writer(name, f"b{part}") for name in destination]

        def unpack(cohort: Cohort) -> None:
            value = whole(cohort)
            for index, write in enumerate(writers):
                write(cohort, value >> index * part if index else value)

        return unpack
    return d.elementwise(lambda x: x, kind, kind)


@INSTRUCTIONS.decodes("selp")
def _select(d: Decoder) -> Step:
    kind = _as_bits(d.need(*_ANY))

    def select(x: Array, y: Array, first: Array) -> Array:
        return np.where(first, x, y)

    return d.elementwise(select, kind, kind, kind, "pred")


@INSTRUCTIONS.decodes("and", "or", "xor", "not")
def _logic(d: Decoder) -> Step:
    kind = d.need("pred", *UNTYPED)
    function = np.invert if d.opcode == "not" else getattr(np, f"bitwise_{d.opcode}")
    return d.elementwise(function, kind, *[kind] * function.nin)


@INSTRUCTIONS.decodes("lop3")
def _truth_table(d: Decoder) -> Step:
    kind, table = d.need("b32"), d.literal(d.expect(5)[4])

    def look_up(x: Array, y: Array, z: Array, _: Array) -> Array:
        result = x & 0
        for row in range(8):
            if table >> row & 1:
                a, b, c = (v if row & bit else ~v for v, bit in ((x, 4), (y, 2), (z, 1)))
                result = result | a & b & c
        return result

    return d.elementwise(look_up, *[kind] * 5)


@INSTRUCTIONS.decodes("add", "sub", "min", "max", "neg", "abs")
def _arithmetic(d: Decoder) -> Step:
    kind = d.need(*INTEGERS)
    names = {"sub": "subtract", "min": "minimum", "max": "maximum", "neg": "negative"}
    function = getattr(np, names.get(d.opcode, d.opcode))
    if d.opcode in ("add", "sub"):
        kind = _as_bits(kind)  # the sign makes no difference
    return d.elementwise(function, kind, *[kind] * function.nin)


@INSTRUCTIONS.decodes("div", "rem")
def _divide(d: Decoder) -> Step:
    """The quotient is truncated. Division by zero is unspecified, and gives all ones here."""
    kind, wants_remainder = d.need(*INTEGERS), d.opcode == "rem"

    def divide(x: Array, y: Array) -> Array:
        remainder = np.fmod(x, y)
        return np.where(y == 0, ~y, remainder if wants_remainder else (x - remainder) // y)

    return d.elementwise(divide, kind, kind, kind)


@INSTRUCTIONS.decodes("mul", "mad", "madc")
def _multiply(d: Decoder) -> Step:
    part, kind = d.need("lo", "hi", "wide"), d.need(*INTEGERS)
    width, double = WIDTH[kind], f"{kind[0]}{2 * WIDTH[kind]}"
    exact = object if width == 64 else integer_dtype(double)

    def wide(x: Array, y: Array) -> Array:
        return x.astype(exact) * y.astype(exact)

    def high(x: Array, y: Array) -> Array:
        return (wide(x, y) >> width).astype(x.dtype)

    products: dict[str, Callable] = {"lo": np.multiply, "hi": high, "wide": wide}
    product = products[part]
    result = double if part == "wide" else kind
    if d.opcode == "mul":
        return d.elementwise(product, result, kind, kind)
    carries_out = d.take("cc")
    if d.opcode == "mad" and not carries_out:
        return d.elementwise(lambda x, y, z: product(x, y) + z, result, kind, kind, result)
    if result != "u32" or kind != "u32":
        raise ExecutionError("unknown form (a carry is modelled for .u32 only)")

    destination, *sources = d.expect(4)
    a, b, c = (d.reader(source, "u32") for source in sources)
    carry = d.bits(CARRY if d.opcode == "madc" else "0", 32)
    write, write_carry = d.writer(destination, kind), d.writer(CARRY if carries_out else "_", kind)

    def with_carry(cohort: Cohort) -> None:
        total = product(a(cohort), b(cohort)).astype(np.uint64) + c(cohort) + carry(cohort)
        write(cohort, total)
        write_carry(cohort, total >> 32)

    return with_carry


@INSTRUCTIONS.decodes("shl", "shr")
def _shift(d: Decoder) -> Step:
    """An amount is clamped to the width, where numpy too shifts every bit out."""
    kind = d.need(*UNTYPED, *(INTEGERS if d.opcode == "shr" else ()))
    shift, width = np.left_shift if d.opcode == "shl" else np.right_shift, WIDTH[kind]
    if (amount := d.immediate(d.expect(3)[2])) is not None:
        clamped = min(amount & 0xFFFFFFFF, width)
        return d.elementwise(lambda x, _: shift(x, clamped), kind, kind, "u32")
    return d.elementwise(
        lambda x, by: shift(x, np.minimum(by, width).astype(x.dtype)), kind, kind, "u32"
    )


@INSTRUCTIONS.decodes("shf")
def _funnel_shift(d: Decoder) -> Step:
    left, wraps, kind = d.need("l", "r") == "l", d.need("wrap", "clamp") == "wrap", d.need("b32")

    def shift(low: Array, high: Array, amount: Array) -> Array:
        both, by = high.astype(np.uint64) << 32 | low, amount & 31 if wraps else amount.clip(0, 32)
        return both << by >> 32 if left else both >> by

    return d.elementwise(shift, *[kind] * 4)


@INSTRUCTIONS.decodes("bfe")
def _extract_field(d: Decoder) -> Step:
    """A signed field is extended from its last bit, or from the operand's if it runs past that."""
    kind = d.need("u32", "s32", "u64", "s64")
    width = WIDTH[kind]

    def extract(x: Array, start: Array, length: Array) -> Array:
        start, length = (np.minimum(v & 255, width).astype(x.dtype) for v in (start, length))
        spare = width - length
        return x >> start << spare >> spare  # a length of 0 shifts every bit out

    return d.elementwise(extract, kind, kind, "u32", "u32")


@INSTRUCTIONS.decodes("bfi")
def _insert_field(d: Decoder) -> Step:
    kind = d.need("b32", "b64")

    def insert(field: Array, x: Array, start: Array, length: Array) -> Array:
        start, length = ((v & 255).astype(x.dtype) for v in (start, length))
        mask = (1 << length) - 1 << start
        return x & ~mask | field << start & mask

    return d.elementwise(insert, kind, kind, kind, "u32", "u32")


@INSTRUCTIONS.decodes("popc", "clz")
def _count_bits(d: Decoder) -> Step:
    kind = d.need("b32", "b64")
    width = WIDTH[kind]
    count = int.bit_count if d.opcode == "popc" else lambda x: width - x.bit_length()
    return d.elementwise(np.frompyfunc(count, 1, 1), "u32", kind)


@numba.vectorize(["uint32(uint32, uint32, uint32)"], cache=True)
def _permute_bytes(low: int, high: int, selectors: int) -> np.integer:
    source, result = np.int64(high) << 32 | np.int64(low), np.int64(0)
    for place in range(4):
        selector = np.int64(selectors) >> 4 * place
        byte = source >> 8 * (selector & 7) & 255
        result |= ((byte >> 7) * 255 if selector & 8 else byte) << 8 * place
    return result


@INSTRUCTIONS.decodes("prmt")
def _permute(d: Decoder) -> Step:
    """Each nibble of c picks a byte of b:a, or with its top bit set that byte's sign."""
    return d.elementwise(_permute_bytes, *[d.need("b32")] * 4)
