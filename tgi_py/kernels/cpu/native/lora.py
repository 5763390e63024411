"""LoRA: applies each token's own adapter. A task is one `LoraPart` of one token's adapter."""

from tgi_py.kernels.cpu.native.constants import KIND, LANES, PREFETCH_BYTES, RANK_TILE, STRIP
from tgi_py.kernels.cpu.native.language import Floats, Ints, Longs, Scratch, inline, kernel
from tgi_py.kernels.cpu.native.maths import read, to_fp32, write
from tgi_py.kernels.cpu.native.vector import (
    fma,
    full,
    load,
    pointer_at,
    prefetch,
    row,
    row_sums,
    store,
    strided,
    times,
)

# The table has PARTS entries of these words for each adapter slot.
#   RANK: a multiple of RANK_TILE, or 0 for an absent part
#   WEIGHTS: the address of A, [rank / RANK_TILE, inputs / LANES, RANK_TILE, LANES],
#     which is followed by B, [width / STRIP, rank, STRIP]
#   FACTORS: the address of a scale for each rank
#   GAIN, SHIFT: addresses, or 0
PARTS = 3
RANK, START, WIDTH, WEIGHTS, FACTORS, GAIN, SHIFT, FIELDS = range(8)


@inline
def _apply_delta(delta: Floats, part: Longs, out: Floats) -> None:
    """out = (out + delta) * gain + shift"""
    width = part[WIDTH]
    for i in range(0, width, LANES):
        y = read(out, i, width, 0) + load(delta + i, 1, LANES)
        if part[GAIN]:
            y = y * read(pointer_at(part[GAIN], "f32"), i, width, 0)
        if part[SHIFT]:
            y += read(pointer_at(part[SHIFT], "f32"), i, width, 0)
        write(out, i, width, y)


@kernel
def lora(
    task: int, shrunk: Scratch, x: Floats, inputs: int, table: Longs, adapters: Ints, out: Floats
) -> None:
    t = task // PARTS
    if adapters[t] < 0:
        return
    part = row(table, adapters[t]) + task % PARTS * FIELDS
    rank = part[RANK]
    if rank == 0:
        return
    w = strided(pointer_at(part[WEIGHTS], KIND), LANES)
    for r in range(0, rank, RANK_TILE):
        sums = full(0, "f32", RANK_TILE, LANES)
        for i in range(0, inputs, LANES):
            prefetch(w, 1, times(RANK_TILE, LANES), PREFETCH_BYTES)
            sums = fma(to_fp32(load(w, RANK_TILE, LANES)), read(row(x, t), i, inputs, 0), sums)
            w += RANK_TILE * LANES
        store(shrunk + r, row_sums(sums) * load(pointer_at(part[FACTORS], "f32") + r, 1, RANK_TILE))
    delta = shrunk + rank
    for column in range(0, part[WIDTH], STRIP):
        strip = full(0, "f32", 1, STRIP)
        for r in range(rank):
            prefetch(w, 1, STRIP, PREFETCH_BYTES)
            strip = fma(to_fp32(load(w, 1, STRIP)), shrunk[r], strip)
            w += STRIP
        store(delta + column, strip)
    _apply_delta(delta, part, row(out, t) + part[START])
