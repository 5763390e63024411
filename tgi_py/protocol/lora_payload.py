"""The format in which the front sends a LoRA adapter to the shards.

A payload is the header's length, the header in MessagePack, and each adapter's tensor data. The
front has already checked it, and a shard needs no file or network to load it.
"""

import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import Struct, msgpack
from msgspec.structs import asdict, replace

from tgi_py.protocol.request import LoraMerge

_LENGTH_BYTES = 8  # the header's length comes first, little-endian


class TensorLocation(Struct, frozen=True, array_like=True):
    """Where a tensor lies in its adapter's data."""

    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None = None  # in values; None where it is contiguous


class LoraTarget(Struct, omit_defaults=True):
    """One module's LoRA tensors: weight += scale * b @ a, and PEFT's optional extras."""

    a: TensorLocation | None = None  # [rank, inputs]
    b: TensorLocation | None = None  # [outputs, rank]
    scale: float = 1.0
    b_bias: TensorLocation | None = None
    magnitude: TensorLocation | None = None  # DoRA: the norm of each row of the weight
    bias: TensorLocation | None = None  # replaces the module's
    weight: TensorLocation | None = None  # PEFT's copy of an embedding or a head


class LoraHeader(Struct):
    """The description of one adapter's tensors."""

    targets: dict[str, LoraTarget]  # by `module_key`
    size: int  # bytes of tensor data


class PayloadHeader(Struct):
    """The header of a payload: one adapter, or several and how to merge them."""

    members: list[LoraHeader]
    merge: LoraMerge | None = None
    seed: int = 0  # for merges that drop weights at random, so that all shards agree


def module_key(module: str) -> str:
    """A module's name from its layer index on, such as "3.self_attn.q_proj".

    The prefix is dropped because it varies between checkpoints. Outside the layers, the key is
    the name's last part.
    """
    in_layer = re.search(r"(?<=\.)\d+\..*", module)
    return in_layer[0] if in_layer else module.rpartition(".")[2]


def trim(targets: dict[str, LoraTarget], data: bytes) -> tuple[LoraHeader, bytes]:
    """An adapter's header and data, less the tensors that no target uses if those are most of it.

    They can be an embedding and a head, which together exceed what one gRPC message may hold.
    """
    used = {
        location: _span(location)
        for target in targets.values()
        for location in asdict(target).values()
        if isinstance(location, TensorLocation)
    }
    if 2 * sum(used.values()) > len(data):
        return LoraHeader(targets, len(data)), data
    starts = accumulate(used.values(), initial=0)
    moved = {old: replace(old, offset=start) for old, start in zip(used, starts, strict=False)}
    targets = {
        key: replace(target, **{k: moved[v] for k, v in asdict(target).items() if v in moved})
        for key, target in targets.items()
    }
    data = b"".join(data[old.offset : old.offset + span] for old, span in used.items())
    return LoraHeader(targets, len(data)), data


def _span(location: TensorLocation) -> int:
    """The bytes from a tensor's first value to the end of its last."""
    shape, strides = location.shape, location.strides
    last = math.prod(shape) - 1
    if strides:
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return (last + 1) * (4 if location.dtype == "float32" else 2)


def pack(header: PayloadHeader, data: Sequence[bytes]) -> bytes:
    """A payload, from its header and the data of each member."""
    encoded = msgpack.encode(header)
    return b"".join([len(encoded).to_bytes(_LENGTH_BYTES, "little"), encoded, *data])


def unpack(payload: bytes) -> tuple[PayloadHeader, list[memoryview]]:
    """The header and each member's data, which is not copied."""
    view = memoryview(payload)
    start = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
    header = msgpack.decode(view[_LENGTH_BYTES:start], type=PayloadHeader)
    ends = accumulate((member.size for member in header.members), initial=start)
    return header, [view[begin:end] for begin, end in pairwise(ends)]
