"""ldmatrix, stmatrix, mma and wgmma, for fp16 and bf16 operands with float32 sums.

In a fragment, each register holds an 8 x 8 tile across a warp: lane `4 * row + pair` has columns
`2 * pair` and `2 * pair + 1`. The order in which a tensor core adds is unspecified; here it is
that of the host's BLAS. wgmma computes at once, and what it uses is then watched until its wait.
"""

from functools import cache

import numba
import numpy as np

from tests.support.ptx import shared_memory
from tests.support.ptx.decode import (
    HALVES,
    Decoder,
    InstructionSet,
    Reader,
    Step,
    Writer,
    as_vector,
)
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import VALUES, Array, widen
from tests.support.ptx.memory_ops import SHARED, group_step, load, store
from tests.support.ptx.parse import Operand
from tests.support.ptx.shared_memory import COMMITTED, DOTS, WAITED
from tests.support.ptx.threads import Cohort, PendingDot

INSTRUCTIONS = InstructionSet()
_WARPGROUP = 128


def _fragment(d: Decoder, operand: Operand, count: int) -> Reader:
    """Reads a vector of registers as [count, CTAs, threads]."""
    if len(names := as_vector(operand)) != count:
        raise ExecutionError(f"unknown form (expected a vector of {count} registers)")
    readers = [d.bits(name, 32) for name in names]
    return lambda cohort: cohort.stack([read(cohort) for read in readers])


def _results(d: Decoder, operand: Operand, count: int) -> Writer:
    if len(names := as_vector(operand)) != count:
        raise ExecutionError(f"unknown form (expected a vector of {count} registers)")
    writers = [d.writer(name, "b32") for name in names]

    def write_all(cohort: Cohort, values: Array) -> None:
        for write, value in zip(writers, values, strict=True):
            write(cohort, value)

    return write_all


@INSTRUCTIONS.decodes("ldmatrix", "stmatrix")
def _move_matrices(d: Decoder) -> Step:
    """Lanes 8i to 8i + 7 give the addresses of the rows of tile i."""
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        d.need(modifier)
    count, transposed, space = int(d.need("x1", "x2", "x4")[1]), d.take("trans"), d.need(*SHARED)
    text = d.instruction.text
    # In memory order a warp's data is [column, warp, tile, row]; in registers, [tile, warp, row,
    # column]. Without a transpose, a pair of columns moves as one element.
    columns, dtype = (8, np.uint16) if transposed else (4, np.uint32)
    order = (2, 1, 0, 3) if transposed else (2, 1, 3, 0)

    def addressing(cohort: Cohort) -> Array:
        cohort.require_whole(32)
        active = cohort.active()
        return active if count == 4 else active & (np.arange(cohort.shape[1]) % 32 < 8 * count)

    if d.opcode == "ldmatrix":
        write, address = _results(d, d.expect(2)[0], count), d.address(d.operands[1])

        def load_tiles(cohort: Cohort) -> None:
            active = addressing(cohort)
            rows = load(cohort, text, space, address(cohort), active, columns, 128 // columns)
            tiles = rows.reshape(columns, -1, 4, 8)[:, :, :count].transpose(order).copy()
            write(cohort, tiles.view(np.uint32).reshape(count, *cohort.shape))

        return load_tiles

    address, read = d.address(d.expect(2)[0]), _fragment(d, d.operands[1], count)

    def store_tiles(cohort: Cohort) -> None:
        rows = np.empty((columns, *cohort.shape), dtype)
        tiles = rows.reshape(columns, -1, 4, 8)[:, :, :count].transpose(order)
        tiles[...] = read(cohort).view(dtype).reshape(tiles.shape)
        store(cohort, text, space, address(cohort), addressing(cohort), rows)

    return store_tiles


@numba.njit(cache=True)
def _assemble(fragment: Array, values: Array, tiles_down: int) -> Array:
    """[registers, lanes] as [warps, 8 * tiles_down, 16]. The tiles go down, then across."""
    matrices = np.empty((fragment.shape[1] // 32, 8 * tiles_down, 16), np.float32)
    for tile in range(len(fragment)):
        top, left = tile % tiles_down * 8, tile // tiles_down * 8
        for lane in range(fragment.shape[1]):
            row, column, pair = top + (lane >> 2 & 7), left + (lane & 3) * 2, fragment[tile, lane]
            matrices[lane >> 5, row, column] = values[pair & 0xFFFF]
            matrices[lane >> 5, row, column + 1] = values[pair >> 16]
    return matrices


@numba.njit(cache=True)
def _accumulate(sums: Array, products: Array) -> None:
    """Adds [warps, 16, N] to [N / 2, lanes]. Four registers hold 16 rows of 8 columns."""
    for warp in range(len(products)):
        for register in range(len(sums)):
            top, left = (register >> 1 & 1) * 8, (register >> 2) * 8 + (register & 1)
            for lane in range(32):
                product = products[warp, top + (lane >> 2), left + (lane & 3) * 2]
                sums[register, warp * 32 + lane] += product


def _matrices(fragment: Array, kind: str) -> Array:
    return _assemble(fragment.reshape(len(fragment), -1), VALUES[kind], len(fragment) // 2)


def _add_products(sums: Array, products: Array) -> Array:
    flat = sums.view(np.float32).reshape(len(sums), -1)
    _accumulate(flat, products.reshape(-1, 16, products.shape[-1]))
    return sums


@INSTRUCTIONS.decodes("mma")
def _mma(d: Decoder) -> Step:
    for modifier in ("sync", "aligned", "m16n8k16", "row", "col", "f32", "f32"):
        d.need(modifier)
    kind = d.need(d.need(*HALVES))
    destination, a, b, c = d.expect(4)
    left, right, addend = _fragment(d, a, 4), _fragment(d, b, 2), _fragment(d, c, 4)
    write = _results(d, destination, 4)

    def run(cohort: Cohort) -> None:
        cohort.require_whole(32)
        products = _matrices(left(cohort), kind) @ _matrices(right(cohort), kind).swapaxes(1, 2)
        write(cohort, _add_products(addend(cohort), products))

    return run


@cache
def _chunk_offsets(descriptor: int, rows: int, transposed: bool) -> Array:
    """Where each run of 8 elements lies, for a matrix descriptor.

    They are in the order of a [rows, 16] matrix, or of a [16, rows] one if it is transposed.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if descriptor >> 49 & 7:
        raise ExecutionError("unknown form (a matrix descriptor with a base offset)")
    span = (16, 128, 64, 32)[descriptor >> 62]  # bytes in a swizzled row; 16 is no swizzle
    if transposed:
        k, row = np.ogrid[:16, :rows:8]
        if span == 16:
            at = row // 8 * stride + k // 8 * leading + k % 8 * 16
        else:
            at = row * 2 % span + row * 2 // span * leading + k % 8 * span + k // 8 * stride
    else:
        row, k = np.ogrid[:rows, :16:8]
        at = row // 8 * stride + row % 8 * span + (k // 8 * leading if span == 16 else k * 2)
    at = (start + at).ravel()
    return at ^ (at >> 7 & span // 16 - 1) << 4


def _described(d: Decoder, operand: Operand, rows: int, transposed: bool, kind: str) -> Reader:
    """Reads a matrix in shared memory as [CTAs, warpgroups, rows, 16]."""
    read = d.bits(operand, 64)

    def run(cohort: Cohort) -> Array:
        descriptors, shared = read(cohort), cohort.shared
        if descriptors.shape[1] > 1:
            by_thread = descriptors.reshape(len(descriptors), -1, _WARPGROUP)
            descriptors = by_thread[:, :, 0]
            if (by_thread != descriptors[:, :, None]).any():
                raise ExecutionError("the threads of a warpgroup give different descriptors")
        distinct = descriptors[:1] if (descriptors == descriptors[0]).all() else descriptors
        offsets = np.empty((cohort.shape[0], descriptors.shape[1] * rows * 2), np.int64)
        offsets[...] = [
            np.concatenate([_chunk_offsets(each, rows, transposed) for each in cta])
            for cta in distinct.tolist()
        ]
        if fault := shared_memory.check_dot_operand(
            shared.cells, shared.shift, cohort.slots, cohort.clock, offsets, shared.size
        ):
            raise ExecutionError(shared_memory.FAULTS[fault])
        chunks = offsets + cohort.slots[:, None] * shared.data.shape[1] >> 4
        values = widen(shared.data.view(np.uint16).reshape(-1, 8).take(chunks, 0), kind)
        if transposed:
            return values.reshape(len(offsets), -1, 16, rows).swapaxes(2, 3)
        return values.reshape(len(offsets), -1, rows, 16)

    return run


@INSTRUCTIONS.decodes("wgmma")
def _wgmma(d: Decoder) -> Step:
    action = d.need("mma_async", "fence", "commit_group", "wait_group")
    d.need("sync")
    d.need("aligned")
    if action == "mma_async":
        return _issue(d)
    if action == "fence":  # a missing one is not noticed
        d.expect(0)
        return lambda cohort: cohort.require_all("wgmma")
    count = group_step(d, action, DOTS)

    def run(cohort: Cohort) -> None:
        count(cohort)
        cohort.dots = [dot for dot in cohort.dots if dot.group > cohort.clock[DOTS + WAITED]]

    return run


def _issue(d: Decoder) -> Step:
    columns = int(d.need(*(f"m64n{n}k16" for n in range(8, 257, 8)))[4:-3])
    d.need("f32")
    kind = d.need(d.need(*HALVES))
    in_registers = len(d.operands) > 1 and isinstance(d.operands[1], list)
    sums, a, b, keeps, scale_a, scale_b, *flags = d.expect(7 if in_registers else 8)
    d.literal(scale_a, 1)
    d.literal(scale_b, 1)
    transposed = [bool(d.literal(flag, 0, 1)) for flag in flags]
    left = _fragment(d, a, 4) if in_registers else _described(d, a, 64, transposed[0], kind)
    d.dot_operands = operands = frozenset(d.reads if in_registers else ())
    right, keep = _described(d, b, columns, transposed[-1], kind), d.bits(keeps, 1)
    addend, write = _fragment(d, sums, columns // 2), _results(d, sums, columns // 2)
    accumulators = frozenset(d.writes)

    def run(cohort: Cohort) -> None:
        cohort.require_all("wgmma")
        weights = left(cohort)
        if in_registers:
            weights = _matrices(weights, kind).reshape(cohort.shape[0], -1, 64, 16)
        products = np.empty((cohort.shape[0], cohort.shape[1] // _WARPGROUP, 64, columns), "f4")
        products[...] = weights @ right(cohort).swapaxes(2, 3)
        old, kept = addend(cohort), keep(cohort)
        write(cohort, _add_products(old if kept.all() else old * kept, products))
        group = int(cohort.clock[DOTS + COMMITTED]) + 1
        cohort.dots.append(PendingDot(group, operands, accumulators))

    return run


def watch_registers(step: Step, operands: set[int], accumulators: set[int]) -> Step:
    """For a step that writes some wgmma's operands, or computes with its accumulators."""

    def run(cohort: Cohort) -> None:
        if any(dot.accumulators & accumulators for dot in cohort.dots):
            raise ExecutionError("wgmma's accumulator is used in flight, before its wait")
        snapshot = {n: cohort.registers[n] for dot in cohort.dots for n in dot.operands & operands}
        step(cohort)
        if any((cohort.registers[number] != value).any() for number, value in snapshot.items()):
            raise ExecutionError("wgmma's register operand is changed in flight, before its wait")

    return run
