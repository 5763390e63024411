"""Runs the PTX that Triton compiles on CPU tensors, checking bounds, alignment and races."""

from tests.support.ptx.device import Device, install
from tests.support.ptx.errors import ExecutionError

__all__ = ["Device", "ExecutionError", "install"]
