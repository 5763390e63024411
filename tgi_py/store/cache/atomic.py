"""Atomic file writes, since several processes may share one cache."""

import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Writes under a temporary name and renames, so that no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_path(path)
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")
