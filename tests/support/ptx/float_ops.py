"""Floating-point arithmetic, comparisons and conversions.

Whatever IEEE 754 defines is rounded once, as on a GPU. The `.approx` and `.full` forms are
computed as well as numpy can, so their error on a GPU (a few ulp) does not show. A multiply and
an add are never fused, though ptxas may fuse them, and the bits of a float32 NaN are the host's.
"""

from collections.abc import Callable

import numpy as np

from tests.support.ptx.decode import (
    FLOATS,
    HALVES,
    INTEGERS,
    PAIRS,
    UNTYPED,
    Decoder,
    InstructionSet,
    Step,
    integer_dtype,
)
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import VALUES, Array, flush, fused_multiply_add, narrow_to_fp8
from tests.support.ptx.threads import Cohort

ARITHMETIC = InstructionSet()  # for floating-point types; integers have the same opcodes
INSTRUCTIONS = InstructionSet()

_ROUNDINGS = ("rn", "rz", "rm", "rp")
_ONE, _MINUS_ZERO = np.float32(1), np.float32(-0.0)
_FP8_PAIRS = ("e4m3x2", "e5m2x2")


def _saturate(x: Array) -> Array:
    return np.fmin(np.fmax(x, 0), 1)  # NaN becomes 0


def _finish(
    d: Decoder, function: Callable[..., Array], kind: str, sources: int, rounding: str = "rn"
) -> Step:
    if kind == "f32" and d.take("ftz"):
        plain = function
        function = lambda *values: flush(plain(*map(flush, values)))  # noqa: E731
    return d.elementwise(function, kind, *[kind] * sources, rounding=rounding)


@ARITHMETIC.decodes("add", "sub", "mul", "fma")
def _basic(d: Decoder) -> Step:
    """A sum or product of halves may be rounded to float32 first: that never changes the result."""
    if d.opcode == "fma" or set(d.modifiers) & set(_ROUNDINGS[1:]):
        kind, rounding = d.need("f32", *HALVES, *PAIRS), d.need(*_ROUNDINGS)
        fused: dict[str, Callable] = {
            "add": lambda x, y: fused_multiply_add(x, _ONE, y),
            "sub": lambda x, y: fused_multiply_add(y, -_ONE, x),
            "mul": lambda x, y: fused_multiply_add(x, y, _MINUS_ZERO),
            "fma": fused_multiply_add,
        }
        function = fused[d.opcode]
    else:
        kind, rounding = d.need(*FLOATS, *PAIRS), d.take("rn") or "rn"
        function = getattr(np, {"add": "add", "sub": "subtract", "mul": "multiply"}[d.opcode])
    sources = 3 if d.opcode == "fma" else 2
    if d.take("sat"):
        return _finish(d, lambda *values: _saturate(function(*values)), kind, sources, rounding)
    return _finish(d, function, kind, sources, rounding)


@ARITHMETIC.decodes("div")
def _divide(d: Decoder) -> Step:
    d.need("rn", "full", "approx")
    return _finish(d, np.divide, d.need("f32", "f64"), 2)


@ARITHMETIC.decodes("sqrt", "rcp", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def _function(d: Decoder) -> Step:
    d.need("approx", *(["rn"] if d.opcode in ("sqrt", "rcp") else []))
    renamed: dict[str, Callable] = {
        "lg2": np.log2,
        "rcp": np.reciprocal,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "ex2": np.exp2,
    }
    function = renamed.get(d.opcode) or getattr(np, d.opcode)
    return _finish(d, function, d.need("f32", "f64"), 1)


@ARITHMETIC.decodes("neg", "abs")
def _sign(d: Decoder) -> Step:
    return _finish(d, np.negative if d.opcode == "neg" else np.abs, d.need(*FLOATS, *PAIRS), 1)


@ARITHMETIC.decodes("copysign")
def _copy_sign(d: Decoder) -> Step:
    return d.elementwise(lambda sign, x: np.copysign(x, sign), *[d.need("f32", "f64")] * 3)


@ARITHMETIC.decodes("min", "max")
def _extreme(d: Decoder) -> Step:
    """A NaN loses, unless `.NaN` is given. Which of two zeros wins is not modelled."""
    kind = d.need(*FLOATS, *PAIRS)
    choose = getattr(np, f"{d.opcode}imum" if d.take("NaN") else f"f{d.opcode}")

    def by_size(x: Array, y: Array) -> Array:
        size = choose(np.abs(x), np.abs(y))
        return np.where(np.signbit(x) ^ np.signbit(y), -size, size)

    return _finish(d, by_size if d.take("xorsign") and d.need("abs") else choose, kind, 2)


_ORDERED: dict[str, Callable] = {
    "eq": np.equal,
    "ne": lambda x, y: (x < y) | (x > y),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_FLOAT_TESTS: dict[str, Callable] = _ORDERED | {
    "equ": lambda x, y: ~((x < y) | (x > y)),
    "neu": np.not_equal,
    "ltu": lambda x, y: ~(x >= y),
    "leu": lambda x, y: ~(x > y),
    "gtu": lambda x, y: ~(x <= y),
    "geu": lambda x, y: ~(x < y),
    "num": lambda x, y: (x == x) & (y == y),
    "nan": lambda x, y: (x != x) | (y != y),
}
_INTEGER_TESTS: dict[str, Callable] = _ORDERED | {"ne": np.not_equal}
_UNSIGNED_TESTS: dict[str, Callable] = {
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}


@INSTRUCTIONS.decodes("setp")
def _compare(d: Decoder) -> Step:
    """A pair of halves sets two predicates, `p|q`."""
    kind = d.need(*UNTYPED, *INTEGERS, *FLOATS, *PAIRS)
    tests = _INTEGER_TESTS | (_UNSIGNED_TESTS if kind[0] == "u" else {})
    tests = _FLOAT_TESTS if kind in FLOATS + PAIRS else tests
    test = tests[d.need(*tests)]
    if kind == "f32" and d.take("ftz"):
        return d.elementwise(lambda x, y: test(flush(x), flush(y)), "pred", kind, kind)
    if kind not in PAIRS:
        return d.elementwise(test, "pred", kind, kind)
    destinations, a, b = d.expect(3)
    writers = [d.writer(name, "pred") for name in str(destinations).split("|")]
    x, y = d.reader(a, kind), d.reader(b, kind)

    def compare_pairs(cohort: Cohort) -> None:
        for write, result in zip(writers, test(x(cohort), y(cohort)), strict=True):
            write(cohort, result)

    return compare_pairs


@INSTRUCTIONS.decodes("cvt")
def _convert(d: Decoder) -> Step:
    kinds = (*INTEGERS, "u8", "s8", *FLOATS, *PAIRS, *_FP8_PAIRS)
    result, source = d.need(*kinds), d.need(*kinds)
    if result in PAIRS + _FP8_PAIRS:
        return _convert_pair(d, result, source)
    if source in PAIRS + _FP8_PAIRS:
        raise ExecutionError("unknown form (a pair converts only to a pair)")
    if source not in FLOATS:
        rounding = d.need(*_ROUNDINGS) if result in FLOATS else "rn"
        return d.elementwise(lambda x: x, result, source, rounding=rounding)

    whole = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
    stages = [flush] if "f32" in (result, source) and d.take("ftz") else []
    rounding = "rn"
    if result not in FLOATS:
        d.take("sat")  # which it does anyway
        stages += [whole[d.need(*whole)], lambda x: _clamp(x, integer_dtype(result))]
    else:
        if mode := d.take(*whole):
            stages.append(whole[mode])
        else:
            rounding = d.take(*_ROUNDINGS) or "rn"
        stages += [_saturate] if d.take("sat") else []

    def convert(x: Array) -> Array:
        for stage in stages:
            x = stage(x)
        return x

    return d.elementwise(convert, result, source, rounding=rounding)


def _clamp(x: Array, dtype: type) -> Array:
    """Into an integer type's range. NaN becomes 0, or the top bit alone in 64 bits."""
    limits = np.iinfo(dtype)
    x = x.astype(np.float64)
    inside = np.where(x >= limits.max, dtype(limits.max), np.maximum(x, limits.min).astype(dtype))
    return np.where(np.isnan(x), np.uint64(1 << 63).astype(dtype), inside)


def _convert_pair(d: Decoder, result: str, source: str) -> Step:
    """Of two sources, the first goes to the high half."""
    d.need("rn")
    if result in PAIRS and source == "f32":
        return d.elementwise(
            lambda high, low: np.stack(np.broadcast_arrays(low, high)), result, source, source
        )
    if result == "f16x2" and source in _FP8_PAIRS:
        values = VALUES[source[:-2]]
        return d.elementwise(lambda x: values[np.stack([x & 255, x >> 8])], result, "b16")
    if result not in _FP8_PAIRS or source not in ("f32", "f16x2"):
        raise ExecutionError("unknown form")
    d.need("satfinite")

    def pack(high: Array, low: Array) -> Array:
        return narrow_to_fp8(high, result[:-2]) << 8 | narrow_to_fp8(low, result[:-2])

    if source == "f32":
        return d.elementwise(pack, "b16", source, source)
    return d.elementwise(lambda pair: pack(pair[1], pair[0]), "b16", source)
