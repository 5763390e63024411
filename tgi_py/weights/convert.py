"""Writes a checkpoint as safetensors, holding one output file in memory at a time."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.store.names import INDEX
from tgi_py.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def write_safetensors(
    checkpoint: Checkpoint, names: Sequence[str], path: Path, max_bytes: int
) -> None:
    """Writes `path`, or numbered files and an index beside it."""
    sizes = {
        name: math.prod(checkpoint.shape(name)) * checkpoint.dtype(name).itemsize
        for name in sorted(names, key=checkpoint.position)
    }
    groups = _split(sizes, max_bytes)
    index: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        numbered = path.with_stem(f"{path.stem}-{number:05}-of-{len(groups):05}")
        file = numbered if len(groups) > 1 else path
        log.info("Writing %s", file.name)
        try:
            _verify_written(file, _write(checkpoint, group, file))
        except SafetensorError as error:
            raise OSError(str(error)) from None
        index |= dict.fromkeys(group, file.name)
    if len(groups) > 1:
        document = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        path.with_name(path.name + INDEX).write_text(json.dumps(document, indent=2, sort_keys=True))


def _split(sizes: dict[str, int], max_bytes: int) -> list[list[str]]:
    """Groups tensors, in order, into files of at most `max_bytes`. A larger tensor gets its own."""
    groups: list[list[str]] = [[]]
    group_bytes = 0
    for name, size in sizes.items():
        if groups[-1] and group_bytes + size > max_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(name)
        group_bytes += size
    return groups


def _write(checkpoint: Checkpoint, names: list[str], file: Path) -> dict[str, object]:
    """Writes one file, and returns each tensor's fingerprint."""
    tensors = {name: checkpoint.read(name) for name in names}
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # the library makes it owner-only
    return {name: _fingerprint(tensor) for name, tensor in tensors.items()}


def _verify_written(file: Path, expected: dict[str, object]) -> None:
    """Reads the file back and compares every value.

    File sizes would prove nothing: torch saves the whole storage of a view, and tied weights once.
    """
    with safe_open(file, "pt") as written:
        for name, fingerprint in expected.items():
            if _fingerprint(written.get_tensor(name)) != fingerprint:
                raise Fault(
                    "convert-mismatch",
                    f"{name} reads back from {file} with other values than were written",
                    "check that disk, or write to another",
                )


def _fingerprint(tensor: Tensor) -> object:
    values = tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
    return tensor.dtype, tensor.shape, hashlib.sha256(values).digest()
