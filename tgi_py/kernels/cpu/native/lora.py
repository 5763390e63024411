"""Applies each token's own adapter. A task is one part of one token's adapter."""

from tgi_py.kernels.cpu.native.constants import AHEAD, KIND, LANES, RANKS, STRIP
from tgi_py.kernels.cpu.native.language import Floats, Ints, Longs, Scratch, inline, kernel
from tgi_py.kernels.cpu.native.maths import read, widen, write
from tgi_py.kernels.cpu.native.vector import (
    fma,
    full,
    load,
    pointer_at,
    prefetch,
    row,
    store,
    strided,
    times,
    totals,
)

# A slot has PARTS entries of these words. RANK is a multiple of RANKS, or 0 for no part.
# WEIGHTS is the address of A, [rank / RANKS, inputs / LANES, RANKS, LANES], which B follows,
# [width / STRIP, rank, STRIP]. FACTORS is that of a scale for each rank; GAIN and SHIFT may be 0.
PARTS = 3
RANK, START, WIDTH, WEIGHTS, FACTORS, GAIN, SHIFT, FIELDS = range(8)


@inline
def _finish(change: Floats, part: Longs, out: Floats) -> None:
    width = part[WIDTH]
    for i in range(0, width, LANES):
        y = read(out, i, width, 0) + load(change + i, 1, LANES)
        if part[GAIN]:
            y = y * read(pointer_at(part[GAIN], "f32"), i, width, 0)
        if part[SHIFT]:
            y += read(pointer_at(part[SHIFT], "f32"), i, width, 0)
        write(out, i, width, y)


@kernel
def lora(
    task: int, low: Scratch, x: Floats, inputs: int, bank: Longs, adapters: Ints, out: Floats
) -> None:
    t = task // PARTS
    if adapters[t] < 0:
        return
    part = row(bank, adapters[t]) + task % PARTS * FIELDS
    rank = part[RANK]
    if rank == 0:
        return
    w = strided(pointer_at(part[WEIGHTS], KIND), LANES)
    for r in range(0, rank, RANKS):
        sums = full(0, "f32", RANKS, LANES)
        for i in range(0, inputs, LANES):
            prefetch(w, 1, times(RANKS, LANES), AHEAD)
            sums = fma(widen(load(w, RANKS, LANES)), read(row(x, t), i, inputs, 0), sums)
            w += RANKS * LANES
        store(low + r, totals(sums) * load(pointer_at(part[FACTORS], "f32") + r, 1, RANKS))
    change = low + rank
    for column in range(0, part[WIDTH], STRIP):
        strip = full(0, "f32", 1, STRIP)
        for r in range(rank):
            prefetch(w, 1, STRIP, AHEAD)
            strip = fma(widen(load(w, 1, STRIP)), low[r], strip)
            w += STRIP
        store(change + column, strip)
    _finish(change, part, row(out, t) + part[START])
