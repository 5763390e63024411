"""The adapters that the flags name: those to load at the start, and the one to merge."""

from contextlib import aclosing

from tgi_py.errors import Fault
from tgi_py.front.lora.cache import LoraCache
from tgi_py.front.lora.fetcher import LoraSource
from tgi_py.front.lora.slots import MergedLora
from tgi_py.front.lora.targets import LoraTargets
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.store.location import LocalFolder, locate


def named_by_flags(settings: Settings) -> dict[str, LoraSource]:
    """The adapters that the flags ask to load at start-up, by name."""
    sources: dict[str, LoraSource] = {}
    for entry in settings.lora_adapters:
        name, _, reference = entry.partition("=")
        lora_source = parse_source(settings, reference or name, settings.adapter_source)
        name = name if reference else name.removesuffix(f"@{lora_source.revision}")
        if not name or sources.setdefault(name, lora_source) != lora_source:
            problem = f"--lora-adapters has {entry!r}, whose id is {'taken' if name else 'empty'}"
            raise Fault("bad-adapter-flags", problem, "give each adapter its own, as ID=PATH")
    source = settings.preloaded_adapter_source or settings.adapter_source
    sources |= {
        name: parse_source(settings, name, source) for name in settings.preloaded_adapter_ids
    }
    if (default := settings.adapter_id) and not settings.merge_adapter_weights:
        sources.setdefault(default, parse_source(settings, default, settings.adapter_source))
    return sources


def may_load_adapters(settings: Settings) -> bool:
    """Whether the flags leave any way to load an adapter: at start, by a request or by an admin."""
    by_request = settings.allow_adapters_from or settings.behaviour.allows_adapter_sources
    return bool(named_by_flags(settings) or by_request or settings.admin_key)


async def merged_adapter(settings: Settings, spec: DecoderSpec | None) -> bytes:
    """The payload that the shards merge into the weights, or empty if none. Raises `Fault`."""
    if not settings.merge_adapter_weights:
        return b""
    remedy = "leave out --merge-adapter-weights"
    if not settings.adapter_id:
        raise Fault("bad-adapter-flags", "There is no --adapter-id to merge", remedy)
    if spec is None:
        problem = "An adapter cannot be merged into a model that runs through transformers"
        raise Fault("bad-adapter-flags", problem, "merge it with PEFT's merge_and_unload()")
    if spec.scheme and spec.scheme.stored:
        problem = f"An adapter cannot be merged into {spec.scheme.name} weights"
        raise Fault("bad-adapter-flags", problem, remedy)
    targets = LoraTargets(spec, max_rank=spec.hidden, merging=True)
    async with aclosing(LoraCache(settings, targets)) as cache:
        version = await cache.find(
            parse_source(settings, settings.adapter_id, settings.adapter_source)
        )
        if spec.tied and targets.head in version.targets:
            problem = (
                f"The adapter changes {targets.head}, "
                "and merging would change the tied embedding too"
            )
            raise Fault("bad-adapter-flags", problem, remedy)
        return await MergedLora((version,)).payload(cache)


def parse_source(settings: Settings, reference: str, source: str) -> LoraSource:
    """The source that a flag names. `reference` may end in `@revision`."""
    location = locate(reference, source, settings)
    if "@" not in reference or (isinstance(location, LocalFolder) and location.path.is_dir()):
        return LoraSource(location)
    reference, _, revision = reference.rpartition("@")
    return LoraSource(locate(reference, source, settings), revision)
