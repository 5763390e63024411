"""A safetensors file is refused cleanly, or every tensor lies inside it."""

import json

import numpy as np
from safetensors.numpy import save

from tests.fuzz import json_values
from tests.fuzz.targets import mutate_bytes
from tgi_py.store.formats.safetensors import read_safetensors
from tgi_py.store.formats.tensors import MalformedHeader, SparseFile, Truncated


def seeds():
    tensors = {
        "a.weight": np.ones((2, 4), "f2"),
        "b": np.ones((), "i8"),
        "c": np.ones((0, 3), "u1"),
    }
    whole = save(tensors, metadata={"tied.weight": "a.weight"})
    return [whole, save({}), save({"a": np.ones((2, 4), "u1")}).replace(b'"U8"', b'"F4"')]


def mutate(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(data[8:end])
    except (ValueError, RecursionError):
        return mutate_bytes(data, rng)
    json_values.change(header, rng)
    text = json.dumps(header).encode()
    text = mutate_bytes(text, rng) if rng.random() < 0.2 else text
    return len(text).to_bytes(8, "little") + text + data[end:]


def check(data):
    file = SparseFile(len(data))
    file.ranges.append((0, data))
    try:
        tensors = read_safetensors(file)
    except (MalformedHeader, Truncated):
        return
    for info in tensors.values():
        assert 8 <= info.offset <= info.offset + info.span <= len(data)
