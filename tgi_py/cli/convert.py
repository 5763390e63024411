"""`tgi-py convert`: a model or an adapter, as a new folder of safetensors."""

import asyncio
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from tgi_py.errors import Fault
from tgi_py.front.startup.resolve import is_adapter
from tgi_py.settings import Settings
from tgi_py.store.documents import parse_json, plain_json
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.files import format_bytes, join_names
from tgi_py.store.location import locate
from tgi_py.store.names import ADAPTER, CONFIG, INDEX, MODEL
from tgi_py.store.open_repo import open_repo
from tgi_py.store.weight_files import WeightIndex, find_weights

log = logging.getLogger(__name__)

_COPIED = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".md", "LICENSE")
_DRAFT = ".tgi-py-converting"
_HEAD = "lm_head.weight"


class _Source(NamedTuple):
    checkpoint: bytes
    names: list[str]
    file_name: str
    small: dict[str, bytes]


def convert(settings: Settings, destination: Path, max_shard_bytes: int = 5 << 30) -> None:
    destination = destination.expanduser().absolute()
    draft, is_new = destination / _DRAFT, not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        if held := {path.name for path in destination.iterdir()} - {_DRAFT, "lost+found"}:
            raise _bad_destination(destination, f"it already holds {join_names(held, 3)}")
        shutil.rmtree(draft, ignore_errors=True)  # from a run that was killed
        draft.mkdir()
        try:
            _write(asyncio.run(_read(settings, destination)), draft, max_shard_bytes)
            for path in sorted(draft.iterdir(), key=lambda path: "config" in path.name):
                path.rename(destination / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            if is_new and not any(destination.iterdir()):
                destination.rmdir()
    except OSError as error:
        raise _bad_destination(destination, error.strerror or str(error)) from None
    log.info("Wrote %s; every tensor was read back and compared", destination)


async def _read(settings: Settings, destination: Path) -> _Source:
    location = locate(settings.model_id, settings.source, settings)
    async with await open_repo(location, settings, settings.revision) as repo:
        kind = ADAPTER if is_adapter(repo) else MODEL
        weights, small = await find_weights(repo, kind), {}
        for name, file in list(repo.listing.files.items()):
            nested = "/" in name and not name.endswith(".jinja")
            if name.endswith(_COPIED) and not name.endswith(INDEX) and not nested:
                data = await repo.read(name)
                small[name] = plain_json(data, repo.where(file)) if name == CONFIG else data
        if kind is MODEL and CONFIG not in small:
            log.warning("%s lacks %s; add it before serving the copy", repo.listing.title, CONFIG)
        names = _kept(weights, parse_json(small.get(CONFIG, b"{}"), CONFIG))
        need = sum(weights.tensors[name].nbytes for name in names)
        if need > (free := shutil.disk_usage(destination).free):
            raise _bad_destination(
                destination, f"it needs {format_bytes(need)} and has {format_bytes(free)}"
            )
        return _Source(await fetch_checkpoint(repo, weights), names, kind.safetensors, small)


def _kept(weights: WeightIndex, config: dict[str, Any]) -> list[str]:
    """Tensors that share storage each get a copy, except a head that the config ties."""
    names = list(weights.tensors)
    for held in weights.files.values():
        shared = _HEAD in held and list(held.values()).count(held[_HEAD]) > 1
        if shared and config.get("tie_word_embeddings"):
            names.remove(_HEAD)
    return names


def _write(source: _Source, folder: Path, max_bytes: int) -> None:
    from tgi_py.weights.checkpoint import open_checkpoint
    from tgi_py.weights.convert import write_safetensors

    with open_checkpoint(source.checkpoint) as checkpoint:
        write_safetensors(checkpoint, source.names, folder / source.file_name, max_bytes)
        checkpoint.finish()
    for name, data in source.small.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def _bad_destination(destination: Path, reason: str) -> Fault:
    return Fault(
        "bad-destination",
        f"The model cannot be written to {destination} ({reason})",
        "name a new or empty folder on a writable disk with room",
    )
