"""The command line and environment for every Python child process that the server starts."""

import os
import sys


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module. -P keeps the working folder, perhaps a model's repo, off `sys.path`."""
    return [sys.executable, "-P", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """An environment in which a child imports from the same places as this process."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
