"""An adapter as the front sends it to the shards: checked, and needing no file or network."""

from collections.abc import Sequence

from msgspec import Struct, msgpack

from tgi_py.core.request import AdapterMerge

_ALIGNMENT = 8


class Stored(Struct, frozen=True, array_like=True):
    """Where a tensor lies in its adapter's data."""

    dtype: str  # torch's name for it
    shape: tuple[int, ...]
    offset: int


class Target(Struct, omit_defaults=True):
    """What an adapter does to one module: weight += scale * b @ a, and the rest."""

    a: Stored | None = None  # [rank, inputs]
    b: Stored | None = None  # [outputs, rank]
    scale: float = 1.0
    b_bias: Stored | None = None
    magnitude: Stored | None = None  # DoRA's length of each row
    bias: Stored | None = None  # replaces the module's
    weight: Stored | None = None  # PEFT's copy of the module's, which must not differ from it


class Member(Struct):
    targets: dict[str, Target]
    size: int  # of its data


class Bundle(Struct):
    """One adapter, or several to merge."""

    members: list[Member]
    merge: AdapterMerge | None = None
    seed: int = 0  # for merges that drop weights at random, so that all shards agree


def pack(bundle: Bundle, data: Sequence[bytes]) -> bytes:
    header = msgpack.encode(bundle)
    pieces = [len(header).to_bytes(_ALIGNMENT, "little"), header, *data]
    return b"".join([run for piece in pieces for run in (piece, bytes(-len(piece) % _ALIGNMENT))])


def unpack(payload: bytes) -> tuple[Bundle, list[memoryview]]:
    """The bundle and each member's data, which is not copied."""
    rest = memoryview(payload)

    def take(size: int) -> memoryview:
        nonlocal rest
        piece, rest = rest[:size], rest[size + -size % _ALIGNMENT :]
        return piece

    bundle = msgpack.decode(take(int.from_bytes(take(_ALIGNMENT), "little")), type=Bundle)
    return bundle, [take(member.size) for member in bundle.members]
