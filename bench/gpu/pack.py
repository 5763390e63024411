"""Fetches the wheels that `make test-gpu` and `make bench-gpu` need on a host with no network.

They are of the versions installed here. On the host, from the checkout:
    pip install --no-index --no-deps .whl/*.whl
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOR_TESTS = ("pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist", "transformers", "peft")
# Any GPU host has the first three, and only the CPU kernels use the others.
NEVER = ("torch", "triton", "numpy", "numba", "llvmlite")


def read_listing(text: str) -> dict[str, str]:
    """`pip freeze` as versions by name. A line with no version stands for any."""
    lines = re.findall(r"^\s*(\w[\w.-]*)(?:==(\S+))?", text, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in lines}


def missing(requirements: Iterable[str], present: Mapping[str, str], python: str) -> dict[str, str]:
    """The versions of `requirements` and of what they need, less what the host has."""
    versions: dict[str, str] = {}
    queue, seen = [(line, "") for line in requirements], set()
    while queue:
        line, extra = queue.pop()
        need = Requirement(line)
        name = canonicalize_name(need.name)
        if need.marker and not need.marker.evaluate({"extra": extra, "python_version": python}):
            continue
        if name in NEVER or (name in present and _fits(present[name], need)):
            continue
        versions[name] = metadata.version(name)
        for each in {(name, extra) for extra in ("", *need.extras)} - seen:
            seen.add(each)
            queue += [(line, each[1]) for line in metadata.requires(name) or ()]
    return versions


def _fits(version: str, need: Requirement) -> bool:
    return not version or need.specifier.contains(version, prereleases=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu.pack", description=__doc__)
    parser.add_argument("--have", type=Path, help="the host's `pip freeze`")
    parser.add_argument("--python", default="3.12", help="the host's version")
    parser.add_argument("--machine", default="x86_64", help="the host's `uname -m`")
    parser.add_argument("--into", type=Path, default=Path(".whl"))
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+(\.\d+)?", options.python):
        parser.error(f"--python {options.python} is not a version, such as 3.12")
    try:
        present = read_listing(options.have.read_text()) if options.have else {}
        pins = missing([*(metadata.requires("tgi-py") or ()), *FOR_TESTS], present, options.python)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--have cannot be read: {error}")
    except metadata.PackageNotFoundError as error:
        raise SystemExit(f"{error.name} is not installed here: run `make dev` first") from None
    if not pins:
        print("The host lacks nothing")
        return
    for stale in options.into.glob("*.whl"):  # pip refuses two versions of one package
        if pins.get(canonicalize_name(stale.name.split("-")[0])) != stale.name.split("-")[1]:
            raise SystemExit(f"{stale} is not among the wheels to pack: remove it")

    tags = ["1", "2010", "2014", *(f"_2_{minor}" for minor in range(5, 36))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += [
        "--only-binary=:all:",
        f"--python-version={options.python}",
        f"--dest={options.into}",
    ]
    command += [f"--platform=manylinux{tag}_{options.machine}" for tag in tags]
    if subprocess.call([*command, *(f"{name}=={pin}" for name, pin in pins.items())]):
        raise SystemExit(f"pip failed for Python {options.python} on {options.machine}: see above")
    size = sum(wheel.stat().st_size for wheel in options.into.glob("*.whl"))
    print(f"{len(pins)} wheels, {size / 2**20:.0f} MiB, are in {options.into}")


if __name__ == "__main__":
    main()
