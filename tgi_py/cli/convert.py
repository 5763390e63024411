"""`tgi-py convert`: rewrites a model or an adapter as a new folder of safetensors."""

import asyncio
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from tgi_py.errors import Fault
from tgi_py.front.startup.read_repo import is_adapter
from tgi_py.settings import Settings
from tgi_py.store.documents import parse_json, plain_json
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.files import format_bytes, join_names
from tgi_py.store.gguf.choose import is_gguf_model
from tgi_py.store.gguf.metadata import unsupported
from tgi_py.store.location import locate_model
from tgi_py.store.names import ADAPTER, CONFIG, INDEX, MODEL
from tgi_py.store.open_repo import open_repo
from tgi_py.store.weight_files import WeightIndex, find_weights

log = logging.getLogger(__name__)

_COPIED_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".md", "LICENSE")
_STAGING_FOLDER = ".tgi-py-converting"
_HEAD = "lm_head.weight"


class _Conversion(NamedTuple):
    """What is to be written: a downloaded checkpoint, and the files to copy beside it."""

    checkpoint: bytes
    names: list[str]
    file_name: str
    small_files: dict[str, bytes]


def convert(settings: Settings, destination: Path, max_shard_bytes: int = 5 << 30) -> None:
    """Writes into a staging folder first, so that a failed run leaves no partial model."""
    destination = destination.expanduser().absolute()
    staging, is_new = destination / _STAGING_FOLDER, not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        if existing := {path.name for path in destination.iterdir()} - {
            _STAGING_FOLDER,
            "lost+found",
        }:
            raise _bad_destination(destination, f"it already holds {join_names(existing, 3)}")
        shutil.rmtree(staging, ignore_errors=True)  # from a run that was killed
        staging.mkdir()
        try:
            _write(asyncio.run(_read(settings, destination)), staging, max_shard_bytes)
            # The config moves last: until then, the folder does not look like a model.
            for path in sorted(staging.iterdir(), key=lambda path: "config" in path.name):
                path.rename(destination / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new and not any(destination.iterdir()):
                destination.rmdir()
    except OSError as error:
        raise _bad_destination(destination, error.strerror or str(error)) from None
    log.info("Wrote %s; every tensor was read back and compared", destination)


async def _read(settings: Settings, destination: Path) -> _Conversion:
    location, tag = locate_model(settings)
    async with await open_repo(location, settings, settings.revision) as repo:
        kind = ADAPTER if is_adapter(repo) else MODEL
        if is_gguf_model(repo.listing, tag) and (tag or kind is MODEL):
            raise unsupported(
                f"{settings.model_id} is GGUF, which is not converted", "serve it as it is"
            )
        weights, small_files = await find_weights(repo, kind), {}
        for name, file in list(repo.listing.files.items()):
            nested = "/" in name and not name.endswith(".jinja")
            if name.endswith(_COPIED_SUFFIXES) and not name.endswith(INDEX) and not nested:
                data = await repo.read(name)
                small_files[name] = plain_json(data, repo.where(file)) if name == CONFIG else data
        if kind is MODEL and CONFIG not in small_files:
            log.warning("%s lacks %s; add it before serving the copy", repo.listing.title, CONFIG)
        names = _tensors_to_write(weights, parse_json(small_files.get(CONFIG, b"{}"), CONFIG))
        needed = sum(weights.tensors[name].nbytes for name in names)
        if needed > (free := shutil.disk_usage(destination).free):
            raise _bad_destination(
                destination, f"it needs {format_bytes(needed)} and has {format_bytes(free)}"
            )
        return _Conversion(
            await fetch_checkpoint(repo, weights), names, kind.safetensors, small_files
        )


def _tensors_to_write(weights: WeightIndex, config: dict[str, Any]) -> list[str]:
    """The tensors to write. Those that share storage each get a copy, except a tied head."""
    names = list(weights.tensors)
    for tensors in weights.files.values():
        shared = _HEAD in tensors and list(tensors.values()).count(tensors[_HEAD]) > 1
        if shared and config.get("tie_word_embeddings"):
            names.remove(_HEAD)
    return names


def _write(source: _Conversion, folder: Path, max_bytes: int) -> None:
    from tgi_py.weights.checkpoint import open_checkpoint
    from tgi_py.weights.convert import write_safetensors

    with open_checkpoint(source.checkpoint) as checkpoint:
        write_safetensors(checkpoint, source.names, folder / source.file_name, max_bytes)
        checkpoint.finish()
    for name, data in source.small_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _bad_destination(destination: Path, reason: str) -> Fault:
    return Fault(
        "bad-destination",
        f"The model cannot be written to {destination} ({reason})",
        "name a new or empty folder on a writable disk with room",
    )
