"""Encodes a large value as JSON in slices, since one call of msgspec holds the GIL throughout."""

from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from tgi_py.system.offload import checkpoint

_SLICE_ITEMS = 256


def encode_in_slices(value: object) -> bytes:
    """The same bytes as `msgspec.json.encode`."""
    return json.encode(_with_lists_encoded(value))


def _with_lists_encoded(value: Any) -> Any:
    if isinstance(value, Struct):
        fields = ((name, getattr(value, name)) for name in value.__struct_fields__)
        nested = {name: each for name, each in fields if each and isinstance(each, Struct | list)}
        return replace(value, **{name: _with_lists_encoded(each) for name, each in nested.items()})
    if not isinstance(value, list):
        return value
    if len(value) <= _SLICE_ITEMS:
        return list(map(_with_lists_encoded, value))
    slices = []
    for start in range(0, len(value), _SLICE_ITEMS):
        checkpoint()
        slices.append(json.encode(value[start : start + _SLICE_ITEMS])[1:-1])
    return Raw(b"[%b]" % b",".join(slices))
