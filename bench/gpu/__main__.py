"""Measures the kernels, and then serving over HTTP, against this GPU's copy rate."""

import argparse
import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from tgi_py.errors import Fault
from tgi_py.system.devices import find_gpus, triton_obstacle

WEIGHTS_GB = 19


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--only", choices=["kernels", "serving", "tiles"], help="tiles: try others")
    parser.add_argument("--toy", action="store_true", help="a trial on the CPU; no figure counts")
    parser.add_argument(
        "--scratch",
        type=Path,
        default=tempfile.gettempdir(),
        help=f"a folder with room for {WEIGHTS_GB} GB of weights",
    )
    options = parser.parse_args()
    if options.only in (None, "serving") and (lack := _serving_lacks(options.scratch, options.toy)):
        parser.error(lack)
    try:
        _run(options)
    except Fault as fault:
        raise SystemExit(str(fault)) from None


def _serving_lacks(scratch: Path, toy: bool) -> str | None:
    """Asked first, so that a run does not fail minutes in."""
    if not (scratch.is_dir() and os.access(scratch, os.W_OK)):
        return f"--scratch {scratch} is not a folder that can be written to"
    if toy or find_gpus().obstacle:
        return None
    if (free := shutil.disk_usage(scratch).free / 1e9) < WEIGHTS_GB:
        return f"{scratch} has {free:.0f} GB free, and the weights take {WEIGHTS_GB}: use --scratch"
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi, which tells how busy the GPU is, is not on the PATH"
    return None


def _run(options: argparse.Namespace) -> None:
    if options.toy:
        os.environ["TRITON_INTERPRET"] = "1"  # before triton is imported
    elif obstacle := find_gpus().obstacle or triton_obstacle(find_gpus().gpus[:1]):
        raise obstacle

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
