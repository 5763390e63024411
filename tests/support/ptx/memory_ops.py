"""Loads, stores, atomics and asynchronous copies. Generic addresses are not modelled.

Cache hints are accepted and have no effect. cp.async moves its data at once, and the shared
memory's checks keep anyone from looking before the wait.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from tests.support.ptx import global_memory, shared_memory
from tests.support.ptx.decode import (
    BYTES,
    INTEGERS,
    UNSIGNED,
    UNTYPED,
    WIDTH,
    Decoder,
    InstructionSet,
    Step,
    as_vector,
    constant,
)
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import Array
from tests.support.ptx.shared_memory import COMMITTED, COPIES
from tests.support.ptx.threads import Cohort

INSTRUCTIONS = InstructionSet()
SHARED = ("shared", "shared::cta")
_PARAMETER = ("param", "param::entry")
_KINDS = (*UNTYPED, *INTEGERS, *BYTES, "f32", "f64")
_EVICTION = ("L1::evict_normal", "L1::evict_first", "L1::evict_last")


@intrinsic
def _pointer(context: Any, address: Any, like: Any) -> Any:
    """The address as a pointer to elements like those of an array."""
    pointer = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), generate


@numba.njit(cache=True)
def _gather(addresses: Array, active: Array, values: Array) -> None:
    """Fills values [elements, CTAs, threads], with zeros for the threads that are not active."""
    for cta in range(addresses.shape[0]):
        for index in range(len(values)):
            for thread in range(addresses.shape[1]):
                source = _pointer(addresses[cta, thread], values)
                values[index, cta, thread] = source[index] if active[cta, thread] else 0


@numba.njit(cache=True)
def _scatter(addresses: Array, active: Array, values: Array, changed: Array) -> None:
    for cta in range(addresses.shape[0]):
        for thread in range(addresses.shape[1]):
            if active[cta, thread]:
                target, differs = _pointer(addresses[cta, thread], values), False
                for index in range(len(values)):
                    differs |= target[index] != values[index, cta, thread]
                    target[index] = values[index, cta, thread]
                changed[cta, thread] = differs


@numba.njit(cache=True)
def _update(addresses: Array, active: Array, values: Array, adds: bool) -> None:
    """Swaps each value for the old one. The order is unspecified, so it is not the obvious one."""
    for cta in range(addresses.shape[0] - 1, -1, -1):
        for thread in range(addresses.shape[1] - 1, -1, -1):
            if active[cta, thread]:
                target = _pointer(addresses[cta, thread], values)
                old = target[0]
                target[0] = old + values[cta, thread] if adds else values[cta, thread]
                values[cta, thread] = old


def _place_shared(cohort: Cohort, offsets: Array, active: Array, size: int) -> Array:
    fault, lane = shared_memory.check_bounds(offsets, active, size, cohort.shared.size)
    if fault:
        raise ExecutionError(f"{shared_memory.FAULTS[fault]}, by {cohort.locate(lane)}")
    return offsets + cohort.shared.bases[cohort.slots, None]


def _note_shared(
    cohort: Cohort, offsets: Array, active: Array, size: int, kind: int, changed: Array
) -> None:
    shared = cohort.shared
    fault, lane = shared_memory.check_races(
        shared.cells, shared.shift, cohort.slots, cohort.clock, offsets, active, size, kind, changed
    )
    if fault:
        raise ExecutionError(f"{shared_memory.FAULTS[fault]}, by {cohort.locate(lane)}")


def _place_local(cohort: Cohort, offsets: Array, active: Array, size: int) -> Array:
    _, threads, each = cohort.local.shape
    fault, lane = shared_memory.check_bounds(offsets, active, size, each)
    if fault:
        raise ExecutionError(f"local access misaligned or out of bounds, by {cohort.locate(lane)}")
    owners = cohort.slots[:, None] * threads + np.arange(threads)
    return cohort.local.ctypes.data + owners * each + offsets


def load(
    cohort: Cohort, text: str, space: str, addresses: Array, active: Array, count: int, width: int
) -> Array:
    """So many elements of `width` bits from each address, as [count, CTAs, threads]."""
    addresses, size = cohort.spread(addresses), count * width // 8
    if space == "global":
        cohort.launch.memory.check(cohort, text, global_memory.READ, addresses, active, size)
    elif space == "local":
        addresses = _place_local(cohort, addresses, active, size)
    else:
        offsets, addresses = addresses, _place_shared(cohort, addresses, active, size)
        _note_shared(cohort, offsets, active, size, shared_memory.READ, active)
    values: Array = np.empty((count, *cohort.shape), UNSIGNED[width])
    _gather(addresses, active, values)
    return values


def store(
    cohort: Cohort,
    text: str,
    space: str,
    addresses: Array,
    active: Array,
    values: Array,
    kind: int = shared_memory.WRITE,
) -> None:
    """Stores values [count, CTAs, threads]."""
    addresses, size = cohort.spread(addresses), len(values) * values.itemsize
    if space == "global":
        memory = cohort.launch.memory
        changed = memory.check(cohort, text, global_memory.WRITE, addresses, active, size)
        _scatter(addresses, active, values, changed)
        return
    place = _place_local if space == "local" else _place_shared
    changed = np.empty(cohort.shape, bool)
    _scatter(place(cohort, addresses, active, size), active, values, changed)
    if space != "local":
        _note_shared(cohort, addresses, active, size, kind, changed)


def _vector_length(d: Decoder, names: list[str]) -> int:
    if len(names) > 1:
        d.need(f"v{len(names)}")
    return len(names)


def _as_integer(kind: str) -> str:
    return kind.replace("f", "b")


@INSTRUCTIONS.decodes("ld")
def _load(d: Decoder) -> Step:
    space, kind = d.need(*_PARAMETER, "global", "local", *SHARED), _as_integer(d.need(*_KINDS))
    destination, source = d.expect(2)
    width, text = WIDTH[kind], d.instruction.text
    if space in _PARAMETER:
        name, write = str(source)[1:-1], d.writer(destination, kind)
        if name not in d.symbols.module.parameters:
            raise ExecutionError(f"unknown parameter {name}")
        return lambda cohort: write(cohort, constant(cohort.launch.parameters[name], width))
    if space == "global":
        d.take("nc")
        d.take("ca", "cg", "cs", *_EVICTION)
    names, address = as_vector(destination), d.address(source)
    count, writers = _vector_length(d, names), [d.writer(name, kind) for name in names]

    def run(cohort: Cohort) -> None:
        addresses = address(cohort)
        values = load(cohort, text, space, addresses, cohort.active(), count, width)
        if cohort.mask is None and addresses.shape[1] == 1 and space != "local":
            values = values[:, :, :1].copy()  # uniform within a CTA
        for write, value in zip(writers, values, strict=True):
            write(cohort, value)

    return run


@INSTRUCTIONS.decodes("st")
def _store(d: Decoder) -> Step:
    space, width = d.need("global", "local", *SHARED), WIDTH[d.need(*_KINDS)]
    if space == "global":
        d.take("wb", "cg", "cs", "wt", *_EVICTION)
    destination, source = d.expect(2)
    names, address, text = as_vector(source), d.address(destination), d.instruction.text
    count, readers = _vector_length(d, names), [d.bits(name, width) for name in names]
    if space in SHARED:
        d.shared_store = count * width // 8

    def run(cohort: Cohort) -> None:
        values = cohort.stack([read(cohort) for read in readers])
        store(cohort, text, space, address(cohort), cohort.active(), values)

    return run


@INSTRUCTIONS.decodes("atom", "red")
def _atomic(d: Decoder) -> Step:
    """Integer addition and exchange in global memory. No ordering is given to other accesses."""
    d.need("global")
    d.take("relaxed", "acquire", "release", "acq_rel")
    d.take("gpu", "sys")
    adds = d.need("add", "exch") == "add"
    kind = d.need(*(("u32", "s32", "u64") if adds else ("b32", "b64")))
    destination, target, source = d.expect(3) if d.opcode == "atom" else ["_", *d.expect(2)]
    (name,), (operand,), text = as_vector(destination), as_vector(source), d.instruction.text
    address, read, write = d.address(target), d.bits(operand, WIDTH[kind]), d.writer(name, kind)

    def run(cohort: Cohort) -> None:
        addresses, active = cohort.spread(address(cohort)), cohort.active()
        values = cohort.spread(read(cohort)).copy()
        memory = cohort.launch.memory
        memory.check(cohort, text, global_memory.ATOMIC, addresses, active, values.itemsize)
        _update(addresses, active, values, adds)
        write(cohort, values)

    return run


@INSTRUCTIONS.decodes("cvta")
def _convert_address(d: Decoder) -> Step:
    """A global address is its own generic address."""
    d.take("to")
    d.need("global")
    return d.elementwise(lambda address: address, *[d.need("u64")] * 2)


@INSTRUCTIONS.decodes("cp")
def _copy(d: Decoder) -> Step:
    """A source size of 0 reads nothing and fills with zeros. Other partial sizes are refused."""
    d.need("async")
    if group := d.take("commit_group", "wait_group"):
        return group_step(d, group, COPIES)
    sizes = (16,) if d.need("ca", "cg") == "cg" else (4, 8, 16)
    space, text = d.need(*SHARED), d.instruction.text
    d.need("global")
    destination, source, length, *rest = d.expect(4 if len(d.operands) > 3 else 3)
    d.shared_store = size = d.literal(length, *sizes)
    target, origin = d.address(destination), d.address(source)
    source_size = d.bits(rest[0] if rest else length, 32)

    def run(cohort: Cohort) -> None:
        active, source_bytes = cohort.active(), source_size(cohort)
        reading = active & (source_bytes != 0)
        if (reading & (source_bytes != size)).any():
            raise ExecutionError("unknown form (cp.async of part of its size)")
        values = load(cohort, text, "global", origin(cohort), reading, size // 4, 32)
        store(cohort, text, space, target(cohort), active, values, shared_memory.COPY)

    return run


def group_step(d: Decoder, action: str, kind: int) -> Step:
    """`commit_group` or `wait_group N`. Groups are counted by CTA, so it must not be divergent."""
    pending = d.literal(d.expect(1)[0]) if action == "wait_group" else len(d.expect(0))

    def run(cohort: Cohort) -> None:
        cohort.require_all(action)
        if action == "wait_group":
            shared_memory.wait_for_groups(cohort.clock, kind, pending)
        else:
            cohort.clock[kind + COMMITTED] += 1

    return run
