"""What the front tells a shard about a checkpoint."""

from typing import Self

import msgspec
from msgspec import Struct

from tgi_py.store.files import HubAddress, RepoFile, S3Address
from tgi_py.store.formats.tensors import TensorInfo


class WeightFile(Struct, kw_only=True):
    file: RepoFile
    tensors: dict[str, TensorInfo]
    path: str | None = None  # None: the shard streams it from the origin
    arriving: bool = False  # it may still be on its way to `path`


class CheckpointManifest(Struct, kw_only=True):
    files: list[WeightFile]
    address: HubAddress | S3Address | None = None  # set where a file is streamed
    sliced: bool = False  # several shards each stream their slices, so the front does the hashing
    extras: dict[str, bytes] = {}  # what else transformers needs in its folder

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)
