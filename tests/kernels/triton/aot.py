"""Compiles what the real launchers launch, for a GPU that is not there.

The tests run this as a program, one for each GPU and side by side:
`python -m tests.kernels.triton.aot 90 llama_8b` prints each scenario's findings as JSON.
"""

import ast
import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.compiler.code_generator import CodeGenerator

from tests.kernels.triton import scenarios
from tests.support.ptx.sass import cuobjdump, hazards_of
from tgi_py.kernels import triton as package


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


def frozen_variables(kernel):
    """The variables that a loop assigns, but that Triton takes for constants.

    Triton visits a loop's body once, and carries only the variables that it then finds bound to
    another value. After `b = a` before the loop and `b = a` within it, `b` is not among them, even
    though `a` changes. This repeats the kernel's first stage, which the cache may have skipped.
    """
    find_carries, frozen = CodeGenerator._find_carries, set()

    def checked(generator, loop, live, *args, **kwargs):
        carried, *rest = find_carries(generator, loop, live, *args, **kwargs)
        names = [n for line in loop.body for n in ast.walk(line) if isinstance(n, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        frozen.update((assigned & live.keys()) - set(carried) - set(kwargs.get("ignore", ())))
        return carried, *rest

    target = kernel.metadata.target
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({"num_warps": kernel.metadata.num_warps})
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    with patch.object(CodeGenerator, "_find_carries", checked):
        kernel.src.make_ir(target, options, functions, backend.get_module_map(), context)
    return sorted(frozen)


def defined_kernels():
    """The names of the back end's Triton functions that have a launcher."""
    source = "".join(path.read_text() for path in Path(package.__file__).parent.glob("*.py"))
    jitted = re.findall(r"@triton\.jit.*?\ndef (\w+)", source, re.DOTALL)
    return {name for name in jitted if re.search(rf"\b{name}\[", source)}


def describe(kernel):
    usage = dict(re.findall(r"(REG|STACK):(\d+)", cuobjdump(kernel, "-res-usage")))
    words = ("mma.sync", "wgmma.mma_async", "cp.async", "cos.approx")
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name,
        "constants": {names[path[0]]: str(value) for path, value in kernel.src.constants.items()},
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "uses": [word for word in words if word in kernel.asm["ptx"]],
        "hazards": list(map(str, hazards_of(kernel)[:3])),
        "frozen": frozen_variables(kernel),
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
