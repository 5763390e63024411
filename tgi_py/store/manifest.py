"""What the front tells a shard about a checkpoint."""

from typing import Self

import msgspec
from msgspec import Struct

from tgi_py.store.files import HubAddress, RepoFile, S3Address
from tgi_py.store.formats.tensors import TensorInfo


class WeightFile(Struct, kw_only=True):
    """One file of a checkpoint: its tensors, and where a shard can read it."""

    file: RepoFile
    tensors: dict[str, TensorInfo]
    path: str | None = None  # None: the shard streams it from the source
    downloading: bool = False  # the front may still be downloading it to `path`


class CheckpointManifest(Struct, kw_only=True):
    """All that a shard needs to read a checkpoint, without listing or parsing it again."""

    files: list[WeightFile]
    address: HubAddress | S3Address | None = None  # set where a file is streamed
    sliced: bool = False  # several shards each stream their slices, so the front does the hashing
    extras: dict[str, bytes] = {}  # by name, the other files that the transformers fallback needs

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)
