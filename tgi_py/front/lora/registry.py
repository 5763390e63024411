"""Adapters as requests and the operator name them."""

import logging
import math
from contextlib import aclosing
from typing import Literal

from msgspec import Struct

from tgi_py.errors import Fault, InvalidRequest, RequestError
from tgi_py.front.lora.allowlist import SourceAllowlist
from tgi_py.front.lora.cache import LoraCache, LoraSource, LoraVersion
from tgi_py.front.lora.peft_config import LoraTargets
from tgi_py.front.lora.slots import LoraLease, LoraShards, LoraSlotManager, MergedLora
from tgi_py.protocol.request import LoraRequest
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.store.location import HubRepo, LocalFolder, S3Prefix, locate
from tgi_py.store.open_repo import CallerToken
from tgi_py.system.tasks import gather_or_cancel

__all__ = ["AdapterError", "AdapterInfo", "LoraLease", "LoraRegistry", "merged_adapter"]

log = logging.getLogger(__name__)

STRATEGIES = ("linear", "ties", "dare_linear", "dare_ties")
_SOURCES = {HubRepo: "hub", S3Prefix: "s3", LocalFolder: "local"}
_NOT_FOUND = ("folder-not-found", "s3-wrong-prefix")


class AdapterError(RequestError):
    """`stage` is the `err` label of the failure's metric."""

    def __init__(self, message: str, stage: Literal["download_adapter", "load_adapter"]) -> None:
        super().__init__(message)
        self.stage = stage


class AdapterInfo(Struct):
    id: str
    source: str
    state: Literal["resident", "loading", "memory", "disk"]
    digest: str
    bytes: int  # on a device
    requests: int  # that are using it
    named: bool  # by the operator, and so open to every caller


class LoraRegistry:
    def __init__(self, settings: Settings, shards: LoraShards, spec: DecoderSpec | None) -> None:
        self._settings, self._shards = settings, shards
        self._trust = SourceAllowlist(settings)
        self._named: dict[str, LoraVersion] = {}
        self._origins: dict[
            str, LoraSource
        ] = {}  # a version's own may be another's for the same files
        self._slots: LoraSlotManager | None = None
        self._spec = spec
        self._refusal = "adapters are not served on models that run through transformers"
        if settings.merge_adapter_weights:
            self._refusal = "--merge-adapter-weights rules out other adapters"

    async def start(self, capabilities: Capabilities) -> None:
        """Loads the adapters that the flags name. Raises `Fault`."""
        settings, wanted = self._settings, named_by_flags(self._settings)
        if not (self._spec and capabilities.adapter_slots):
            if wanted:
                found = f"The adapter {next(iter(wanted))} cannot be served, since {self._refusal}"
                raise Fault("bad-adapter-flags", found, "merge it with PEFT, or leave it out")
            return
        self._library = LoraCache(settings, LoraTargets(self._spec, settings.max_adapter_rank))
        self._slots = LoraSlotManager(
            self._shards, self._library, capabilities.adapter_slots, capabilities.adapter_bytes
        )
        if self._trust.places:
            log.info("Requests may load adapters from %s", ", ".join(self._trust.places))
        versions = await gather_or_cancel(map(self._library.find, wanted.values()))
        for (name, query), version in zip(wanted.items(), versions, strict=True):
            await self._name(name, query, version)

    async def acquire(self, choice: LoraRequest | None) -> LoraLease | None:
        """None for the base model. Raises `RequestError`."""
        default = self._settings.adapter_id
        if choice is None and default in self._named:
            choice = LoraRequest(ids=(default,))
        if choice is None or (self._is_merged(choice.ids[0]) and not choice.merge):
            return None
        slots = self._open_slots()
        _check_merge(choice)
        versions = await gather_or_cancel(self._find(name, choice) for name in choice.ids)
        if choice.merge:
            _check_members(choice.ids, versions)
        try:
            return await slots.acquire(MergedLora(tuple(versions), choice.merge))
        except Fault as fault:
            raise AdapterError(_for_caller(", ".join(choice.ids), fault), "load_adapter") from None

    def knows(self, name: str) -> bool:
        """Whether it is sure to mean an adapter, and not some client's name for the base."""
        return name in self._named or self._is_merged(name) or self._trust.points_at(name)

    def names(self) -> list[str]:
        return list(self._named)

    def describe(self) -> list[AdapterInfo]:
        return [self._info(name, version) for name, version in self._listed()]

    async def load(
        self,
        name: str,
        location: str | None = None,
        *,
        source: str | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> AdapterInfo:
        """For the operator. Requests under way keep the version that they began with."""
        self._open_slots()
        try:
            query = None if location or source else self._origins.get(name)
            if query is None:
                source = source or self._settings.adapter_source
                query = LoraSource(locate(location or name, source, self._settings))
            caller = CallerToken(token) if token else query.caller
            query = LoraSource(query.location, revision or query.revision, caller)
            await self._name(name, query, await self._library.find(query, afresh=True))
        except Fault as fault:
            raise AdapterError(f"adapter {name!r}: {fault}", "load_adapter") from None
        return self._info(name, self._named[name])

    async def unload(self, name: str) -> None:
        if name == self._settings.adapter_id:
            raise InvalidRequest(f"{name!r} is the default adapter, so it stays", field="id")
        versions = {version for listed, version in self._listed() if listed == name}
        if not versions:
            raise InvalidRequest(f"no adapter {name!r} is loaded", field="id")
        self._named.pop(name, None)
        self._origins.pop(name, None)
        self._drop(versions)

    async def restore(self) -> set[int]:
        """After a restart of the shards. Returns the slots in use that could not be refilled."""
        return await self._slots.restore() if self._slots else set()

    async def close(self) -> None:
        if self._slots:
            await self._slots.close()
            await self._library.aclose()

    def _is_merged(self, name: str) -> bool:
        return self._settings.merge_adapter_weights and name == self._settings.adapter_id

    def _open_slots(self) -> LoraSlotManager:
        if self._slots is None:
            raise InvalidRequest(self._refusal, field="adapter_id")
        return self._slots

    async def _find(self, name: str, choice: LoraRequest) -> LoraVersion:
        if name in self._named:
            return self._named[name]
        try:
            location = self._trust.admit(name, choice.source)
            return await self._library.find(
                LoraSource(location, None, self._trust.caller(choice.token))
            )
        except Fault as fault:
            raise AdapterError(_for_caller(name, fault), "download_adapter") from None

    async def _name(self, name: str, query: LoraSource, version: LoraVersion) -> None:
        (await self._open_slots().acquire(MergedLora((version,)))).release()
        old, self._named[name] = self._named.get(name), version
        self._origins[name] = query
        if old:
            self._drop({old})
        log.info("Adapter %s is loaded from %s", name, query.location)

    def _drop(self, versions: set[LoraVersion]) -> None:
        versions -= set(self._named.values())
        self._library.forget(versions)
        self._open_slots().dismiss(versions)

    def _listed(self) -> list[tuple[str, LoraVersion]]:
        found = self._library.versions() if self._slots else []
        named = set(self._named.values())
        brought = [(str(each.query.location), each) for each in found if each not in named]
        return [*self._named.items(), *brought]

    def _info(self, name: str, version: LoraVersion) -> AdapterInfo:
        info = AdapterInfo(
            id=name,
            source=_SOURCES[type(version.query.location)],
            state="memory" if self._library.holds(version) else "disk",
            digest=version.digest.hex(),
            bytes=sum(version.sizes.values()),
            requests=0,
            named=self._named.get(name) is version,
        )
        if found := self._open_slots().seat_of(version.digest):
            seat, loaded = found
            info.state = "resident" if loaded else "loading"
            info.bytes, info.requests = seat.size, seat.users
        return info


async def merged_adapter(settings: Settings, spec: DecoderSpec | None) -> bytes:
    """What the shards add to the weights as they load them. Raises `Fault`."""
    if not settings.merge_adapter_weights:
        return b""
    remedy = "leave out --merge-adapter-weights"
    if not settings.adapter_id:
        raise Fault("bad-adapter-flags", "There is no --adapter-id to merge", remedy)
    if spec is None:
        found = "An adapter cannot be merged into a model that runs through transformers"
        raise Fault("bad-adapter-flags", found, "merge it with PEFT's merge_and_unload()")
    if spec.scheme and spec.scheme.stored:
        found = f"An adapter cannot be merged into {spec.scheme.name} weights"
        raise Fault("bad-adapter-flags", found, remedy)
    fit = LoraTargets(spec, max_rank=spec.hidden)
    async with aclosing(LoraCache(settings, fit)) as library:
        version = await library.find(_query(settings, settings.adapter_id, settings.adapter_source))
        if spec.tied and fit.head in version.targets:
            found = (
                f"The adapter changes {fit.head}, and merging would change the tied embedding too"
            )
            raise Fault("bad-adapter-flags", found, remedy)
        return await MergedLora((version,)).payload(library)


def _query(settings: Settings, place: str, source: str) -> LoraSource:
    """`place` may end in `@revision`."""
    location = locate(place, source, settings)
    if "@" not in place or (isinstance(location, LocalFolder) and location.path.is_dir()):
        return LoraSource(location)
    place, _, revision = place.rpartition("@")
    return LoraSource(locate(place, source, settings), revision)


def named_by_flags(settings: Settings) -> dict[str, LoraSource]:
    wanted: dict[str, LoraSource] = {}
    for entry in settings.lora_adapters:
        name, _, place = entry.partition("=")
        query = _query(settings, place or name, settings.adapter_source)
        name = name if place else name.removesuffix(f"@{query.revision}")
        if not name or wanted.setdefault(name, query) != query:
            found = f"--lora-adapters has {entry!r}, whose id is {'taken' if name else 'empty'}"
            raise Fault("bad-adapter-flags", found, "give each adapter its own, as ID=PATH")
    source = settings.preloaded_adapter_source or settings.adapter_source
    wanted |= {name: _query(settings, name, source) for name in settings.preloaded_adapter_ids}
    if (default := settings.adapter_id) and not settings.merge_adapter_weights:
        wanted.setdefault(default, _query(settings, default, settings.adapter_source))
    return wanted


def _for_caller(name: str, fault: Fault) -> str:
    """The store's words on a bucket or a folder tell what else is there, so those are logged."""
    log.warning("Adapter %r: %s", name, fault)
    if fault.code in _NOT_FOUND:
        return f"adapter {name!r} was not found [{fault.code}]"
    if fault.code == "file-missing":
        return f"adapter {name!r}: {fault.problem} [{fault.code}]"
    if fault.code.startswith("s3-"):
        return (
            f"adapter {name!r} could not be read from S3; the server's log says why [{fault.code}]"
        )
    return f"adapter {name!r}: {fault}"


def _bad_merge(problem: str) -> InvalidRequest:
    return InvalidRequest(f"`merged_adapters` {problem}", field="merged_adapters")


def _check_merge(choice: LoraRequest) -> None:
    if (merge := choice.merge) is None:
        return
    if len(merge.weights) != len(choice.ids) or not all(map(math.isfinite, merge.weights)):
        raise _bad_merge("needs one finite number in `weights` for each id")
    if merge.strategy not in STRATEGIES:
        raise _bad_merge(f"has the merge_strategy {merge.strategy!r}, not one of {STRATEGIES}")
    if merge.majority_sign_method not in ("total", "frequency"):
        raise _bad_merge("needs a majority_sign_method of total or frequency")
    if merge.strategy != "linear" and not 0 < merge.density <= 1:
        raise _bad_merge(f"needs a density above 0 and at most 1 for {merge.strategy}")


def _check_members(names: tuple[str, ...], versions: list[LoraVersion]) -> None:
    ranks: dict[str, int] = {}
    for name, version in zip(names, versions, strict=True):
        for key, target in version.targets.items():
            if not target.a or target.magnitude or target.bias or target.b_bias or target.weight:
                raise _bad_merge(f"takes plain LoRA only, and {name!r} has more for {key}")
            if ranks.setdefault(key, target.a.shape[0]) != target.a.shape[0]:
                raise _bad_merge(f"needs adapters of one rank, and {name!r} differs at {key}")
