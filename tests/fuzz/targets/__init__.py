"""The fuzz targets. Each module has three functions:

seeds() gives valid inputs; mutate(data, rng) gives a changed one, knowing the format; and
check(data) raises if the parser fails in any way but a clean refusal.
"""

from importlib import import_module
from pathlib import Path

NAMES = (
    *("notations", "pickles", "safetensors", "gguf", "gguf_models"),
    *("bodies", "pooling_bodies", "image_bodies"),
)
KEPT = Path(__file__).parents[1] / "kept"

_EDGES = (0, 1, 2, 127, 255, 2**15, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1)


def load(name):
    return import_module(f"{__name__}.{name}")


def mutate_bytes(data, rng, words=()):
    """A few edits: a byte, an extreme integer, a cut, a repeat, or one of the format's words."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice((1, 1, 2, 4, 8, 32))
        match rng.randrange(6 if words else 4):
            case 0:
                data[start : start + 1] = rng.randbytes(1)
            case 1:
                width = rng.choice((1, 4, 8))
                data[start : start + width] = rng.choice(_EDGES).to_bytes(8, "little")[:width]
            case 2:
                del data[start:end]
            case 3:
                at = rng.randrange(len(data) + 1)
                data[at:at] = data[start:end] * rng.choice((1, 1, 3, 100))
            case _:
                data[start : rng.choice((start, end))] = rng.choice(words)
    return bytes(data)
