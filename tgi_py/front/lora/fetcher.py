"""Finds, checks and downloads adapters through the store."""

import asyncio
import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import msgpack

from tgi_py.errors import Fault, FileChanged, first_fault
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.lora.peft_config import read_config
from tgi_py.front.lora.targets import LoraTargets
from tgi_py.front.lora.templates import read_template
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation
from tgi_py.settings import Settings
from tgi_py.store.errors import BadToken, HubRefused, RepoNotFound
from tgi_py.store.fetch import fetch_checkpoint
from tgi_py.store.formats.tensors import DTYPES
from tgi_py.store.formats.torch_bin import RECORD_HEADER_BYTES, record_header_length
from tgi_py.store.location import Location
from tgi_py.store.manifest import CheckpointManifest
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG
from tgi_py.store.open_repo import CallerToken, open_repo
from tgi_py.store.open_s3 import S3ClientPool
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.weight_files import WeightIndex, find_weights
from tgi_py.system.loop_thread import LoopThread

_MAX_CONFIG_BYTES = 1 << 20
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


Fetched = tuple[LoraVersion, bytes | None]  # its bytes, unless it had been fetched before


class LoraFetcher:
    """Works on a loop of its own, so that a stalled disk holds up no request that does not need it.

    The store looks at the cache's folders, and takes its locks, with blocking calls.
    """

    def __init__(self, settings: Settings, lora_targets: LoraTargets) -> None:
        self._settings, self._lora_targets = settings, lora_targets
        self._thread = LoopThread("adapters")
        # Only that thread uses these.
        self._by_listing: WeakValueDictionary[bytes, LoraVersion] = WeakValueDictionary()
        self._buckets = S3ClientPool()
        self._fetch_limit = asyncio.Semaphore(_MAX_CONCURRENT_FETCHES)

    async def latest(self, source: LoraSource) -> Fetched:
        """Lists the source, and fetches the adapter only if that listing is new. Raises `Fault`."""
        return await self._thread.run(self._latest, source)

    async def reload(self, version: LoraVersion) -> bytes | None:
        """Its bytes, from the disk or its source. None if they have changed. Raises `Fault`."""
        return await self._thread.run(self._reload, version)

    def forget(self, versions: set[LoraVersion]) -> None:
        self._thread.call_soon(self._forget, frozenset(versions))

    async def aclose(self) -> None:
        await self._thread.aclose(self._buckets.close)

    def _forget(self, versions: frozenset[LoraVersion]) -> None:
        for listing_hash, version in list(self._by_listing.items()):
            if version in versions:
                del self._by_listing[listing_hash]

    async def _latest(self, source: LoraSource) -> Fetched:
        async with await self._open(source) as repo:
            files = [file for _, file in sorted(repo.listing.files.items())]
            listing_hash = hashlib.sha256(msgpack.encode(files)).digest()
            if version := self._by_listing.get(listing_hash):
                return version, None
            async with self._fetch_limit:
                if version := self._by_listing.get(listing_hash):
                    return version, None
                version, data = await self._fetch(repo, source)
                return self._by_listing.setdefault(listing_hash, version), data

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

    async def _fetch(self, repo: Repo, source: LoraSource) -> tuple[LoraVersion, bytes]:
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
        return version, data

    async def _reload(self, version: LoraVersion) -> bytes | None:
        paths = version.paths
        if len(paths) > 0 and await asyncio.to_thread(lambda: all(map(Path.exists, paths))):
            data = await asyncio.to_thread(_read, paths)
        else:
            async with await self._open(version.query) as repo:
                _, data = await _download(repo, await self._weights(repo))
        return data if await asyncio.to_thread(_hash, data) == version.checksum else None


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
