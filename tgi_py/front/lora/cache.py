"""Finds and checks adapters through the store, and keeps their bytes in memory and on disk."""

import asyncio
import hashlib
import logging
import math
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import msgpack

from tgi_py.errors import Fault, FileChanged, first_fault
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.lora.peft_config import LoraTargets, read_config
from tgi_py.front.lora.templates import read_template
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation
from tgi_py.settings import Settings
from tgi_py.store.errors import BadToken, HubRefused, HubUnreachable, RepoNotFound
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.formats.tensors import DTYPES
from tgi_py.store.formats.torch_bin import RECORD_HEADER_BYTES, record_header_length
from tgi_py.store.location import HubRepo, LocalFolder, Location
from tgi_py.store.manifest import CheckpointManifest
from tgi_py.store.names import ADAPTER_CONFIG
from tgi_py.store.open_repo import CallerToken, open_repo
from tgi_py.store.open_s3 import S3ClientPool
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.weight_files import ADAPTER, WeightIndex, find_weights
from tgi_py.system.memory import available_memory
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)

FRESH_SECONDS = 30.0  # how long a remote lookup, and its check of the token, stays valid
_MAX_CONFIG_BYTES = 1 << 20
_MAX_LOOKUPS = 1024
_MAX_CONCURRENT_FETCHES = 4


class LoraSource(NamedTuple):
    """Where to get an adapter, and with whose token."""

    location: Location
    revision: str | None = None
    caller: CallerToken | None = None


@dataclass(eq=False)
class LoraVersion:
    """One fetched version of an adapter, already checked against the model."""

    query: LoraSource
    digest: bytes  # of its bytes and its targets, so it also covers the config
    checksum: bytes  # of its bytes
    targets: dict[str, LoraTarget] = field(repr=False)
    paths: list[Path]  # none under --no-cache
    bytes_per_value: int  # on a device
    template: ChatTemplate | None = None  # if it was saved with one

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes that A and B take on a device, by module."""
        factors = {key: (target.a, target.b) for key, target in self.targets.items()}
        return {
            key: self.bytes_per_value * sum(math.prod(info.shape) for info in pair if info)
            for key, pair in factors.items()
        }


class LoraCache:
    """The front's cache of adapters: their latest versions, and an LRU of their bytes."""

    def __init__(self, settings: Settings, lora_targets: LoraTargets) -> None:
        self._settings, self._lora_targets = settings, lora_targets
        self._lookups: OrderedDict[LoraSource, tuple[float, LoraVersion]] = OrderedDict()
        self._by_listing: WeakValueDictionary[bytes, LoraVersion] = WeakValueDictionary()
        self._pending: dict[LoraSource, asyncio.Task[LoraVersion]] = {}
        self._num_waiting: Counter[asyncio.Task[LoraVersion]] = Counter()
        self._buckets = S3ClientPool()
        self._fetch_limit = asyncio.Semaphore(_MAX_CONCURRENT_FETCHES)
        self._memory: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._memory_budget = available_memory() * settings.adapter_memory_fraction

    async def find(self, source: LoraSource, *, afresh: bool = False) -> LoraVersion:
        """Returns the adapter's current version, fetching it if need be. Raises `Fault`.

        A remote source is checked at most once in `FRESH_SECONDS`, unless `afresh` is set.
        Concurrent calls share one lookup, which stops when the last of them is cancelled.
        """
        if not isinstance(source.location, HubRepo):
            source = source._replace(caller=None)
        checked_at, version = self._lookups.get(source, (0.0, None))
        stale = afresh or isinstance(source.location, LocalFolder)
        if version and not stale and monotonic() - checked_at < FRESH_SECONDS:
            return version
        if source not in self._pending:
            task = self._pending[source] = asyncio.create_task(self._refresh(source))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        task = self._pending[source]
        self._num_waiting[task] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._num_waiting[task] -= 1
            if not self._num_waiting[task]:
                del self._num_waiting[task]
                if task.cancel():
                    self._forget_pending(source, task)

    async def data(self, version: LoraVersion) -> bytes:
        """An adapter's bytes, from memory, disk or its source. Raises `Fault` if they changed."""
        data = self._memory.get(version.checksum) or await self._reload(version)
        self._cache_bytes(version, data)
        return data

    def versions(self) -> list[LoraVersion]:
        return list(dict.fromkeys(version for _, version in self._lookups.values()))

    def holds(self, version: LoraVersion) -> bool:
        """Whether the adapter's bytes are in memory."""
        return version.checksum in self._memory

    def forget(self, versions: set[LoraVersion]) -> None:
        for source, (_, version) in list(self._lookups.items()):
            if version in versions:
                del self._lookups[source]
        for listing_hash, version in list(self._by_listing.items()):
            if version in versions:
                del self._by_listing[listing_hash]
        for version in versions:
            self._memory.pop(version.checksum, None)

    async def aclose(self) -> None:
        await cancel_and_wait([*self._pending.values()])
        await self._buckets.close()

    async def _refresh(self, source: LoraSource) -> LoraVersion:
        try:
            version = await self._latest_version(source)
        except Fault as fault:
            # The Hub has accepted this same token before, so keep serving through its outage.
            _, previous = self._lookups.pop(source, (0.0, None))
            if previous is None or not isinstance(first_fault(fault), HubUnreachable):
                raise
            log.warning("%s, so the adapter at hand is used", fault.problem)
            version = previous
        finally:
            self._forget_pending(source, asyncio.current_task())
        self._lookups[source] = monotonic(), version
        self._lookups.move_to_end(source)
        if len(self._lookups) > _MAX_LOOKUPS:
            self._lookups.popitem(last=False)
        return version

    def _forget_pending(self, source: LoraSource, task: object) -> None:
        if self._pending.get(source) is task:
            del self._pending[source]

    async def _latest_version(self, source: LoraSource) -> LoraVersion:
        """Lists the source, and fetches the adapter only if that listing is new."""
        async with await self._open(source) as repo:
            files = [file for _, file in sorted(repo.listing.files.items())]
            listing_hash = hashlib.sha256(msgpack.encode(files)).digest()
            if version := self._by_listing.get(listing_hash):
                return version
            async with self._fetch_limit:
                version = self._by_listing.get(listing_hash) or await self._fetch(repo, source)
                return self._by_listing.setdefault(listing_hash, version)

    async def _open(self, source: LoraSource) -> Repo:
        open_as = partial(
            open_repo, source.location, self._settings, source.revision, buckets=self._buckets
        )
        try:
            return await open_as(source.caller)
        except Fault as fault:
            # OpenAI's clients always send some key, and a public adapter needs none.
            if (
                source.caller
                and source.caller.token
                and isinstance(first_fault(fault), BadToken | RepoNotFound | HubRefused)
            ):
                with suppress(Fault):
                    return await open_as(CallerToken(None))
            raise

    async def _weights(self, repo: Repo) -> WeightIndex:
        return await find_weights(repo, ADAPTER, self._settings.max_adapter_bytes)

    async def _fetch(self, repo: Repo, source: LoraSource) -> LoraVersion:
        """Downloads an adapter, unless its headers show that it does not fit the model."""
        if ADAPTER_CONFIG in repo and repo.listing.files[ADAPTER_CONFIG].size > _MAX_CONFIG_BYTES:
            problem = f"{ADAPTER_CONFIG} of {repo.listing.title} is too long for a config"
            raise Fault("adapter-damaged", problem, repo.listing.remedy)
        config = read_config(await repo.read_json(ADAPTER_CONFIG))
        weights = await self._weights(repo)
        self._lora_targets.check_identity(weights.fingerprint)
        expected = tensor_locations(weights)
        targets = await asyncio.to_thread(self._lora_targets.targets, config, expected)
        paths, data = await _download(repo, weights)
        if (locations := tensor_locations(weights, data)) != expected:  # only in a .bin
            targets = await asyncio.to_thread(self._lora_targets.targets, config, locations)
        checksum = await asyncio.to_thread(_hash, data)
        digest = _hash(checksum + msgpack.encode(targets))
        bytes_per_value = 4 if self._settings.dtype == "float32" else 2
        template = await read_template(repo)
        version = LoraVersion(source, digest, checksum, targets, paths, bytes_per_value, template)
        self._cache_bytes(version, data)
        return version

    async def _reload(self, version: LoraVersion) -> bytes:
        paths = version.paths
        if paths and await asyncio.to_thread(lambda: all(map(Path.exists, paths))):
            data = await asyncio.to_thread(_read, paths)
        else:
            async with await self._open(version.query) as repo:
                _, data = await _download(repo, await self._weights(repo))
        if await asyncio.to_thread(_hash, data) != version.checksum:
            self.forget({version})
            problem = f"The adapter at {version.query.location} has changed since it was loaded"
            raise Fault("adapter-changed", problem, "ask again, or load it again if it is named")
        return data

    def _cache_bytes(self, version: LoraVersion, data: bytes) -> None:
        """Marks the bytes as most recently used, and evicts others to stay within the limits."""
        memory, max_entries = self._memory, 2 * self._settings.max_active_adapters
        memory[version.checksum] = data
        memory.move_to_end(version.checksum)
        while len(memory) > 1 and (
            len(memory) > max_entries or sum(map(len, memory.values())) > self._memory_budget
        ):
            memory.popitem(last=False)


async def _download(repo: Repo, weights: WeightIndex) -> tuple[list[Path], bytes]:
    """Returns the weight files' paths (none if they are not cached), and their joined bytes."""
    files = CheckpointManifest.decode(await fetch_checkpoint(repo, weights)).files
    paths = [Path(weight_file.path) for weight_file in files if weight_file.path]
    if len(paths) < len(files):
        return [], b"".join([await repo.read(weight_file.file.name) for weight_file in files])
    data = await asyncio.to_thread(_read, paths)
    if len(data) != weights.size:
        problem = f"{repo.listing.title} changed while it was being read"
        raise FileChanged(problem, "ask again once nothing is writing to it")
    return paths, data


def _read(paths: list[Path]) -> bytes:
    try:
        return b"".join([path.read_bytes() for path in paths])
    except OSError as error:
        raise unreadable(paths[0], error) from None


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def tensor_locations(weights: WeightIndex, data: bytes = b"") -> dict[str, TensorLocation]:
    """Where each tensor lies in the files' joined bytes.

    Without `data`, the offsets in a `.bin` file are wrong, since they depend on its zip headers.
    """
    locations, base = {}, 0
    for file, tensors in weights.files.items():
        for name, info in tensors.items():
            start = base
            if data and info.record is not None:
                header = data[base + info.record : base + info.record + RECORD_HEADER_BYTES]
                start += info.record + record_header_length(header)
            offset = start + info.offset
            locations[name] = TensorLocation(
                DTYPES[info.dtype][0], info.shape, offset, info.strides
            )
        base += file.size
    return locations
