"""A PyTorch checkpoint is refused cleanly, or every tensor lies inside it.

An input that starts with `Z` is a data.pkl, which is zipped first, so that an edit that changes its
length still reaches the pickle's interpreter. Any other is a whole file, zipped or legacy.
"""

import io
import pickle
import struct
import zipfile

from tests.fuzz.targets import mutate_bytes
from tgi_py.store.formats.pickles import UnsafePickle
from tgi_py.store.formats.tensors import MalformedHeader, SparseFile, Truncated
from tgi_py.store.formats.torch_bin import read_torch

_OPCODES = [bytes([code]) for code in b"()]}taesuQRbN.\x85\x86\x87\x88\x93\x94"]
_GLOBALS = [
    *(
        b"ctorch._utils\n_rebuild_%b\n" % name
        for name in (b"tensor_v2", b"tensor_v3", b"parameter")
    ),
    *(b"ctorch\n%b\n" % name for name in (b"Size", b"HalfStorage", b"bfloat16", b"Tensor")),
    *(b"ctorch._tensor\n_rebuild_from_type_v2\n", b"ccollections\nOrderedDict\n"),
]
_WORDS = [*_OPCODES, *_GLOBALS, b"K\x00", b"J\xff\xff\xff\xff", b"h\x00", b"q\x00", b"\x8c\x01a"]


def _text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def _state(legacy):
    """What `torch.save` writes for a 2 by 3 parameter and its transpose, without torch."""
    storage = b"(%bctorch\nFloatStorage\n%b%bK\x06%btQ" % (
        *(_text(b"storage"), _text(b"0"), _text(b"cpu")),
        b"N" * legacy,
    )
    rebuild = b"ctorch._utils\n_rebuild_tensor_v2\n(%bK\x00%b\x86%b\x86\x89}tR"
    plain = rebuild % (storage, b"K\x02K\x03", b"K\x03K\x01")
    turned = rebuild % (storage, b"K\x03K\x02", b"K\x01K\x03")
    parameter = b"ctorch._utils\n_rebuild_parameter\n%b\x88}\x87R" % plain
    items = _text(b"a") + parameter + _text(b"b") + turned
    return b"\x80\x02ccollections\nOrderedDict\n)Rq\x00(%bu." % items


def _zipped(state):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in (("data.pkl", state), ("byteorder", b"little"), ("data/0", bytes(24))):
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), data)
    return buffer.getvalue()


def seeds():
    preamble = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    legacy = preamble + _state(True) + pickle.dumps(["0"], 2) + struct.pack("<Q", 6) + bytes(24)
    files = [_zipped(_state(False)), legacy]
    assert all(_read(each).keys() == {"a", "b"} for each in files)
    return [b"Z" + _state(False), *files]


def mutate(data, rng):
    return data[:1] + mutate_bytes(data[1:], rng, _WORDS)


def check(data):
    data = _zipped(data[1:]) if data.startswith(b"Z") else data
    try:
        tensors = _read(data)
    except (MalformedHeader, Truncated, UnsafePickle):
        return
    for info in tensors.values():
        assert 0 <= (info.record or 0) + info.offset + info.span <= len(data)


def _read(data):
    file = SparseFile(len(data))
    file.ranges.append((0, data))
    return read_torch(file)
