"""Compiles what the real launchers launch, for a GPU that is not there.

Triton cannot compile in a process that interprets, so the tests run this as a program:
`python -m tests.kernels.triton.aot 90 llama_8b` prints each scenario's findings as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.triton import scenarios


@contextmanager
def compiling(capability):
    """Yields the list of the kernels launched so far. None of them runs."""
    target, run, kernels = GPUTarget("cuda", capability, 32), triton.JITFunction.run, []

    def compile_only(self, *args, **kwargs):
        kernels.append(run(self, *args, **kwargs | {"warmup": True}))

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target,  # keys the kernel cache
        get_current_stream=lambda device: 0,
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield kernels


def disassemble(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def describe(kernel):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", disassemble(kernel, "-res-usage")))
    words = ("mma.sync", "wgmma.mma_async", "cp.async", "cos.approx")
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name,
        "constants": {names[path[0]]: str(value) for path, value in kernel.src.constants.items()},
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "uses": [word for word in words if word in kernel.asm["ptx"]],
    }


def main(capability, *names):
    report = {}
    for name in names:
        with compiling(int(capability)) as launched:
            findings = getattr(scenarios, name)(scenarios.AbsentGpu(int(capability), launched))
        report[name] = (findings or {}) | {"kernels": list(map(describe, dict.fromkeys(launched)))}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
