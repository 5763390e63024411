"""Primitives whose instructions differ between processors: integer dot products and look-ups."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir

from tgi_py.kernels.cpu.native.emit import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    PointerValue,
    TileValue,
    advance,
    call_function,
    concatenate,
    elementwise,
    shuffle,
    width_of,
)
from tgi_py.kernels.cpu.native.language import primitive
from tgi_py.kernels.cpu.native.vector import load, row


def _instruction(b: Builder, name: str, lanes: int, elements: list[Any], *args: Any) -> Any:
    """Runs an instruction of `lanes` 32-bit lanes over wider vectors.

    `elements` says how it sees its result, and then each argument.
    """
    parts = []
    for start in range(0, args[0].type.count, lanes):
        pieces = [shuffle(b, arg, range(start, start + lanes)) for arg in args]
        types = [ir.VectorType(t, 32 * lanes // width_of(t)) for t in elements]
        value = call_function(b, f"llvm.{name}", types[0], *map(b.bitcast, pieces, types[1:]))
        parts.append(b.bitcast(value, ir.VectorType(I32, lanes)))
    return concatenate(b, parts)


def _dot(
    b: Builder, method: str, sums: TileValue, weights: TileValue, inputs: TileValue
) -> TileValue:
    """Adds to each lane the products of its four bytes. Inputs are signed.

    Weights are signed for "sdot", "pairs" and "plain", and unsigned for the others. With "unsigned
    pairs", each two products' sum must fit in 16 bits. "short pairs" leaves two 16-bit sums in each
    lane, for `add_pairs`.
    """

    def quarters(v: Any) -> list[Any]:
        data = b.bitcast(v, ir.VectorType(I8, 4 * v.type.count))
        return [b.sext(shuffle(b, data, range(i, data.type.count, 4)), v.type) for i in range(4)]

    def emit(acc: Any, w: Any, x: Any) -> Any:
        if method == "plain":
            return reduce(b.add, map(b.mul, quarters(w), quarters(x)), acc)
        if method == "sdot":
            return _instruction(
                b, "aarch64.neon.sdot.v4i32.v16i8", 4, [I32, I32, I8, I8], acc, w, x
            )
        if method.startswith("vnni"):
            name, lanes = f"x86.avx512.vpdpbusd.{method[4:]}", int(method[4:]) // 32
            return _in_order(b, _instruction(b, name, lanes, [I32] * 4, acc, w, x), lanes)
        if method == "pairs":  # the instruction wants unsigned weights: move their signs across
            w, x = (_instruction(b, "x86.avx2.psign.b", 8, [I8] * 3, v, w) for v in (w, x))
        pairs = _instruction(b, "x86.avx2.pmadd.ub.sw", 8, [I16, I8, I8], w, x)
        if method == "short pairs":
            shorts = ir.VectorType(I16, 2 * acc.type.count)
            total = b.add(b.bitcast(acc, shorts), b.bitcast(pairs, shorts))
            return _in_order(b, b.bitcast(total, acc.type), 8)
        return _in_order(b, b.add(acc, _add_pairs(b, pairs)), 8)

    return elementwise(b, emit, sums, weights, inputs)


@primitive
def dot_rows(
    b: Builder, method: str, sums: TileValue, weights: TileValue, inputs: PointerValue
) -> TileValue:
    """As `_dot`, with a word from each row of `inputs`. One word at a time takes a register."""
    rows = []
    for r, acc in enumerate(sums.rows):
        word = load.source(b, row.source(b, inputs, r), 1, 1)
        rows += _dot(b, method, TileValue("i32", [acc]), weights, word).rows
    return TileValue("i32", rows)


@primitive
def dot_words(
    b: Builder, method: str, sums: TileValue, weights: TileValue, inputs: TileValue
) -> TileValue:
    """Adds to each lane the products of its two signed 16-bit halves."""
    lanes = 16 if method.endswith("512") else 8

    def halves(v: Any) -> list[Any]:
        shorts = b.bitcast(v, ir.VectorType(I16, 2 * v.type.count))
        return [b.sext(shuffle(b, shorts, range(i, shorts.type.count, 2)), v.type) for i in (0, 1)]

    def emit(acc: Any, w: Any, x: Any) -> Any:
        if method.startswith("vnni"):
            name = f"x86.avx512.vpdpwssd.{method[4:]}"
            return _in_order(b, _instruction(b, name, lanes, [I32] * 4, acc, w, x), lanes)
        if method.startswith("pairs"):
            name = "x86.avx512.pmaddw.d.512" if lanes == 16 else "x86.avx2.pmadd.wd"
            products = _instruction(b, name, lanes, [I32, I16, I16], w, x)
            return _in_order(b, b.add(acc, products), lanes)
        for product in map(b.mul, halves(w), halves(x)):
            acc = b.add(acc, product)
        return acc

    return elementwise(b, emit, sums, weights, inputs)


def _in_order(b: Builder, sums: Any, lanes: int) -> Any:
    """Keeps LLVM from moving the x86 instruction that made `sums`, in registers of `lanes` words.

    It would otherwise turn an unrolled loop's chain of additions into a tree, or load far ahead,
    and then spill registers. It cannot look through the empty `asm` statement.
    """
    register = ir.VectorType(I32, lanes)
    barrier = ir.FunctionType(register, [register])
    pieces = (shuffle(b, sums, range(at, at + lanes)) for at in range(0, sums.type.count, lanes))
    return concatenate(b, [b.asm(barrier, "", "=v,0", [x], side_effect=True) for x in pieces])


def _add_pairs(b: Builder, v: Any) -> Any:
    ones = v.type([I32(0x10001)] * v.type.count)
    return _instruction(b, "x86.avx2.pmadd.wd", 8, [I32, I16, I16], v, ones)


@primitive
def add_pairs(b: Builder, x: TileValue) -> TileValue:
    return elementwise(b, partial(_add_pairs, b), x)


@primitive
def look_up(b: Builder, isa: str, table: PointerValue, index: TileValue) -> TileValue:
    """Each lane's entry in a table of 16 floats."""
    (v,) = index.rows
    entries = b.load(table.address, align=4, typ=ir.VectorType(I32, 16))

    def permute(name: str, lanes: int, start: int) -> Any:
        repeated = shuffle(b, entries, [start + i % lanes for i in range(index.lanes)])
        return _instruction(b, name, lanes, [I32] * 3, repeated, v)

    if isa == "avx512" and index.lanes >= 16:
        values = permute("x86.avx512.permvar.si.512", 16, 0)
    elif isa == "avx2" and index.lanes >= 8:
        low = b.icmp_signed("<", v, v.type([I32(8)] * index.lanes))
        values = b.select(low, *(permute("x86.avx2.permd", 8, start) for start in (0, 8)))
    else:
        values = v
        for lane in map(I32, range(index.lanes)):
            entry = advance(b, table._replace(kind="f32"), b.sext(b.extract_element(v, lane), I64))
            values = b.insert_element(values, b.load(entry.address, typ=I32), lane)
    return TileValue("f32", [b.bitcast(values, ir.VectorType(F32, index.lanes))])


@primitive
def look_up_bytes(b: Builder, isa: str, table: PointerValue, index: TileValue) -> TileValue:
    """Each byte's entry in a table of 16 bytes."""
    name, lanes = {
        "avx512": ("x86.avx512.pshuf.b.512", 16),
        "avx2": ("x86.avx2.pshuf.b", 8),
        "neon": ("aarch64.neon.tbl1.v16i8", 4),
    }[isa]
    width = range(max(index.lanes, lanes))
    entries = b.load(table.address, align=4, typ=ir.VectorType(I32, 4))
    repeated = shuffle(b, entries, [i % 4 for i in width])
    padded = shuffle(b, index.rows[0], [i % index.lanes for i in width])
    values = _instruction(b, name, lanes, [I8] * 3, repeated, padded)
    return TileValue("i32", [shuffle(b, values, range(index.lanes))])
