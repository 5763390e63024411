"""The attention kernels and the 4-bit product, at Llama-3-8B's sizes."""

import time
from collections.abc import Callable, Iterator
from statistics import median

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.rounds import verdict
from tests.kernels.conformance.rig import Rig
from tgi_py.cli.bench.report import Table
from tgi_py.kernels.operands import AttentionParams, Code
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import open_runtime

Run = Callable[[], None]

HEADS, KV_HEADS, SIZE = 32, 8, 128
COPIES = 4  # of the data that a memory-bound kernel reads in turn, so that L2 holds none of it


def results() -> Table:
    return Table(
        ["Workload".ljust(44), "Ours".ljust(16), "Against".ljust(28), "Ratio", "Goal", "Met"]
    )


class Bench:
    """Times kernels on one device."""

    def __init__(self, toy: bool) -> None:
        self.toy = toy
        self.device = torch.device("cpu" if toy else "cuda:0")
        self.dtype = torch.float16 if toy else torch.bfloat16
        self.title = "A toy run" if toy else torch.cuda.get_device_name()
        self.runtime = open_runtime(self.device)
        self.ops = TritonOps(self.runtime, self.dtype, self.dtype)
        self._rig = Rig(self.ops, self.dtype)

    def size(self, real: int) -> int:
        return max(1, real // 512) if self.toy else real

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def seconds(self, *runs: Run) -> list[float]:
        """Each one's median, measured alternately, and replayed so that launching costs nothing."""
        replays = [self.runtime.capture(run) for run in runs]
        rounds, repeats = (1, 1) if self.toy else (9, 10)

        def once(replay: Run) -> float:
            started = time.perf_counter()
            for _ in range(repeats):
                replay()
            if event := self.runtime.record_event():
                event.synchronize()
            return (time.perf_counter() - started) / repeats

        samples = [[once(replay) for replay in replays] for _ in range(rounds)]
        return [median(column) for column in zip(*samples, strict=True)]

    def copy_rate(self) -> float:
        source = self.random(self.size(1 << 30))
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))[0]

    def attention(self, rows: int, context: int, new: int, copies: int = 1) -> Run:
        table = self._rig.block_table(rows, context)
        batch = self._rig.batch([(r, context - new, new) for r in range(rows)], table, padding=0)
        caches = [self.ops.new_cache(table.numel() + 1, KV_HEADS, SIZE) for _ in range(copies)]
        for cache in caches:
            cache.values.normal_()
        q, out = self.random(rows * new, HEADS * SIZE), self.random(rows * new, HEADS * SIZE)
        layer = AttentionParams(HEADS, KV_HEADS, SIZE, SIZE**-0.5)

        def run() -> None:
            for cache in caches:
                self.ops.attend(q, layer, cache, batch, out)

        return run

    def torch_attention(self, tokens: int, backend: SDPBackend) -> Run:
        q, k, v = (self.random(1, heads, tokens, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))

        def run() -> None:
            with sdpa_kernel(backend):
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        return run

    def int4_product(self, tokens: int) -> tuple[Run, int]:
        """The gate and up projections, and the bytes that a run reads."""
        outputs, inputs = self.size(28672), 4096
        weight = self._rig.quantized(Code.INT4, outputs, inputs, 32)
        matrices = [self.ops.pack(weight) for _ in range(COPIES)]
        x, out = self.random(tokens, inputs), self.random(tokens, outputs)

        def run() -> None:
            for matrix in matrices:
                self.ops.linear(x, matrix, out)

        return run, sum(matrix.nbytes for matrix in matrices)


def _prefill_rows(bench: Bench, tokens: int) -> Iterator[list[str]]:
    ours = bench.attention(1, bench.size(tokens), bench.size(tokens))
    teraflops = 2 * bench.size(tokens) ** 2 * HEADS * SIZE / 1e12  # the causal half
    name = f"Prefill attention, {tokens // 1024}k"
    for peer, backend, goal in (
        ("SDPA flash", SDPBackend.FLASH_ATTENTION, 1.3),
        ("cuDNN", SDPBackend.CUDNN_ATTENTION, None),
    ):
        theirs = bench.torch_attention(bench.size(tokens), backend)
        try:
            theirs()
        except RuntimeError:
            yield [name, "", f"{peer}: not available", "", "", ""]
            continue
        we, they = (teraflops / seconds for seconds in bench.seconds(ours, theirs))
        yield [name, f"{we:.0f} TFLOP/s", f"{peer}, {they:.0f}", *judged(we / they, goal)]


def judged(ratio: float, goal: float | None) -> list[str]:
    return verdict(ratio, goal) if goal else [f"{ratio:.2f}×", "", ""]


def measure(bench: Bench, roof: float, table: Table) -> None:
    def against_roof(name: str, run: Run, read: int, goal: float | None) -> None:
        rate = read / bench.seconds(run)[0]
        table.add([name, f"{rate / 1e12:.2f} TB/s", "the roof", *judged(rate / roof, goal)])

    for tokens in (4096, 16384):
        for row in _prefill_rows(bench, tokens):
            table.add(row)
    for rows, context, goal in ((64, 2048, 0.85), (1, 32768, 0.7)):
        name = f"Decode attention, {rows} × {context // 1024}k"
        rows, context = bench.size(rows), bench.size(context)
        read = COPIES * rows * context * 2 * KV_HEADS * SIZE * bench.dtype.itemsize
        against_roof(name, bench.attention(rows, context, 1, COPIES), read, goal)
    against_roof("int4 product, 1 token", *bench.int4_product(1), None)
