"""An adapter as the front sends it to the shards: checked, and needing no file or network."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import Struct, msgpack

from tgi_py.protocol.request import LoraMerge

_LENGTH = 8  # bytes that give the header's length


class TensorLocation(Struct, frozen=True, array_like=True):
    """Where a tensor lies in its adapter's data."""

    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None = None  # in values; None where it is contiguous


class LoraTarget(Struct, omit_defaults=True):
    """What an adapter does to one module: weight += scale * b @ a, and the rest."""

    a: TensorLocation | None = None  # [rank, inputs]
    b: TensorLocation | None = None  # [outputs, rank]
    scale: float = 1.0
    b_bias: TensorLocation | None = None
    magnitude: TensorLocation | None = None  # DoRA's length of each row
    bias: TensorLocation | None = None  # replaces the module's
    weight: TensorLocation | None = None  # PEFT's copy of an embedding or a head


class LoraHeader(Struct):
    targets: dict[str, LoraTarget]  # by `module_key`
    size: int  # of its data


class PayloadHeader(Struct):
    """One adapter, or several to merge."""

    members: list[LoraHeader]
    merge: LoraMerge | None = None
    seed: int = 0  # for merges that drop weights at random, so that all shards agree


def module_key(module: str) -> str:
    """A module's name from its layer's number on, since what comes before varies."""
    in_layer = re.search(r"(?<=\.)\d+\..*", module)
    return in_layer[0] if in_layer else module.rpartition(".")[2]


def pack(bundle: PayloadHeader, data: Sequence[bytes]) -> bytes:
    header = msgpack.encode(bundle)
    return b"".join([len(header).to_bytes(_LENGTH, "little"), header, *data])


def unpack(payload: bytes) -> tuple[PayloadHeader, list[memoryview]]:
    """The bundle and each member's data, which is not copied."""
    view = memoryview(payload)
    start = _LENGTH + int.from_bytes(view[:_LENGTH], "little")
    bundle = msgpack.decode(view[_LENGTH:start], type=PayloadHeader)
    ends = accumulate((member.size for member in bundle.members), initial=start)
    return bundle, [view[first:last] for first, last in pairwise(ends)]
