"""Times other tiles than those of `tgi_py/kernels/triton/tiles.py`, to improve that table."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from triton.runtime.errors import OutOfResources

from bench.gpu.kernels import COPIES, SIZE, Bench, Run
from tgi_py.cli.bench.report import Table
from tgi_py.kernels.triton.tiles import TileConfig


def sweep(bench: Bench) -> None:
    table, chosen = (
        Table(["Workload".ljust(22), "Best tiles".ljust(48), "Speed-up"]),
        bench.runtime.tiles,
    )

    def compare(name: str, run: Run, field: str, candidates: Iterable[tuple[int, ...]]) -> None:
        [present] = bench.seconds(run)
        times = {}
        for tile in list(map(TileConfig._make, candidates))[: 1 if bench.toy else None]:
            entry = (tile,) if field == "matmul" else {SIZE: tile}
            bench.runtime.tiles = replace(chosen, **{field: entry})
            try:
                [times[tile]] = bench.seconds(run)
            except OutOfResources:
                continue
            finally:
                bench.runtime.tiles = chosen
        for tile in sorted(times, key=times.__getitem__)[:3]:
            table.add([name, tile, f"{present / times[tile]:.2f}×"])

    tokens = bench.size(4096)
    prefill = product((64, 128), (32, 64), (4, 8), (3, 5))
    compare("Prefill attention, 4k", bench.attention(1, tokens, tokens), "prefill", prefill)
    for rows, context in ((64, 2048), (1, 32768)):
        run = bench.attention(bench.size(rows), bench.size(context), 1, COPIES)
        decode = product((16,), (32, 64), (2, 4), (3, 5))
        compare(f"Decode, {rows} × {context // 1024}k", run, "decode", decode)
    for rows in (16, 64):
        matmul = product((rows,), (64, 128), (4, 8), (2, 3, 5))
        compare(f"int4, {rows} tokens", bench.int4_product(rows)[0], "matmul", matmul)
