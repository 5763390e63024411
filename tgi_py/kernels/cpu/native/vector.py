"""The kernel language's primitives: operations on tiles and pointers, which emit LLVM IR.

A tile is a few rows of vectors, of any width; LLVM spreads it over registers. Operands broadcast
as in numpy, and a scalar takes the tile's "kind", or element type. Nothing is reordered or fused
unless a kernel says so, which is why results do not depend on a tile's shape.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from tgi_py.kernels.cpu.native.language import primitive

Builder = Any
Value = Any  # a tile, a scalar in a register, or a Python number that is known when compiling

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64, ADDRESS, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()
PAGE = 4096
POINTER = ir.LiteralStructType([ADDRESS, I64])
KERNEL = ir.FunctionType(VOID, [ADDRESS, I64, ADDRESS])
ELEMENTS = {
    **dict.fromkeys(("i8", "u8", "e4m3", "e5m2"), I8),
    **dict.fromkeys(("i16", "bf16"), I16),
    **{"bool": ir.IntType(1), "i32": I32, "i64": I64, "f16": ir.HalfType(), "f32": F32},
}


class TileValue(NamedTuple):
    """A tile at compile time: an LLVM vector for each row."""

    kind: str
    rows: list[Any]

    @property
    def lanes(self) -> int:
        return int(self.rows[0].type.count)


class PointerValue(NamedTuple):
    """A pointer at compile time, with the stride of its rows."""

    kind: str
    address: Any
    stride: Any  # in elements


def _bits(element: Any) -> int:
    return int(getattr(element, "width", 32 if element == F32 else 16))


def _call(b: Builder, name: str, result: Any, *args: Any) -> Any:
    declared = b.module.globals.get(name)
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(declared or ir.Function(b.module, signature, name), args)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _scalar(b: Builder, x: Value, to: Any = I64) -> Any:
    if isinstance(x, int | float):
        return to(x)
    if x.type == to:
        return x
    if isinstance(to, ir.IntType):
        return b.trunc(x, to) if isinstance(x.type, ir.IntType) else b.fptosi(x, to)
    return b.fptrunc(x, to) if x.type == F64 else b.sitofp(x, to)


def _shuffle(b: Builder, x: Any, lanes: Any, y: Any = None) -> Any:
    order = [I32(lane) for lane in lanes]
    return b.shuffle_vector(x, x if y is None else y, ir.VectorType(I32, len(order))(order))


def _broadcast(b: Builder, x: Value, kind: str, rows: int, lanes: int) -> list[Any]:
    if not isinstance(x, TileValue):
        single = ir.VectorType(ELEMENTS[kind], 1)(None)
        x = TileValue(kind, [b.insert_element(single, _scalar(b, x, ELEMENTS[kind]), I32(0))])
    wide = [v if x.lanes == lanes else _shuffle(b, v, [0] * lanes) for v in x.rows]
    return wide * (rows // len(wide))


def _elementwise(
    b: Builder, emit: Callable[..., Any], *operands: Value, to: str | None = None
) -> TileValue:
    """Applies `emit` row by row to operands that are broadcast to one shape."""
    tiles = [x for x in operands if isinstance(x, TileValue)]
    kind = next((t.kind for t in tiles if t.kind != "bool"), "bool")
    rows, lanes = max(len(t.rows) for t in tiles), max(t.lanes for t in tiles)
    columns = [_broadcast(b, x, kind, rows, lanes) for x in operands]
    return TileValue(to or kind, [emit(*vectors) for vectors in zip(*columns, strict=True)])


def _concatenate(b: Builder, parts: list[Any]) -> Any:
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [_shuffle(b, x, both, y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _instruction(b: Builder, name: str, lanes: int, elements: list[Any], *args: Any) -> Any:
    """Runs an instruction of `lanes` 32-bit lanes over wider vectors.

    `elements` says how it sees its result, and then each argument.
    """
    parts = []
    for start in range(0, args[0].type.count, lanes):
        pieces = [_shuffle(b, arg, range(start, start + lanes)) for arg in args]
        types = [ir.VectorType(t, 32 * lanes // _bits(t)) for t in elements]
        value = _call(b, f"llvm.{name}", types[0], *map(b.bitcast, pieces, types[1:]))
        parts.append(b.bitcast(value, ir.VectorType(I32, lanes)))
    return _concatenate(b, parts)


# Pointers


def _advance(b: Builder, p: PointerValue, count: Value) -> PointerValue:
    return p._replace(address=b.gep(p.address, [_scalar(b, count)], source_etype=ELEMENTS[p.kind]))


def _row(b: Builder, p: PointerValue, index: Value) -> PointerValue:
    return _advance(b, p, b.mul(p.stride, _scalar(b, index)))


def _get(b: Builder, p: PointerValue, index: Value) -> Any:
    value = b.load(_advance(b, p, index).address, typ=ELEMENTS[p.kind])
    return value if p.kind in ("f32", "f16", "i64") else b.sext(value, I64)


def _set(b: Builder, p: PointerValue, index: Value, value: Value) -> None:
    b.store(_scalar(b, value, ELEMENTS[p.kind]), _advance(b, p, index).address)


row = primitive(_row)


@primitive
def cast(b: Builder, p: PointerValue, kind: str) -> PointerValue:
    """The same address, and the same stride in elements."""
    return p._replace(kind=kind)


@primitive
def strided(b: Builder, p: PointerValue, stride: Value) -> PointerValue:
    return p._replace(stride=_scalar(b, stride))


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
    (other,) = _broadcast(b, fill, p.kind, 1, mask.lanes)
    name = f"llvm.masked.load.{_suffix(other.type)}.p0"
    return TileValue(p.kind, [_call(b, name, other.type, p.address, I32(1), mask.rows[0], other)])


@primitive
def store_where(b: Builder, p: PointerValue, mask: TileValue, x: TileValue) -> None:
    name = f"llvm.masked.store.{_suffix(x.rows[0].type)}.p0"
    _call(b, name, VOID, x.rows[0], p.address, I32(1), mask.rows[0])


@primitive
def prefetch(b: Builder, p: PointerValue, rows: int, lanes: int, ahead: Value = 0) -> None:
    """Prefetches what `load` would read, or what lies `ahead` bytes further on."""
    for r in range(rows):
        start = _advance(b, _row(b, p, r)._replace(kind="u8"), ahead)
        for line in range(0, lanes * _bits(ELEMENTS[p.kind]) // 8, 64):
            address = _advance(b, start, line).address
            _call(b, "llvm.prefetch.p0", VOID, address, I32(0), I32(3), I32(1))


@primitive
def stream(b: Builder, p: PointerValue, rows: int, lanes: int, ahead: Value, pages: int) -> None:
    """As `prefetch`, for a reader that goes through memory in order.

    With several `pages`, each run of that many pages is prefetched interleaved, not one page after
    another, which keeps more reads in flight. That adds up to one run to the prefetch distance.
    """
    if pages == 1:
        return prefetch.source(b, p, rows, lanes, ahead)
    run, size = pages * PAGE, lanes * _bits(ELEMENTS[p.kind]) // 8
    assert rows == 1 and size % (64 * pages) == 0
    at = b.add(b.ptrtoint(p.address, I64), b.add(_scalar(b, ahead), I64(run - PAGE)))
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
    for line in range(0, lanes * _bits(ELEMENTS[p.kind]) // 8, 64):
        address = _advance(b, p._replace(kind="u8"), line).address
        b._insert(_VolatileLoad(b.block, address, typ=I8))


# Making and reshaping tiles


@primitive
def times(b: Builder, x: int, y: int) -> int:
    """A product that stays a compile-time constant."""
    return x * y


@primitive
def full(b: Builder, value: Value, kind: str, rows: int, lanes: int) -> TileValue:
    return TileValue(kind, _broadcast(b, value, kind, rows, lanes))


@primitive
def iota(b: Builder, lanes: int) -> TileValue:
    return TileValue("i32", [ir.VectorType(I32, lanes)([I32(lane) for lane in range(lanes)])])


@primitive
def flatten(b: Builder, x: TileValue) -> TileValue:
    return TileValue(x.kind, [_concatenate(b, x.rows)])


@primitive
def join(b: Builder, x: TileValue, y: TileValue) -> TileValue:
    return _elementwise(b, lambda *halves: _concatenate(b, list(halves)), x, y)


@primitive
def interleave(b: Builder, x: TileValue) -> TileValue:
    """The first half of each row goes to the even lanes, and the second to the odd."""
    return _elementwise(
        b, lambda v: _shuffle(b, v, [i // 2 + i % 2 * x.lanes // 2 for i in range(x.lanes)]), x
    )


@primitive
def zip_bytes(b: Builder, x: TileValue, y: TileValue, half: int) -> TileValue:
    """Alternates the bytes of x and y, from the first or second half of each 16: x86's `punpck`."""
    order = [i // 16 * 16 + half * 8 + i % 16 // 2 + i % 2 * x.lanes for i in range(x.lanes)]
    return _elementwise(b, lambda low, high: _shuffle(b, low, order, high), x, y)


@primitive
def swap_pairs(b: Builder, x: TileValue) -> TileValue:
    return _elementwise(b, lambda v: _shuffle(b, v, [i ^ 1 for i in range(x.lanes)]), x)


@primitive
def evens_first(b: Builder, x: TileValue, run: int) -> TileValue:
    """Within each `run` lanes, the even ones and then the odd."""
    return _elementwise(
        b, lambda v: _shuffle(b, v, sorted(range(x.lanes), key=lambda i: (i // run, i % 2))), x
    )


@primitive
def bits(b: Builder, x: TileValue, kind: str) -> TileValue:
    """The same bits, as another kind."""
    lanes = x.lanes * _bits(ELEMENTS[x.kind]) // _bits(ELEMENTS[kind])
    return _elementwise(b, lambda v: b.bitcast(v, ir.VectorType(ELEMENTS[kind], lanes)), x, to=kind)


@primitive
def convert(b: Builder, x: TileValue, kind: str) -> TileValue:
    """The same values, where the processor has an instruction for it; see `maths.to_fp32`."""
    source, to = ELEMENTS[x.kind], ELEMENTS[kind]
    grows = _bits(to) > _bits(source)
    if source == to:
        return x._replace(kind=kind)
    if isinstance(source, ir.IntType) and isinstance(to, ir.IntType):
        emit = b.trunc if not grows else b.zext if x.kind == "u8" else b.sext
    elif isinstance(source, ir.IntType) or isinstance(to, ir.IntType):
        emit = b.sitofp if isinstance(source, ir.IntType) else b.fptosi
    else:
        emit = b.fpext if grows else b.fptrunc
    return _elementwise(b, lambda v: emit(v, ir.VectorType(to, x.lanes)), x, to=kind)


# Arithmetic


def _arithmetic(
    floating: str, integral: str, b: Builder, x: Value, y: Value
) -> TileValue | PointerValue:
    if isinstance(x, PointerValue):
        return _advance(b, x, y)
    tile = x if isinstance(x, TileValue) else y
    return _elementwise(b, getattr(b, floating if tile.kind == "f32" else integral), x, y)


def _compare(method: str, b: Builder, x: TileValue, y: Value) -> TileValue:
    emit = b.fcmp_ordered if x.kind == "f32" else b.icmp_signed
    return _elementwise(b, partial(emit, method), x, y, to="bool")


def _greater(b: Builder, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _extreme(method: str, b: Builder, x: Value, y: Value) -> Value:
    integral = all(isinstance(v, int) or v.type == I64 for v in (x, y))
    x, y = (_scalar(b, v, I64 if integral else F32) for v in (x, y))
    return b.select((b.icmp_signed if integral else b.fcmp_ordered)(method, y, x), y, x)


def _intrinsic(name: str, b: Builder, *operands: Value) -> TileValue:
    return _elementwise(
        b, lambda *v: _call(b, f"llvm.{name}.{_suffix(v[0].type)}", v[0].type, *v), *operands
    )


def _reduce(b: Builder, emit: Callable[[Any, Any], Any], x: TileValue) -> Any:
    (v,) = x.rows
    while half := v.type.count // 2:
        v = emit(_shuffle(b, v, range(half)), _shuffle(b, v, range(half, 2 * half)))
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
    return _elementwise(b, b.select, mask, x, y)


@primitive
def maximum(b: Builder, x: Value, y: Value) -> TileValue:
    """Gives y if either is NaN, as does `minimum`."""
    return _elementwise(b, partial(_greater, b), x, y)


@primitive
def minimum(b: Builder, x: Value, y: Value) -> TileValue:
    return _elementwise(b, lambda x, y: b.select(b.fcmp_ordered("<", x, y), x, y), x, y)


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
    v = _concatenate(b, x.rows)
    while half := v.type.count // len(x.rows) // 2:
        low = [i for i in range(v.type.count) if i // half % 2 == 0]
        v = b.fadd(_shuffle(b, v, low), _shuffle(b, v, [i + half for i in low]))
    return TileValue(x.kind, [v])


@primitive
def reduce_max(b: Builder, x: TileValue) -> Value:
    return _reduce(b, partial(_greater, b), x)


# Instructions that differ between processors


@primitive
def dot(
    b: Builder, method: str, sums: TileValue, weights: TileValue, inputs: TileValue
) -> TileValue:
    """Adds to each lane the products of its four bytes. Inputs are signed.

    Weights are signed for "sdot", "pairs" and "plain", and unsigned for the others. With "unsigned
    pairs", each two products' sum must fit in 16 bits. "short pairs" leaves two 16-bit sums in each
    lane, for `add_pairs`.
    """

    def quarters(v: Any) -> list[Any]:
        data = b.bitcast(v, ir.VectorType(I8, 4 * v.type.count))
        return [b.sext(_shuffle(b, data, range(i, data.type.count, 4)), v.type) for i in range(4)]

    def emit(acc: Any, w: Any, x: Any) -> Any:
        if method == "plain":
            return reduce(b.add, map(b.mul, quarters(w), quarters(x)), acc)
        if method == "sdot":
            return _instruction(
                b, "aarch64.neon.sdot.v4i32.v16i8", 4, [I32, I32, I8, I8], acc, w, x
            )
        if method.startswith("vnni"):
            name = f"x86.avx512.vpdpbusd.{method[4:]}"
            return _instruction(b, name, int(method[4:]) // 32, [I32] * 4, acc, w, x)
        if method == "pairs":  # the instruction wants unsigned weights: move their signs across
            w, x = (_instruction(b, "x86.avx2.psign.b", 8, [I8] * 3, v, w) for v in (w, x))
        pairs = _instruction(b, "x86.avx2.pmadd.ub.sw", 8, [I16, I8, I8], w, x)
        if method == "short pairs":
            return _add_in_order(b, acc, pairs, 8, I16)
        return _add_in_order(b, acc, _add_pairs(b, pairs), 8, I32)

    return _elementwise(b, emit, sums, weights, inputs)


@primitive
def dot_rows(
    b: Builder, method: str, sums: TileValue, weights: TileValue, inputs: PointerValue
) -> TileValue:
    """As `dot`, with a word from each row of `inputs`. Only one word at a time takes a register."""
    rows = []
    for r, acc in enumerate(sums.rows):
        word = load.source(b, _row(b, inputs, r), 1, 1)
        rows += dot.source(b, method, TileValue("i32", [acc]), weights, word).rows
    return TileValue("i32", rows)


@primitive
def dot_words(
    b: Builder, method: str, sums: TileValue, weights: TileValue, inputs: TileValue
) -> TileValue:
    """Adds to each lane the products of its two signed 16-bit halves."""
    lanes = 16 if method.endswith("512") else 8

    def halves(v: Any) -> list[Any]:
        shorts = b.bitcast(v, ir.VectorType(I16, 2 * v.type.count))
        return [b.sext(_shuffle(b, shorts, range(i, shorts.type.count, 2)), v.type) for i in (0, 1)]

    def emit(acc: Any, w: Any, x: Any) -> Any:
        if method.startswith("vnni"):
            return _instruction(b, f"x86.avx512.vpdpwssd.{method[4:]}", lanes, [I32] * 4, acc, w, x)
        if method.startswith("pairs"):
            name = "x86.avx512.pmaddw.d.512" if lanes == 16 else "x86.avx2.pmadd.wd"
            products = _instruction(b, name, lanes, [I32, I16, I16], w, x)
            return _add_in_order(b, acc, products, lanes, I32)
        for product in map(b.mul, halves(w), halves(x)):
            acc = b.add(acc, product)
        return acc

    return _elementwise(b, emit, sums, weights, inputs)


def _add_in_order(b: Builder, sums: Any, terms: Any, lanes: int, element: Any) -> Any:
    """An integer addition in x86 registers of `lanes` 32-bit lanes, which LLVM leaves in place.

    It would otherwise turn an unrolled loop's chain of additions into a tree, whose partial sums
    spill from the registers. It cannot look through the empty `asm` statement.
    """
    register, parts = ir.VectorType(element, 32 * lanes // _bits(element)), []
    for start in range(0, sums.type.count, lanes):
        pieces = (_shuffle(b, v, range(start, start + lanes)) for v in (sums, terms))
        total = b.add(*(b.bitcast(piece, register) for piece in pieces))
        total = b.asm(ir.FunctionType(register, [register]), "", "=v,0", [total], side_effect=True)
        parts.append(b.bitcast(total, ir.VectorType(I32, lanes)))
    return _concatenate(b, parts)


def _add_pairs(b: Builder, v: Any) -> Any:
    ones = v.type([I32(0x10001)] * v.type.count)
    return _instruction(b, "x86.avx2.pmadd.wd", 8, [I32, I16, I16], v, ones)


@primitive
def add_pairs(b: Builder, x: TileValue) -> TileValue:
    return _elementwise(b, partial(_add_pairs, b), x)


@primitive
def look_up(b: Builder, isa: str, table: PointerValue, index: TileValue) -> TileValue:
    """Each lane's entry in a table of 16 floats."""
    (v,) = index.rows
    entries = b.load(table.address, align=4, typ=ir.VectorType(I32, 16))

    def permute(name: str, lanes: int, start: int) -> Any:
        repeated = _shuffle(b, entries, [start + i % lanes for i in range(index.lanes)])
        return _instruction(b, name, lanes, [I32] * 3, repeated, v)

    if isa == "avx512" and index.lanes >= 16:
        values = permute("x86.avx512.permvar.si.512", 16, 0)
    elif isa == "avx2" and index.lanes >= 8:
        (low,) = _compare("<", b, index, 8).rows
        values = b.select(low, *(permute("x86.avx2.permd", 8, start) for start in (0, 8)))
    else:
        values = v
        for lane in map(I32, range(index.lanes)):
            entry = _get(b, table._replace(kind="f32"), b.sext(b.extract_element(v, lane), I64))
            values = b.insert_element(values, b.bitcast(entry, I32), lane)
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
    repeated = _shuffle(b, entries, [i % 4 for i in width])
    padded = _shuffle(b, index.rows[0], [i % index.lanes for i in width])
    values = _instruction(b, name, lanes, [I8] * 3, repeated, padded)
    return TileValue("i32", [_shuffle(b, values, range(index.lanes))])


# Threads


@primitive
def load_acquire(b: Builder, p: PointerValue) -> Value:
    return b.load_atomic(p.address, "acquire", 8, typ=I64)


@primitive
def store_release(b: Builder, p: PointerValue, value: Value) -> None:
    b._insert(ir.StoreAtomicInstr(b.block, _scalar(b, value), p.address, "release", 8))


@primitive
def compare_and_swap(b: Builder, p: PointerValue, old: Value, new: Value) -> Value:
    """Returns whether `p` held `old`, and so now holds `new`."""
    return b.extract_value(b.cmpxchg(p.address, old, new, "acq_rel", "acquire"), 1)


@primitive
def atomic_add(b: Builder, p: PointerValue, value: Value) -> Value:
    """Returns what was there before."""
    return b.atomic_rmw("add", p.address, _scalar(b, value), "seq_cst")


@primitive
def pause(b: Builder, isa: str) -> None:
    if isa == "neon":
        _call(b, "llvm.aarch64.isb", VOID, I32(15))
    else:
        _call(b, "llvm.x86.sse2.pause", VOID)


@primitive
def sched_yield(b: Builder) -> None:
    _call(b, "sched_yield", I32)


@primitive
def call_kernel(
    b: Builder, entry: Value, arguments: PointerValue, task: Value, scratch: PointerValue
) -> None:
    target = b.inttoptr(entry, KERNEL.as_pointer())
    b.call(target, [arguments.address, _scalar(b, task), scratch.address])
