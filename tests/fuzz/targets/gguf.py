"""A GGUF file is refused cleanly, or its tensors lie inside it, however much of it was read."""

import struct

from tests.fuzz.targets import mutate_bytes
from tgi_py.store.formats.gguf import UnsupportedGguf, read_gguf
from tgi_py.store.formats.tensors import MalformedHeader, NeedMoreBytes, Truncated


def _text(value):
    return struct.pack("<Q", len(value)) + value


_ENTRIES = (
    _text(b"general.architecture") + struct.pack("<I", 8) + _text(b"llama"),
    _text(b"general.alignment") + struct.pack("<II", 4, 32),
    _text(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + _text(b"a") + _text(b"\xff"),
    _text(b"scores") + struct.pack("<IIQff", 9, 6, 2, 0.5, -1),
)
_TENSORS = (
    _text(b"norm") + struct.pack("<IQIQ", 1, 8, 0, 0),  # F32
    _text(b"matrix") + struct.pack("<IQQIQ", 2, 32, 2, 8, 32),  # Q8_0
)
_WORDS = [*_ENTRIES, *_TENSORS, *(struct.pack("<I", kind) for kind in range(42))]


def seeds():
    head = b"GGUF" + struct.pack("<IQQ", 3, 2, 4) + b"".join(_ENTRIES + _TENSORS)
    data = head + bytes(-len(head) % 32 + 128)
    assert read_gguf(data, len(data)).tensors["matrix"].shape == (2, 32)
    return [data]


def mutate(data, rng):
    return mutate_bytes(data, rng, _WORDS)


def check(data):
    try:
        tensors = read_gguf(data, len(data)).tensors
    except (MalformedHeader, Truncated, UnsupportedGguf):
        return
    assert all(
        0 < info.offset < info.offset + info.nbytes <= len(data) for info in tensors.values()
    )
    try:
        assert read_gguf(data[: len(data) // 2], len(data)).tensors == tensors
    except NeedMoreBytes as need:
        assert len(data) // 2 < need.end <= len(data)
