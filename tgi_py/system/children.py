"""How the product starts a Python child process."""

import os
import sys


def python_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the working folder, which may be a model's repository, off the import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """With it, a child imports from where this process does, and from nowhere else."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
