"""The LoRA registry: from the name that a request or the operator gives to a loaded adapter."""

import asyncio
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from tgi_py.errors import Fault, InvalidRequest, RequestError, first_fault
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.lora.allowlist import SourceAllowlist
from tgi_py.front.lora.cache import LoraCache
from tgi_py.front.lora.fetcher import LoraSource, LoraVersion
from tgi_py.front.lora.flags import named_by_flags, parse_source
from tgi_py.front.lora.merge_checks import check_merge_members, check_merge_options
from tgi_py.front.lora.slots import LoraLease, LoraShards, LoraSlotManager, MergedLora
from tgi_py.front.lora.targets import LoraTargets
from tgi_py.front.lora.templates import read_template
from tgi_py.protocol.request import LoraRequest
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.store.errors import FileMissing, FolderNotFound, S3Fault, S3WrongPrefix
from tgi_py.store.location import HubRepo, LocalFolder, Location, S3Prefix, locate
from tgi_py.store.open_repo import CallerToken, open_repo
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

_SOURCE_NAMES = {HubRepo: "hub", S3Prefix: "s3", LocalFolder: "local"}


class AdapterError(RequestError):
    """An adapter could not be downloaded or loaded. `stage` is its metric's `err` label."""

    def __init__(self, message: str, stage: Literal["download_adapter", "load_adapter"]) -> None:
        super().__init__(message)
        self.stage = stage


class AdapterInfo(Struct):
    """One adapter, as the admin API lists it."""

    id: str
    source: str
    state: Literal["resident", "loading", "memory", "disk"]
    digest: str
    bytes: int  # on a device
    requests: int  # how many are using it
    named: bool  # by the operator, and so open to every caller


class LoraRegistry:
    """Resolves adapter names, and leases each request a LoRA slot that holds its adapter.

    The operator's named adapters are open to all. Any other must pass the source allow-list.
    """

    def __init__(self, settings: Settings, shards: LoraShards, spec: DecoderSpec | None) -> None:
        self._settings, self._shards = settings, shards
        self._allowlist = SourceAllowlist(settings)
        self._named: dict[str, LoraVersion] = {}
        # Where to reload each name from. A version's own source may be that of another name
        # for the same files.
        self._sources: dict[str, LoraSource] = {}
        self._slots: LoraSlotManager | None = None
        self._merged_template: ChatTemplate | None = None  # of --merge-adapter-weights' adapter
        self._spec = spec
        self._refusal_reason = "adapters are not served on models that run through transformers"
        if settings.merge_adapter_weights:
            self._refusal_reason = "--merge-adapter-weights rules out other adapters"

    async def start(self, capabilities: Capabilities) -> None:
        """Loads the adapters that the flags name. Raises `Fault`."""
        settings, sources = self._settings, named_by_flags(self._settings)
        if settings.merge_adapter_weights and settings.adapter_id:
            merged = parse_source(settings, settings.adapter_id, settings.adapter_source)
            async with await open_repo(merged.location, settings, merged.revision) as repo:
                self._merged_template = await read_template(repo)
        if not (self._spec and capabilities.adapter_slots):
            if sources:
                name = next(iter(sources))
                problem = f"The adapter {name} cannot be served, since {self._refusal_reason}"
                raise Fault("bad-adapter-flags", problem, "merge it with PEFT, or leave it out")
            return
        self._cache = LoraCache(settings, LoraTargets(self._spec, settings.max_adapter_rank))
        self._slots = LoraSlotManager(
            self._shards, self._cache, capabilities.adapter_slots, capabilities.adapter_bytes
        )
        if self._allowlist.places:
            log.info("Requests may load adapters from %s", ", ".join(self._allowlist.places))
        versions = await gather_or_cancel(map(self._cache.find, sources.values()))
        for (name, lora_source), version in zip(sources.items(), versions, strict=True):
            await self._register(name, lora_source, version)

    async def find(self, request: LoraRequest | None) -> MergedLora | None:
        """The current version of a request's adapter; None for the base. Raises `RequestError`."""
        if not (request := self._effective(request)):
            return None
        self._require_slots()
        check_merge_options(request)
        versions = await gather_or_cancel(self._find(name, request) for name in request.ids)
        if request.merge:
            check_merge_members(request.ids, versions)
        return MergedLora(tuple(versions), request.merge)

    async def acquire(
        self, request: LoraRequest | None, lora: MergedLora | None = None
    ) -> LoraLease | None:
        """Leases a LoRA slot for a request; None for the base model. Raises `RequestError`.

        `lora` is what `find` gave, if it has been called.
        """
        lora = lora or await self.find(request)
        if not (lora and (request := self._effective(request))):
            return None
        try:
            return await self._require_slots().acquire(lora)
        except Fault as fault:
            raise AdapterError(
                _caller_message(", ".join(request.ids), fault), "load_adapter"
            ) from None

    async def chat_template(
        self, request: LoraRequest | None, lora: MergedLora | None = None
    ) -> ChatTemplate | None:
        """The adapter's own template, or None for the base's. The rest is as in `acquire`."""
        settings = self._settings
        if settings.chat_template or settings.tokenizer_config_path:  # the operator's choice wins
            return None
        lora = lora or await self.find(request)
        if not (lora and (request := self._effective(request))):
            return self._merged_template
        template, *others = (version.template for version in lora.versions)
        if template is None or any(other != template for other in others):
            return None
        # A template is a program: its sandbox bounds neither its time nor its memory.
        for name in () if settings.trust_remote_code else request.ids:
            if name not in self._named and self._allowlist.is_open_to_anyone(
                await self._locate(name, request)
            ):
                _warn_of_untrusted_template(name)
                return None
        return template

    async def knows(self, name: str) -> bool:
        """Whether a name surely means an adapter, and is not a client's alias for the model."""
        if name in self._named or self._is_merged(name):
            return True
        if name.startswith("/"):  # which takes a look at the disk
            return await asyncio.to_thread(self._allowlist.points_at, name)
        return self._allowlist.points_at(name)

    @property
    def has_any(self) -> bool:
        """Whether a request could get an adapter by naming it."""
        return bool(self._slots and (self._named or self._allowlist.places))

    def names(self) -> list[str]:
        """The names that the operator has registered."""
        return list(self._named)

    def describe(self) -> list[AdapterInfo]:
        """The named adapters, then those that requests have brought into the cache."""
        return [self._info(name, version) for name, version in self._all_versions()]

    async def load(
        self,
        name: str,
        location: str | None = None,
        *,
        source: str | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> AdapterInfo:
        """Loads or reloads a named adapter. Requests in flight keep their old version."""
        self._require_slots()
        try:
            lora_source = None if location or source else self._sources.get(name)
            if lora_source is None:
                source = source or self._settings.adapter_source
                found = await asyncio.to_thread(locate, location or name, source, self._settings)
                lora_source = LoraSource(found)
            caller = CallerToken(token) if token else lora_source.caller
            lora_source = LoraSource(lora_source.location, revision or lora_source.revision, caller)
            await self._register(
                name, lora_source, await self._cache.find(lora_source, afresh=True)
            )
        except Fault as fault:
            raise AdapterError(f"adapter {name!r}: {fault}", "load_adapter") from None
        return self._info(name, self._named[name])

    async def unload(self, name: str) -> None:
        if name == self._settings.adapter_id:
            raise InvalidRequest(f"{name!r} is the default adapter, so it stays", field="id")
        versions = {version for each, version in self._all_versions() if each == name}
        if not versions:
            raise InvalidRequest(f"no adapter {name!r} is loaded", field="id")
        self._named.pop(name, None)
        self._sources.pop(name, None)
        self._drop(versions)

    async def restore(self, on_each: Callable[[int], None] = lambda _: None) -> set[int]:
        """Reloads adapters after a shard restart. Returns the LoRA slots in use that failed."""
        return await self._slots.restore(on_each) if self._slots else set()

    async def close(self) -> None:
        if self._slots:
            await self._slots.close()
            await self._cache.aclose()

    def _effective(self, request: LoraRequest | None) -> LoraRequest | None:
        """The default adapter if none is asked for; None for one that is in the weights."""
        default = self._settings.adapter_id
        if request is None:
            return LoraRequest(ids=(default,)) if default in self._named else None
        return None if self._is_merged(request.ids[0]) and not request.merge else request

    def _is_merged(self, name: str) -> bool:
        return self._settings.merge_adapter_weights and name == self._settings.adapter_id

    def _require_slots(self) -> LoraSlotManager:
        if self._slots is None:
            raise InvalidRequest(self._refusal_reason, field="adapter_id")
        return self._slots

    async def _find(self, name: str, request: LoraRequest) -> LoraVersion:
        if name in self._named:
            return self._named[name]
        try:
            location = await self._locate(name, request)
            return await self._cache.find(
                LoraSource(location, None, self._allowlist.caller(request.token))
            )
        except Fault as fault:
            raise AdapterError(_caller_message(name, fault), "download_adapter") from None

    async def _locate(self, name: str, request: LoraRequest) -> Location:
        """On a thread, since a path's symlinks are read from the disk."""
        return await asyncio.to_thread(self._allowlist.admit, name, request.source)

    async def _register(self, name: str, lora_source: LoraSource, version: LoraVersion) -> None:
        (await self._require_slots().acquire(MergedLora((version,)))).release()
        old, self._named[name] = self._named.get(name), version
        self._sources[name] = lora_source
        if old:
            self._drop({old})
        log.info("Adapter %s is loaded from %s", name, lora_source.location)

    def _drop(self, versions: set[LoraVersion]) -> None:
        versions -= set(self._named.values())
        self._cache.forget(versions)
        self._require_slots().evict_when_idle(versions)

    def _all_versions(self) -> list[tuple[str, LoraVersion]]:
        cached = self._cache.versions() if self._slots else []
        named = set(self._named.values())
        unnamed = [(str(each.query.location), each) for each in cached if each not in named]
        return [*self._named.items(), *unnamed]

    def _info(self, name: str, version: LoraVersion) -> AdapterInfo:
        info = AdapterInfo(
            id=name,
            source=_SOURCE_NAMES[type(version.query.location)],
            state="memory" if self._cache.holds(version) else "disk",
            digest=version.digest.hex(),
            bytes=sum(version.sizes.values()),
            requests=0,
            named=self._named.get(name) is version,
        )
        if slot_state := self._require_slots().slot_of(version.digest):
            lora_slot, loaded = slot_state
            info.state = "resident" if loaded else "loading"
            info.bytes, info.requests = lora_slot.size, lora_slot.users
        return info


def _caller_message(name: str, fault: Fault) -> str:
    """The message for an API caller.

    A fault about a bucket or a folder may reveal what else is there, so only the log gets it all.
    """
    log.warning("Adapter %r: %s", name, fault)
    if isinstance(first_fault(fault), FolderNotFound | S3WrongPrefix):
        return f"adapter {name!r} was not found [{fault.code}]"
    if isinstance(first_fault(fault), FileMissing):
        return f"adapter {name!r}: {fault.problem} [{fault.code}]"
    if isinstance(first_fault(fault), S3Fault):
        return (
            f"adapter {name!r} could not be read from S3; the server's log says why [{fault.code}]"
        )
    return f"adapter {name!r}: {fault}"


@lru_cache(1024)
def _warn_of_untrusted_template(name: str) -> None:
    """Logs once for each adapter."""
    log.warning(
        "Chats with the adapter %r use the base model's template. To run its own, name it in "
        "--lora-adapters, or its owner in --allow-adapters-from",
        name,
    )
