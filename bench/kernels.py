"""Each CPU op's time in a step of SmolLM2-135M's shape, against this machine's roofs.

An op's roof is the longer of reading its bytes and doing its multiply-adds in fp32, so integer
kernels can pass 100%. Each op runs once for every layer, so its weights come from memory.
"""

import argparse
import hashlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tgi_py.kernels.batch import Batch, BatchShape, SamplingBatch, SamplingField
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import CompilationUnit, load
from tgi_py.kernels.cpu.memory import lazy_zeros
from tgi_py.kernels.cpu.native.constants import LANES
from tgi_py.kernels.cpu.native.language import Floats, Scratch, kernel
from tgi_py.kernels.cpu.native.vector import fma, full, prefetch, row, store
from tgi_py.kernels.cpu.native.vector import load as load_tile
from tgi_py.kernels.cpu.ops import CpuOps
from tgi_py.kernels.cpu.pool import shared_pool
from tgi_py.kernels.operands import AttentionParams, Code, NormParams, Quantized, Weight
from tgi_py.specs.activation import Activation
from tgi_py.system.memory import usable_cores

LAYERS, HIDDEN, INNER, VOCABULARY = 30, 576, 1536, 49152
ATTENTION = AttentionParams(heads=9, kv_heads=3, head_size=64, scale=0.125)
QKV = (ATTENTION.heads + 2 * ATTENTION.kv_heads) * ATTENTION.head_size
MATRICES = {
    "qkv": (QKV, HIDDEN),
    "out": (HIDDEN, HIDDEN),
    "gate, up": (2 * INNER, HIDDEN),
    "down": (HIDDEN, INNER),
}
# Rows, each with tokens before and new tokens.
STEPS = {
    "one": (1, 96, 1),
    "crowd": (16, 192, 1),
    "prompt": (1, 0, 512),
    "deep": (1, 4096, 1),
    "long": (1, 2048, 256),
}


@kernel
def stream(task: int, sink: Scratch, x: Floats, width: int) -> None:
    sums = full(0, "f32", 1, 64)
    for i in range(0, width, 64):
        prefetch(row(x, task) + i, 1, 64, 2048)
        sums += load_tile(row(x, task) + i, 1, 64)
    store(sink, sums)


@kernel
def multiply(task: int, x: Floats, steps: int) -> None:
    sums, factor = load_tile(x, 12, LANES), load_tile(x, 1, LANES)
    for _ in range(steps):
        sums = fma(factor, factor, sums)
    store(x, sums)


class Roofline(NamedTuple):
    """The machine's roofline: bytes read, and products computed, in a second."""

    bytes: float  # a second
    products: float


class TimedOp(NamedTuple):
    """A kernel to time, with the bytes and products that it needs."""

    name: str
    run: Callable[[int], None]  # in one layer
    bytes: int = 0
    products: int = 0
    layers: int = LAYERS


def fastest(run: Callable[[], None], seconds: float = 0.15) -> float:
    times: list[float] = []
    while sum(times) < seconds or len(times) < 2:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def measure_roofs(ops: CpuOps) -> Roofline:
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    library = load(CompilationUnit(f"roofs-{version}", (sys.modules[__name__],)), ops.target)
    launch = Launcher(shared_pool(ops.target, ops.threads))
    x, steps = lazy_zeros((512, 1 << 17), torch.float32).zero_(), 1 << 18
    reading = fastest(partial(launch, library[stream], *x.shape, x, x.shape[1], scratch=64))
    tasks = 16 * ops.threads
    multiplying = fastest(partial(launch, library[multiply], tasks, steps, x, steps))
    return Roofline(x.nbytes / reading, tasks * steps * 12 * ops.target.tiling.lanes / multiplying)


def random_weight(kind: str, outputs: int, inputs: int) -> Weight:
    if kind not in ("int8", "int4"):
        return (torch.randn(outputs, inputs) / 32).to(getattr(torch, kind))
    code, width = (Code.INT8, inputs) if kind == "int8" else (Code.INT4, inputs // 2)
    codes = torch.randint(128, (outputs, width), dtype=torch.uint8)
    scales = torch.full((outputs, inputs // 32), 1e-3, dtype=torch.float16)
    return Quantized(code, codes, scales, 32, integer_math=True)


def make_batch(rows: int, before: int, new: int, block_size: int) -> Batch:
    ints = partial(torch.arange, dtype=torch.int32)
    slots, positions = ints(rows).repeat_interleave(new), ints(before, before + new).repeat(rows)
    table = ints(rows * -(-(before + new) // block_size)).view(rows, -1)
    shape, lengths = BatchShape(rows * new, rows, 0, 0, new, rows), ints(rows) * 0 + before + new
    starts, adapters = ints(rows + 1) * new, slots * 0 - 1
    return Batch(shape, slots, positions, adapters, starts, ints(rows), lengths, table, table)


def step_ops(
    ops: CpuOps, matrices: dict[str, list], rows: int, before: int, new: int
) -> Iterator[TimedOp]:
    batch, tokens = make_batch(rows, before, new, ops.block_size), rows * new
    x, out = (
        {n: torch.randn(tokens, n) for n in (HIDDEN, QKV, INNER, 2 * INNER)} for _ in range(2)
    )
    angles, norm = torch.zeros(tokens, 64), NormParams(torch.ones(HIDDEN), None, 1e-5)
    caches = [ops.new_cache(batch.block_table.numel(), 3, 64) for _ in range(LAYERS)]
    for cache in caches:
        cache.blocks.fill_(1)
        cache.scales.fill_(0.1)
    logits, picked = torch.randn(rows, VOCABULARY), batch.row_slots.clone()
    sampling_batch = SamplingBatch(
        torch.zeros(rows, len(SamplingField)), picked, picked, picked, batch.history
    )

    def linear(name: str) -> TimedOp:
        (outputs, inputs), stack = MATRICES[name], matrices[name]
        run = lambda i: ops.linear(x[inputs], stack[i], out[outputs])  # noqa: E731
        return TimedOp(name, run, stack[0].nbytes, tokens * outputs * inputs)

    add_norm = TimedOp("norm", lambda _: ops.add_norm(out[HIDDEN], x[HIDDEN], norm, x[HIDDEN]))
    yield linear("qkv")
    yield TimedOp(
        "rope, store", lambda i: ops.rope_store(out[QKV], ATTENTION, angles, caches[i], batch)
    )
    yield TimedOp(
        "attention",
        lambda i: ops.attend(out[QKV][:, :HIDDEN], ATTENTION, caches[i], batch, x[HIDDEN]),
        rows * (before + new) * (QKV - HIDDEN) * 2,
        tokens * (before + (new + 1) // 2) * HIDDEN * 2,
    )
    yield from (linear("out"), add_norm, linear("gate, up"))
    yield TimedOp("activate", lambda _: ops.activate(out[2 * INNER], Activation.SILU, x[INNER]))
    yield from (linear("down"), add_norm)
    (head,) = matrices["head"]
    project = lambda _: ops.linear(x[HIDDEN][:rows], head, logits)  # noqa: E731
    yield TimedOp("vocabulary", project, head.nbytes, rows * VOCABULARY * HIDDEN, layers=1)
    yield TimedOp(
        "sample",
        lambda _: ops.sample(logits, sampling_batch, picked, angles[:, 0].clone()),
        layers=1,
    )


def timed(ops: CpuOps, step: list[TimedOp], evict: Callable[[], None]) -> float:
    def run() -> None:
        for layer in range(LAYERS):
            for op in step:
                if layer >= LAYERS - op.layers:
                    op.run(layer)

    replay, times = ops.runtime.capture(run), []
    while sum(times) < 0.4 and len(times) < 15:
        evict()
        started = time.perf_counter()
        replay()
        times.append(time.perf_counter() - started)
    return sorted(times)[len(times) // 3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", default=["bfloat16", "int8", "int4"])
    parser.add_argument("--steps", nargs="+", default=list(STEPS), choices=STEPS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    torch.set_num_threads(1)
    ops = CpuOps(torch.int16, options.threads)
    roofs = measure_roofs(ops)
    print(f"Roofs: {roofs.bytes / 1e9:.0f} GB/s, {2 * roofs.products / 1e9:.0f} GFLOP/s.")
    print("Each cell is microseconds a step, and the share of the op's roof reached.")
    ballast = ops.pack(torch.zeros(1 << 16, 1024, dtype=torch.bfloat16))
    evict = partial(ops.linear, torch.zeros(1, 1024), ballast, torch.zeros(1, 1 << 16))

    def cell(step: list[TimedOp]) -> str:
        took = timed(ops, step, evict)
        roof = sum(o.layers * max(o.bytes / roofs.bytes, o.products / roofs.products) for o in step)
        return f"{took * 1e6:,.0f}" + (f" ({roof / took:.0%})" if roof else "")

    for kind in options.weights:
        weights = {name: random_weight(kind, *shape) for name, shape in MATRICES.items()}
        matrices = {name: [ops.pack(w) for _ in range(LAYERS)] for name, w in weights.items()}
        matrices["head"] = [ops.pack(random_weight(kind.replace("4", "8"), VOCABULARY, HIDDEN))]
        columns = []
        for name in options.steps:
            step = list(step_ops(ops, matrices, *STEPS[name]))
            names = dict.fromkeys(op.name for op in step)
            cells = {n: cell([op for op in step if op.name == n]) for n in names}
            columns.append(cells | {"**step**": cell(step)})
        print(f"\n| {kind} | {' | '.join(options.steps)} |\n|---|{'--:|' * len(columns)}")
        for name in columns[0]:
            print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()
