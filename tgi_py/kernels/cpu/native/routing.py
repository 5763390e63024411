"""Chooses each token's experts, and brings each expert's rows together."""

import math

from tgi_py.kernels.cpu.native.language import Floats, Ints, Scratch, kernel
from tgi_py.kernels.cpu.native.maths import copy
from tgi_py.kernels.cpu.native.vector import cast, row


@kernel
def route(
    t: int,
    shares: Scratch,
    logits: Floats,
    count: int,
    k: int,
    renormalize: int,
    experts: Ints,
    weights: Floats,
) -> None:
    x, best, everything, chosen = row(logits, t), -math.inf, 0.0, 0.0
    for e in range(count):
        best = max(best, x[e])
    for e in range(count):
        shares[e] = math.exp(x[e] - best)
        everything += shares[e]
    for j in range(k):
        top = 0
        for e in range(count):
            if shares[e] > shares[top] or shares[top] < 0:
                top = e
        row(experts, t)[j] = top
        row(weights, t)[j] = shares[top]
        chosen += shares[top]
        shares[top] = -1
    copy(row(weights, t), row(weights, t), k, 1 / (chosen if renormalize else everything))


@kernel
def sort_rows(
    _: int,
    scratch: Scratch,
    experts: Ints,
    k: int,
    rows: int,
    count: int,
    places: Ints,
    owners: Ints,
    runs: Ints,
) -> None:
    """Gives each row its place in the order of experts, and each place its expert in `owners`.

    Each row of `runs` is an expert in use, with its first place and its end. The rest are empty.
    """
    starts = cast(scratch, "i32")
    for e in range(count):
        starts[e] = 0
    for r in range(rows):
        starts[row(experts, r // k)[r % k]] += 1
    used, start = 0, 0
    for e in range(count):
        size, starts[e] = starts[e], start
        if size:
            run = row(runs, used)
            run[0], run[1], run[2] = e, start, start + size
            used, start = used + 1, start + size
    for rest in range(used, min(count, rows)):
        row(runs, rest)[1] = row(runs, rest)[2] = 0
    for r in range(rows):
        e = row(experts, r // k)[r % k]
        places[r], owners[starts[e]] = starts[e], e
        starts[e] += 1


@kernel
def scatter(r: int, x: Floats, repeats: int, places: Ints, width: int, out: Floats) -> None:
    copy(row(x, r // repeats), row(out, places[r]), width, 1)
