"""The adapters that the flags name, for the commands that start no shard."""

from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_py.front.lora.cache import LoraSource
from tgi_py.front.lora.registry import named_by_flags
from tgi_py.front.startup.resolve import Resolution
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG
from tgi_py.store.open_repo import open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import gather_faults
from tgi_py.store.weight_files import WeightIndex, find_weights


class ResolvedAdapter(NamedTuple):
    repo: Repo
    config: dict[str, Any]
    weights: WeightIndex


async def resolve_adapters(found: Resolution, exits: AsyncExitStack) -> list[ResolvedAdapter]:
    """Those whose files are sound. The faults of the others join the survey's."""
    settings, sound = replace(found.settings, merge_adapter_weights=False), []

    async def read(query: LoraSource) -> None:
        repo = await open_repo(query.location, settings, query.revision)
        await exits.enter_async_context(repo)
        config = await repo.read_json(ADAPTER_CONFIG)
        weights = await find_weights(repo, ADAPTER, settings.max_adapter_bytes)
        sound.append(ResolvedAdapter(repo, config, weights))

    with found.gathering():
        await gather_faults(map(read, named_by_flags(settings).values()))
    return sound
