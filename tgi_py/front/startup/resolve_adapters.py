"""Finds the LoRA adapters that the flags name, for `doctor` and `download`."""

from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_py.front.lora.cache import LoraSource
from tgi_py.front.lora.registry import named_by_flags
from tgi_py.front.startup.discover import Discovery
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG
from tgi_py.store.open_repo import open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import gather_faults
from tgi_py.store.weight_files import WeightIndex, find_weights


class ResolvedAdapter(NamedTuple):
    """A PEFT adapter whose config and weight headers have been read."""

    repo: Repo
    config: dict[str, Any]
    weights: WeightIndex


async def resolve_adapters(discovery: Discovery, exits: AsyncExitStack) -> list[ResolvedAdapter]:
    """The adapters that can be read. The faults of the others join `discovery.faults`."""
    # An adapter that is to be merged needs its files too.
    settings, adapters = replace(discovery.settings, merge_adapter_weights=False), []

    async def read(source: LoraSource) -> None:
        repo = await open_repo(source.location, settings, source.revision)
        await exits.enter_async_context(repo)
        config = await repo.read_json(ADAPTER_CONFIG)
        weights = await find_weights(repo, ADAPTER, settings.max_adapter_bytes)
        adapters.append(ResolvedAdapter(repo, config, weights))

    with discovery.faults.collect():
        await gather_faults(map(read, named_by_flags(settings).values()))
    return adapters
