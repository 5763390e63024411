"""The matmul micro-kernel for 16-bit integers, which x86 multiplies twice as fast as floats.

Each row of the inputs and of the weights has one scale, which bounds its Euclidean norm. So by
Cauchy-Schwarz a whole dot product fits in 32 bits, and it is exact in any order. The rounding
costs about as much as fp16's does. A 32-bit word holds two neighbouring inputs.
"""

from tgi_py.kernels.cpu.native.cache import int16_scale
from tgi_py.kernels.cpu.native.constants import LANES, LINE_WORDS, PANEL, STREAMS, UNROLL, WORD_DOT
from tgi_py.kernels.cpu.native.language import Const, Floats, Tile, inline, unrolled
from tgi_py.kernels.cpu.native.maths import read
from tgi_py.kernels.cpu.native.tiles import MatrixArgs, PrefetchPlan
from tgi_py.kernels.cpu.native.vector import (
    cast,
    convert,
    dot_words,
    full,
    load,
    round_nearest,
    row,
    store,
    stream,
    times,
)

PADDED_TO = 2 * LINE_WORDS  # rows are padded with zeros to a multiple of this many inputs


@inline
def quantize_row(x: Floats, depth: int, out: Floats) -> None:
    """Writes a cache line that starts with the row's scale, and then the rounded inputs."""
    out[0] = scale = int16_scale(x, depth)
    words = cast(out + LINE_WORDS, "i16")
    for i in range(0, (depth + PADDED_TO - 1) // PADDED_TO * PADDED_TO, LANES):
        values = round_nearest(read(x, i, depth, 0) * (1 / scale))
        store(words + i, convert(convert(values, "i32"), "i16"))


@inline
def word_tile(
    x: Floats, matrix: MatrixArgs, panel: int, prefetching: PrefetchPlan, rows: Const
) -> Tile:
    """Multiplies one panel. x comes from `quantize_row`."""
    w, inputs = row(cast(matrix.weights, "i32"), panel), cast(x, "i32") + LINE_WORDS
    sums = full(0, "i32", rows, PANEL)
    for iteration in range(matrix.group // (2 * UNROLL)):
        ahead = prefetching.ahead - iteration * UNROLL * prefetching.lag
        stream(w, 1, times(UNROLL, PANEL), ahead, STREAMS)
        for k in unrolled(UNROLL):
            sums = dot_words(
                WORD_DOT, sums, load(w + k * PANEL, 1, PANEL), load(inputs + k, rows, 1)
            )
        inputs, w = inputs + UNROLL, w + UNROLL * PANEL
    scales = load(row(cast(matrix.scales, "f32"), panel), 1, PANEL)
    return convert(sums, "f32") * load(x, rows, 1) * scales
