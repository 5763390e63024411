"""The kernel language's primitives: operations on tiles and pointers, which emit LLVM IR.

A tile is a few rows of vectors, of any width; LLVM spreads it over registers. Operands broadcast
as in numpy, and a scalar takes the tile's "kind", or element type. Nothing is reordered or fused
unless a kernel says so, which is why results do not depend on a tile's shape.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from tgi_py.kernels.cpu.native.emit import (
    ADDRESS,
    ELEMENTS,
    F32,
    I8,
    I32,
    I64,
    VOID,
    Builder,
    PointerValue,
    TileValue,
    Value,
    advance,
    broadcast,
    call_function,
    concatenate,
    elementwise,
    shuffle,
    to_scalar,
    type_suffix,
    width_of,
)
from tgi_py.kernels.cpu.native.language import primitive

PAGE = 4096


# Pointers


def _row(b: Builder, p: PointerValue, index: Value) -> PointerValue:
    return advance(b, p, b.mul(p.stride, to_scalar(b, index)))


def _get(b: Builder, p: PointerValue, index: Value) -> Any:
    value = b.load(advance(b, p, index).address, typ=ELEMENTS[p.kind])
    return value if p.kind in ("f32", "f16", "i64") else b.sext(value, I64)


def _set(b: Builder, p: PointerValue, index: Value, value: Value) -> None:
    b.store(to_scalar(b, value, ELEMENTS[p.kind]), advance(b, p, index).address)


row = primitive(_row)


@primitive
def cast(b: Builder, p: PointerValue, kind: str) -> PointerValue:
    """The same address, and the same stride in elements."""
    return p._replace(kind=kind)


@primitive
def strided(b: Builder, p: PointerValue, stride: Value) -> PointerValue:
    return p._replace(stride=to_scalar(b, stride))


@primitive
def pointer_at(b: Builder, address: Value, kind: str) -> PointerValue:
    return PointerValue(kind, b.inttoptr(address, ADDRESS), I64(0))


@primitive
def address_of(b: Builder, p: PointerValue) -> Value:
    return b.ptrtoint(p.address, I64)


@primitive
def load(b: Builder, p: PointerValue, rows: int, lanes: int) -> TileValue:
    vector = ir.VectorType(ELEMENTS[p.kind], lanes)
    return TileValue(
        p.kind, [b.load(_row(b, p, r).address, align=1, typ=vector) for r in range(rows)]
    )


@primitive
def store(b: Builder, p: PointerValue, x: TileValue) -> None:
    for r, vector in enumerate(x.rows):
        b.store(vector, _row(b, p, r).address, align=1)


@primitive
def load_where(b: Builder, p: PointerValue, mask: TileValue, fill: Value) -> TileValue:
    (other,) = broadcast(b, fill, p.kind, 1, mask.lanes)
    name = f"llvm.masked.load.{type_suffix(other.type)}.p0"
    return TileValue(
        p.kind, [call_function(b, name, other.type, p.address, I32(1), mask.rows[0], other)]
    )


@primitive
def store_where(b: Builder, p: PointerValue, mask: TileValue, x: TileValue) -> None:
    name = f"llvm.masked.store.{type_suffix(x.rows[0].type)}.p0"
    call_function(b, name, VOID, x.rows[0], p.address, I32(1), mask.rows[0])


@primitive
def prefetch(b: Builder, p: PointerValue, rows: int, lanes: int, ahead: Value = 0) -> None:
    """Prefetches what `load` would read, or what lies `ahead` bytes further on."""
    for r in range(rows):
        start = advance(b, _row(b, p, r)._replace(kind="u8"), ahead)
        for line in range(0, lanes * width_of(ELEMENTS[p.kind]) // 8, 64):
            address = advance(b, start, line).address
            call_function(b, "llvm.prefetch.p0", VOID, address, I32(0), I32(3), I32(1))


@primitive
def stream(b: Builder, p: PointerValue, rows: int, lanes: int, ahead: Value, pages: int) -> None:
    """As `prefetch`, for a reader that goes through memory in order.

    With several `pages`, each run of that many pages is prefetched interleaved, not one page after
    another, which keeps more reads in flight. That adds up to one run to the prefetch distance.
    """
    if pages == 1:
        return prefetch.source(b, p, rows, lanes, ahead)
    run, size = pages * PAGE, lanes * width_of(ELEMENTS[p.kind]) // 8
    assert rows == 1 and size % (64 * pages) == 0
    at = b.add(b.ptrtoint(p.address, I64), b.add(to_scalar(b, ahead), I64(run - PAGE)))
    start = b.add(b.and_(at, I64(-run)), b.udiv(b.and_(at, I64(run - 1)), I64(pages)))
    prefetch.source(
        b, PointerValue("u8", b.inttoptr(start, ADDRESS), I64(PAGE)), pages, size // pages
    )


class _VolatileLoad(ir.LoadInstr):
    """A load that LLVM neither drops nor moves past another of its kind."""

    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


@primitive
def touch(b: Builder, p: PointerValue, lanes: int) -> None:
    """Reads a byte of each cache line that `load` would, in order. LLVM reorders other loads."""
    for line in range(0, lanes * width_of(ELEMENTS[p.kind]) // 8, 64):
        address = advance(b, p._replace(kind="u8"), line).address
        b._insert(_VolatileLoad(b.block, address, typ=I8))


# Making and reshaping tiles


@primitive
def times(b: Builder, x: int, y: int) -> int:
    """A product that stays a compile-time constant."""
    return x * y


@primitive
def full(b: Builder, value: Value, kind: str, rows: int, lanes: int) -> TileValue:
    return TileValue(kind, broadcast(b, value, kind, rows, lanes))


@primitive
def iota(b: Builder, lanes: int) -> TileValue:
    return TileValue("i32", [ir.VectorType(I32, lanes)([I32(lane) for lane in range(lanes)])])


@primitive
def flatten(b: Builder, x: TileValue) -> TileValue:
    return TileValue(x.kind, [concatenate(b, x.rows)])


@primitive
def join(b: Builder, x: TileValue, y: TileValue) -> TileValue:
    return elementwise(b, lambda *halves: concatenate(b, list(halves)), x, y)


@primitive
def interleave(b: Builder, x: TileValue) -> TileValue:
    """The first half of each row goes to the even lanes, and the second to the odd."""
    return elementwise(
        b, lambda v: shuffle(b, v, [i // 2 + i % 2 * x.lanes // 2 for i in range(x.lanes)]), x
    )


@primitive
def transpose(b: Builder, x: TileValue) -> TileValue:
    """The tile's columns, end to end in one row. The count of rows is a power of two."""
    rows = x.rows
    while half := len(rows) // 2:
        lanes = rows[0].type.count
        alternating = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
        rows = [shuffle(b, rows[r], alternating, rows[r + half]) for r in range(half)]
    return TileValue(x.kind, rows)


@primitive
def zip_bytes(b: Builder, x: TileValue, y: TileValue, half: int) -> TileValue:
    """Alternates the bytes of x and y, from the first or second half of each 16: x86's `punpck`."""
    order = [i // 16 * 16 + half * 8 + i % 16 // 2 + i % 2 * x.lanes for i in range(x.lanes)]
    return elementwise(b, lambda low, high: shuffle(b, low, order, high), x, y)


@primitive
def swap_pairs(b: Builder, x: TileValue) -> TileValue:
    return elementwise(b, lambda v: shuffle(b, v, [i ^ 1 for i in range(x.lanes)]), x)


@primitive
def evens_first(b: Builder, x: TileValue, run: int) -> TileValue:
    """Within each `run` lanes, the even ones and then the odd."""
    return elementwise(
        b, lambda v: shuffle(b, v, sorted(range(x.lanes), key=lambda i: (i // run, i % 2))), x
    )


@primitive
def bits(b: Builder, x: TileValue, kind: str) -> TileValue:
    """The same bits, as another kind."""
    lanes = x.lanes * width_of(ELEMENTS[x.kind]) // width_of(ELEMENTS[kind])
    return elementwise(b, lambda v: b.bitcast(v, ir.VectorType(ELEMENTS[kind], lanes)), x, to=kind)


@primitive
def convert(b: Builder, x: TileValue, kind: str) -> TileValue:
    """The same values, where the processor has an instruction for it; see `maths.to_fp32`."""
    source, to = ELEMENTS[x.kind], ELEMENTS[kind]
    grows = width_of(to) > width_of(source)
    if source == to:
        return x._replace(kind=kind)
    if isinstance(source, ir.IntType) and isinstance(to, ir.IntType):
        emit = b.trunc if not grows else b.zext if x.kind == "u8" else b.sext
    elif isinstance(source, ir.IntType) or isinstance(to, ir.IntType):
        emit = b.sitofp if isinstance(source, ir.IntType) else b.fptosi
    else:
        emit = b.fpext if grows else b.fptrunc
    return elementwise(b, lambda v: emit(v, ir.VectorType(to, x.lanes)), x, to=kind)


# Arithmetic


def _arithmetic(
    floating: str, integral: str, b: Builder, x: Value, y: Value
) -> TileValue | PointerValue:
    if isinstance(x, PointerValue):
        return advance(b, x, y)
    tile = x if isinstance(x, TileValue) else y
    return elementwise(b, getattr(b, floating if tile.kind == "f32" else integral), x, y)


def _compare(method: str, b: Builder, x: TileValue, y: Value) -> TileValue:
    emit = b.fcmp_ordered if x.kind == "f32" else b.icmp_signed
    return elementwise(b, partial(emit, method), x, y, to="bool")


def _greater(b: Builder, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _extreme(method: str, b: Builder, x: Value, y: Value) -> Value:
    integral = all(isinstance(v, int) or v.type == I64 for v in (x, y))
    x, y = (to_scalar(b, v, I64 if integral else F32) for v in (x, y))
    return b.select((b.icmp_signed if integral else b.fcmp_ordered)(method, y, x), y, x)


def _intrinsic(name: str, b: Builder, *operands: Value) -> TileValue:
    return elementwise(
        b,
        lambda *v: call_function(b, f"llvm.{name}.{type_suffix(v[0].type)}", v[0].type, *v),
        *operands,
    )


def _reduce(b: Builder, emit: Callable[[Any, Any], Any], x: TileValue) -> Any:
    (v,) = x.rows
    while half := v.type.count // 2:
        v = emit(shuffle(b, v, range(half)), shuffle(b, v, range(half, 2 * half)))
    return b.extract_element(v, I32(0))


OPERATORS: dict[Any, Callable[..., Any]] = {
    operator.getitem: _get,
    operator.setitem: _set,
    operator.add: partial(_arithmetic, "fadd", "add"),
    operator.iadd: partial(_arithmetic, "fadd", "add"),
    operator.sub: partial(_arithmetic, "fsub", "sub"),
    operator.mul: partial(_arithmetic, "fmul", "mul"),
    operator.truediv: partial(_arithmetic, "fdiv", "sdiv"),
    operator.and_: partial(_arithmetic, "", "and_"),
    operator.or_: partial(_arithmetic, "", "or_"),
    operator.xor: partial(_arithmetic, "", "xor"),
    operator.lshift: partial(_arithmetic, "", "shl"),
    operator.rshift: partial(_arithmetic, "", "ashr"),
    operator.lt: partial(_compare, "<"),
    operator.ge: partial(_compare, ">="),
    operator.eq: partial(_compare, "=="),
}
# numba's own are compiled apart, and would be missing from the object file.
BUILTINS = {"min": primitive(partial(_extreme, "<")), "max": primitive(partial(_extreme, ">"))}
fma = primitive(partial(_intrinsic, "fma"))
absolute = primitive(partial(_intrinsic, "fabs"))
round_nearest = primitive(partial(_intrinsic, "rint"))


@primitive
def where(b: Builder, mask: TileValue, x: Value, y: Value) -> TileValue:
    return elementwise(b, b.select, mask, x, y)


@primitive
def maximum(b: Builder, x: Value, y: Value) -> TileValue:
    """Gives y if either is NaN, as does `minimum`."""
    return elementwise(b, partial(_greater, b), x, y)


@primitive
def minimum(b: Builder, x: Value, y: Value) -> TileValue:
    return elementwise(b, lambda x, y: b.select(b.fcmp_ordered("<", x, y), x, y), x, y)


@primitive
def any_lane(b: Builder, mask: TileValue) -> Value:
    flags = b.bitcast(mask.rows[0], ir.IntType(mask.lanes))
    return b.icmp_unsigned("!=", flags, flags.type(0))


@primitive
def reduce_sum(b: Builder, x: TileValue) -> Value:
    return _reduce(b, b.fadd, x)


@primitive
def row_sums(b: Builder, x: TileValue) -> TileValue:
    """Each row's sum, as the lanes of one row."""
    v = concatenate(b, x.rows)
    while half := v.type.count // len(x.rows) // 2:
        low = [i for i in range(v.type.count) if i // half % 2 == 0]
        v = b.fadd(shuffle(b, v, low), shuffle(b, v, [i + half for i in low]))
    return TileValue(x.kind, [v])


@primitive
def reduce_max(b: Builder, x: TileValue) -> Value:
    return _reduce(b, partial(_greater, b), x)
