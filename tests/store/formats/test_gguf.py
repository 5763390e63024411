"""The GGUF header parser, against the `gguf` package's writer and reader, and on damaged bytes."""

import random
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest

from tgi_py.specs.ggml import GGML_TYPES_BY_NAME
from tgi_py.store.formats.gguf import MAX_ARRAY_VALUES, MAX_ENTRIES, UnsupportedGguf, read_gguf
from tgi_py.store.formats.tensors import MalformedHeader, NeedMoreBytes, Truncated

Value = gguf.GGUFValueType
REFUSALS = MalformedHeader, Truncated, UnsupportedGguf
TYPES = [kind for kind in gguf.GGMLQuantizationType if kind.name != "Q8_1"]  # never in a file
VALUES = {
    Value.UINT8: 255, Value.INT8: -128, Value.UINT16: 65535, Value.INT16: -3,
    Value.UINT32: 2**32 - 1, Value.INT32: -(2**31), Value.UINT64: 2**64 - 1, Value.INT64: -5,
    Value.FLOAT32: 0.375, Value.FLOAT64: 0.1, Value.BOOL: True, Value.STRING: "naïve \n字",
}  # fmt: skip


def random_file(path, rng):
    """Writes a file, and returns its bytes and the metadata that it was given."""
    writer, metadata = gguf.GGUFWriter(path, "llama"), {}
    writer.add_custom_alignment(rng.choice([8, 32, 256]))
    for number, kind in enumerate(rng.choices(list(VALUES), k=rng.randrange(8))):
        key, count = f"key.{number}", rng.randrange(4)
        metadata[key] = [VALUES[kind]] * count or VALUES[kind]
        writer.add_key_value(key, metadata[key], *((Value.ARRAY, kind) if count else (kind,)))
    for number, kind in enumerate(rng.choices(TYPES, k=rng.randrange(1, 5))):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
        shape[-1] *= gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor(f"tensor.{number}", np.full(shape, number, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes(), metadata


@pytest.mark.parametrize("seed", range(4))
def test_it_reads_what_the_gguf_package_does_from_as_few_bytes_as_it_asks_for(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(15):
        (data, metadata), length = random_file(tmp_path / "file", rng), 0
        while True:
            try:
                header = read_gguf(data[:length], len(data))
                break
            except NeedMoreBytes as need:
                assert length == need.start < need.end
                length = need.end
        expected = gguf.GGUFReader(tmp_path / "file")
        assert length <= expected.data_offset
        assert header.metadata.items() >= metadata.items()
        assert {n: (t.dtype, t.shape, t.offset, t.nbytes) for n, t in header.tensors.items()} == {
            t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
            for t in expected.tensors
        }


@pytest.mark.parametrize("seed", range(4))
def test_damage_is_refused_or_leaves_every_tensor_inside_the_file(tmp_path, seed):
    rng, num_refused = random.Random(seed), 0
    for _ in range(10):
        sound, _ = random_file(tmp_path / "file", rng)
        tensors = read_gguf(sound, len(sound)).tensors.values()
        start, end = min(t.offset for t in tensors), max(t.offset + t.nbytes for t in tensors)
        for length in rng.sample(range(end), 20):
            with pytest.raises(REFUSALS):
                read_gguf(sound[:length], length)
        for _ in range(200):
            data, at = bytearray(sound), rng.randrange(start - 8)
            damage = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(4)])
            data[at : at + len(damage)] = damage
            num_refused += 1
            with suppress(*REFUSALS):
                found = read_gguf(bytes(data), len(data)).tensors.values()
                num_refused -= 1
                edges = [edge for t in found for edge in (t.offset, t.offset + t.nbytes)]
                assert edges == sorted(edges) and max(edges, default=0) <= len(data)
                assert all(t.dtype in GGML_TYPES_BY_NAME and t.nbytes > 0 for t in found)
    assert 200 < num_refused < 2000


def start(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (start(MAX_ENTRIES + 1, 0), "65,537 tensors"),
        (start(0, 1 << 63), "metadata keys"),
        (start(0, 1) + struct.pack("<Q", 1 << 20), "bytes in a name"),
        (start(0, 1) + text(b"k") + struct.pack("<IQ", 8, 1 << 30), "more than 100,000,000"),
        (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 0, MAX_ARRAY_VALUES + 1), "values in"),
        (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "of type 9"),
        (start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (start(0, 1) + text(b"\x1b[2J"), "unprintable"),
        (start(2, 0) + tensor() + tensor(offset=128), "repeated"),
        (start(2, 0) + tensor() + tensor(b"u", offset=96), "inside another"),
        (start(1, 0) + tensor(offset=4), "unaligned"),
        (start(1, 0) + tensor(shape=(1,) * 5), "5 dimensions"),
        (start(1, 0) + tensor(shape=(1 << 63, 2)), "has the shape"),
        (start(1, 0) + tensor(shape=(128,), kind=12), "which Q4_K cannot"),
        (start(1, 0) + tensor(kind=137), "GGML type 137"),
        (start(0, 0, version=1), "version 1"),
        (start(0, 0, version=3 << 24), "big-endian"),
    ],
)
def test_a_claim_past_a_limit_is_refused_without_reading_on(head, words):
    with pytest.raises(REFUSALS, match=words):
        read_gguf(head, 1 << 39)
