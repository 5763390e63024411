"""Reads the configs and weight headers of the LoRA adapters that the flags name."""

from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.front.lora.fetcher import LoraSource
from tgi_py.front.lora.flags import named_by_flags
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.read_repo import read_adapter_files
from tgi_py.settings import Settings
from tgi_py.store.gather import gather_faults
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG
from tgi_py.store.open_repo import open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.weight_files import WeightIndex, find_weights


class ResolvedAdapter(NamedTuple):
    """A PEFT adapter whose config and weight headers have been read."""

    repo: Repo
    config: dict[str, Any]
    weights: WeightIndex
    files: dict[str, bytes]  # its tokenizer's, if it is the default and may have added tokens


async def resolve_adapters(discovery: Discovery, exits: AsyncExitStack) -> list[ResolvedAdapter]:
    """The adapters that can be read. The faults of the others join `discovery.faults`."""
    settings, adapters = discovery.settings, []

    async def read(name: str, source: LoraSource) -> None:
        adapters.append(await _resolve(settings, source, exits, name == settings.adapter_id))

    with discovery.faults.collect():
        await gather_faults(read(*named) for named in _sources(settings).items())
    return adapters


async def resolve_default_adapter(
    settings: Settings, exits: AsyncExitStack
) -> ResolvedAdapter | None:
    """The adapter of --adapter-id. None if it cannot be read, which loading it will report."""
    with suppress(Fault):
        if settings.adapter_id:
            return await _resolve(settings, _sources(settings)[settings.adapter_id], exits, True)
    return None


def _sources(settings: Settings) -> dict[str, LoraSource]:
    # An adapter that is to be merged needs its files too.
    return named_by_flags(replace(settings, merge_adapter_weights=False))


async def _resolve(
    settings: Settings, source: LoraSource, exits: AsyncExitStack, is_default: bool
) -> ResolvedAdapter:
    repo = await open_repo(source.location, settings, source.revision)
    await exits.enter_async_context(repo)
    config = await repo.read_json(ADAPTER_CONFIG)
    weights = await find_weights(repo, ADAPTER, settings.max_adapter_bytes)
    has_tables = any(".lora_" not in name and name.endswith(".weight") for name in weights.tensors)
    files = await read_adapter_files(repo) if is_default and has_tables else {}
    return ResolvedAdapter(repo, config, weights, files)
