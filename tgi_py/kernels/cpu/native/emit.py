"""LLVM types, and the helpers with which primitives emit IR."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

Builder = Any
Value = Any  # a tile, a scalar in a register, or a Python number that is known when compiling

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64, ADDRESS, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()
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


def width_of(element: Any) -> int:
    return int(getattr(element, "width", 32 if element == F32 else 16))


def call_function(b: Builder, name: str, result: Any, *args: Any) -> Any:
    declared = b.module.globals.get(name)
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(declared or ir.Function(b.module, signature, name), args)


def type_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def to_scalar(b: Builder, x: Value, to: Any = I64) -> Any:
    if isinstance(x, int | float):
        return to(x)
    if x.type == to:
        return x
    if isinstance(to, ir.IntType):
        return b.trunc(x, to) if isinstance(x.type, ir.IntType) else b.fptosi(x, to)
    return b.fptrunc(x, to) if x.type == F64 else b.sitofp(x, to)


def shuffle(b: Builder, x: Any, lanes: Any, y: Any = None) -> Any:
    order = [I32(lane) for lane in lanes]
    return b.shuffle_vector(x, x if y is None else y, ir.VectorType(I32, len(order))(order))


def broadcast(b: Builder, x: Value, kind: str, rows: int, lanes: int) -> list[Any]:
    if not isinstance(x, TileValue):
        single = ir.VectorType(ELEMENTS[kind], 1)(None)
        x = TileValue(kind, [b.insert_element(single, to_scalar(b, x, ELEMENTS[kind]), I32(0))])
    wide = [v if x.lanes == lanes else shuffle(b, v, [0] * lanes) for v in x.rows]
    return wide * (rows // len(wide))


def elementwise(
    b: Builder, emit: Callable[..., Any], *operands: Value, to: str | None = None
) -> TileValue:
    """Applies `emit` row by row to operands that are broadcast to one shape."""
    tiles = [x for x in operands if isinstance(x, TileValue)]
    kind = next((t.kind for t in tiles if t.kind != "bool"), "bool")
    rows, lanes = max(len(t.rows) for t in tiles), max(t.lanes for t in tiles)
    columns = [broadcast(b, x, kind, rows, lanes) for x in operands]
    return TileValue(to or kind, [emit(*vectors) for vectors in zip(*columns, strict=True)])


def concatenate(b: Builder, parts: list[Any]) -> Any:
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [shuffle(b, x, both, y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def advance(b: Builder, p: PointerValue, count: Value) -> PointerValue:
    return p._replace(
        address=b.gep(p.address, [to_scalar(b, count)], source_etype=ELEMENTS[p.kind])
    )
