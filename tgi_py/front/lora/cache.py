"""Finds and checks adapters through the store, and keeps their bytes in memory and on disk."""

import asyncio
import hashlib
import logging
import math
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import msgpack

from tgi_py.errors import Fault, FileChanged
from tgi_py.front.lora.peft_config import LoraTargets, read_config
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation
from tgi_py.settings import Settings
from tgi_py.store.errors import BadToken, HubUnreachable, RepoNotFound
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.formats.tensors import DTYPES
from tgi_py.store.formats.torch_bin import RECORD_HEADER_BYTES, record_header_length
from tgi_py.store.location import HubRepo, LocalFolder, Location
from tgi_py.store.manifest import CheckpointManifest
from tgi_py.store.names import ADAPTER_CONFIG
from tgi_py.store.open_repo import CallerToken, S3ClientPool, open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.weight_files import ADAPTER, WeightIndex, find_weights
from tgi_py.system.memory import available_memory
from tgi_py.system.tasks import cancel_and_wait

log = logging.getLogger(__name__)

FRESH_SECONDS = 30.0  # for which the Hub's or a bucket's answer stands, on a token too
_MAX_CONFIG_BYTES = 1 << 20
_REMEMBERED = 1024
_FETCHES = 4  # at once


class LoraSource(NamedTuple):
    location: Location
    revision: str | None = None
    caller: CallerToken | None = None


@dataclass(eq=False)
class LoraVersion:
    """An adapter as it was when it was fetched, and checked against the model."""

    query: LoraSource
    digest: bytes  # of its bytes and of how its config reads them
    checksum: bytes  # of its bytes
    targets: dict[str, LoraTarget] = field(repr=False)
    paths: list[Path]  # none under --no-cache
    width: int  # of one value on a device

    @cached_property
    def sizes(self) -> dict[str, int]:
        factors = {key: (target.a, target.b) for key, target in self.targets.items()}
        return {
            key: self.width * sum(math.prod(stored.shape) for stored in pair if stored)
            for key, pair in factors.items()
        }


class LoraCache:
    def __init__(self, settings: Settings, fit: LoraTargets) -> None:
        self._settings, self._fit = settings, fit
        self._answers: OrderedDict[LoraSource, tuple[float, LoraVersion]] = OrderedDict()
        self._by_listing: WeakValueDictionary[bytes, LoraVersion] = WeakValueDictionary()
        self._asking: dict[LoraSource, asyncio.Task[LoraVersion]] = {}
        self._buckets = S3ClientPool()
        self._turns = asyncio.Semaphore(_FETCHES)
        self._memory: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._memory_budget = available_memory() * settings.adapter_memory_fraction

    async def find(self, query: LoraSource, *, afresh: bool = False) -> LoraVersion:
        """Asks the source, once for all who wait. Raises `Fault`."""
        if not isinstance(query.location, HubRepo):
            query = query._replace(caller=None)
        answered, version = self._answers.get(query, (0.0, None))
        stale = afresh or isinstance(query.location, LocalFolder)
        if version and not stale and monotonic() - answered < FRESH_SECONDS:
            return version
        if query not in self._asking:
            task = self._asking[query] = asyncio.create_task(self._ask(query))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._asking[query])

    async def data(self, version: LoraVersion) -> bytes:
        """From memory, else the disk, else the source. Raises `Fault` if it has changed."""
        data = self._memory.get(version.checksum) or await self._read_again(version)
        self._keep(version, data)
        return data

    def versions(self) -> list[LoraVersion]:
        return list(dict.fromkeys(version for _, version in self._answers.values()))

    def holds(self, version: LoraVersion) -> bool:
        return version.checksum in self._memory

    def forget(self, versions: set[LoraVersion]) -> None:
        for query in [query for query, (_, found) in self._answers.items() if found in versions]:
            del self._answers[query]
        for mark in [mark for mark, found in self._by_listing.items() if found in versions]:
            del self._by_listing[mark]
        for version in versions:
            self._memory.pop(version.checksum, None)

    async def aclose(self) -> None:
        await cancel_and_wait([*self._asking.values()])
        await self._buckets.close()

    async def _ask(self, query: LoraSource) -> LoraVersion:
        try:
            version = await self._current(query)
        except Fault as fault:
            # The Hub has accepted this very token before, so its outage need not be ours.
            _, known = self._answers.pop(query, (0.0, None))
            if known is None or not isinstance(fault.first, HubUnreachable):
                raise
            log.warning("%s, so the adapter at hand is used", fault.problem)
            version = known
        finally:
            del self._asking[query]
        self._answers[query] = monotonic(), version
        self._answers.move_to_end(query)
        if len(self._answers) > _REMEMBERED:
            self._answers.popitem(last=False)
        return version

    async def _current(self, query: LoraSource) -> LoraVersion:
        async with await self._open(query) as repo:
            files = [file for _, file in sorted(repo.listing.files.items())]
            mark = hashlib.sha256(msgpack.encode(files)).digest()
            if version := self._by_listing.get(mark):
                return version
            async with self._turns:
                version = self._by_listing.get(mark) or await self._fetch(repo, query)
                return self._by_listing.setdefault(mark, version)

    async def _open(self, query: LoraSource) -> Repo:
        opening = partial(
            open_repo, query.location, self._settings, query.revision, buckets=self._buckets
        )
        try:
            return await opening(query.caller)
        except Fault as fault:
            # OpenAI's clients always send some key, and a public adapter needs none.
            if (
                query.caller
                and query.caller.token
                and isinstance(fault.first, BadToken | RepoNotFound)
            ):
                with suppress(Fault):
                    return await opening(CallerToken(None))
            raise

    async def _weights(self, repo: Repo) -> WeightIndex:
        return await find_weights(repo, ADAPTER, self._settings.max_adapter_bytes)

    async def _fetch(self, repo: Repo, query: LoraSource) -> LoraVersion:
        """The headers are checked first, so that an ill-fitting adapter is not downloaded."""
        if ADAPTER_CONFIG in repo and repo.listing.files[ADAPTER_CONFIG].size > _MAX_CONFIG_BYTES:
            found = f"{ADAPTER_CONFIG} of {repo.listing.title} is too long for a config"
            raise Fault("adapter-damaged", found, repo.listing.remedy)
        config = read_config(await repo.read_json(ADAPTER_CONFIG))
        weights = await self._weights(repo)
        expected = tensor_locations(weights)
        targets = await asyncio.to_thread(self._fit.targets, config, expected)
        paths, data = await _download(repo, weights)
        if (places := tensor_locations(weights, data)) != expected:  # only in a .bin
            targets = await asyncio.to_thread(self._fit.targets, config, places)
        checksum = await asyncio.to_thread(_hash, data)
        digest = _hash(checksum + msgpack.encode(targets))
        width = 4 if self._settings.dtype == "float32" else 2
        version = LoraVersion(query, digest, checksum, targets, paths, width)
        self._keep(version, data)
        return version

    async def _read_again(self, version: LoraVersion) -> bytes:
        if version.paths and all(map(Path.exists, version.paths)):
            data = await asyncio.to_thread(_read, version.paths)
        else:
            async with await self._open(version.query) as repo:
                _, data = await _download(repo, await self._weights(repo))
        if await asyncio.to_thread(_hash, data) != version.checksum:
            self.forget({version})
            found = f"The adapter at {version.query.location} has changed since it was loaded"
            raise Fault("adapter-changed", found, "ask again, or load it again if it is named")
        return data

    def _keep(self, version: LoraVersion, data: bytes) -> None:
        memory, most = self._memory, 2 * self._settings.max_active_adapters
        memory[version.checksum] = data
        memory.move_to_end(version.checksum)
        while len(memory) > 1 and (
            len(memory) > most or sum(map(len, memory.values())) > self._memory_budget
        ):
            memory.popitem(last=False)


async def _download(repo: Repo, weights: WeightIndex) -> tuple[list[Path], bytes]:
    """The weight files on a disk, if they may be kept, and their bytes end to end."""
    files = CheckpointManifest.decode(await fetch_checkpoint(repo, weights)).files
    paths = [Path(placed.path) for placed in files if placed.path]
    if len(paths) < len(files):
        return [], b"".join([await repo.read(placed.file.name) for placed in files])
    data = await asyncio.to_thread(_read, paths)
    if len(data) != weights.size:
        found = f"{repo.listing.title} changed while it was being read"
        raise FileChanged(found, "ask again once nothing is writing to it")
    return paths, data


def _read(paths: list[Path]) -> bytes:
    try:
        return b"".join([path.read_bytes() for path in paths])
    except OSError as error:
        raise unreadable(paths[0], error) from None


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def tensor_locations(weights: WeightIndex, data: bytes = b"") -> dict[str, TensorLocation]:
    """Where each tensor lies in the files' bytes. Without those, only its shape is right."""
    places, base = {}, 0
    for file, tensors in weights.files.items():
        for name, stored in tensors.items():
            start = base
            if data and stored.record is not None:
                header = data[base + stored.record : base + stored.record + RECORD_HEADER_BYTES]
                start += stored.record + record_header_length(header)
            offset = start + stored.offset
            places[name] = TensorLocation(
                DTYPES[stored.dtype][0], stored.shape, offset, stored.strides
            )
        base += file.size
    return places
