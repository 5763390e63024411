"""Measures the kernels, and then serving over HTTP, against this GPU's copy rate."""

import argparse
import asyncio
import os
from pathlib import Path

from tgi_py.core.devices import survey


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--only", choices=["kernels", "serving", "tiles"], help="tiles: try others")
    parser.add_argument("--toy", action="store_true", help="a trial on the CPU; no figure counts")
    parser.add_argument("--scratch", type=Path, help="a folder with room for 19 GB of weights")
    options = parser.parse_args()
    if options.toy:
        os.environ["TRITON_INTERPRET"] = "1"  # before triton is imported
    elif obstacle := survey().obstacle:
        raise SystemExit(str(obstacle))

    from bench.gpu import kernels, serving, tiles

    bench = kernels.Bench(options.toy)
    roof = bench.copy_rate()
    print(f"{bench.title}; the roof is {roof / 1e12:.3g} TB/s, read plus written\n")
    if options.only == "tiles":
        tiles.sweep(bench)
        return
    table = kernels.results()
    if options.only != "serving":
        kernels.measure(bench, roof, table)
    if options.only != "kernels":
        asyncio.run(serving.measure(options.toy, options.scratch, roof, table))


if __name__ == "__main__":
    main()
