"""Reads the pickle of a PyTorch checkpoint as plain data.

No unpickler sees it: nothing that it names is imported or called, and it needs no torch.
"""

import pickletools
from dataclasses import dataclass
from typing import IO, Any

from tgi_py.store.formats.tensors import DTYPES, MalformedHeader

_STORAGES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "ComplexFloatStorage": "C64",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}
_TYPES = {
    **{f"torch.{name}": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.cuda.{name}": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{name}": dtype for dtype, (name, _) in DTYPES.items()},
    "torch.storage.UntypedStorage": "U8",
}
_MAPPING, _SIZE = "collections.OrderedDict", "torch.Size"
_PARAMETER, _TENSOR = "torch._utils._rebuild_parameter", "torch._utils._rebuild_tensor"
_CALLS = {_MAPPING, _SIZE, _PARAMETER, _TENSOR, f"{_TENSOR}_v2", f"{_TENSOR}_v3"}

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "NONE"),
}
_MAX_STEPS = 10_000_000


class UnsafePickle(Exception):
    """The pickle names something other than tensors. The message is that name."""


@dataclass(frozen=True)
class _Name:
    text: str


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    count: int


@dataclass(frozen=True)
class View:
    """A tensor as the pickle gives it. Its numbers have not been checked."""

    storage: Storage
    dtype: str
    first: Any
    shape: Any
    strides: Any


def read_pickle(stream: IO[bytes]) -> tuple[Any, dict[str, Storage]]:
    """The value and its storages. Raises `ValueError` where the stream ends early."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > _MAX_STEPS:
                raise MalformedHeader("its pickle is too long")
            machine.step(opcode.name, argument)
        return machine.stack.pop(), machine.storages
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise MalformedHeader("its pickle is not one that torch.save writes") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.storages: dict[str, Storage] = {}
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_TUPLE":
                stack.append({"D": {}, "L": [], "T": ()}[opcode[6]])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(int(opcode[5:] or 0))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else 0)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else 0)
                pairs = zip(items[::2], items[1::2], strict=False)
                # Hashing any other key could take for ever.
                stack[-1].update(pair for pair in pairs if isinstance(pair[0], str))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                name = ".".join(argument.split() if argument else self._take(2))
                if opcode == "INST" or (name not in _CALLS and name not in _TYPES):
                    raise UnsafePickle(name[:200])
                stack.append(_Name(name))
            case "BINPERSID":
                stack[-1] = storage = _storage(stack[-1])
                self.storages[storage.key] = storage
            case "REDUCE":
                stack.append(_call(*self._take(2)))
            case "BUILD":
                stack.pop()  # a state dict's `_metadata`
            case _:
                raise UnsafePickle(f"the pickle instruction {opcode}")

    def _take(self, count: int) -> list[Any]:
        """That many from the stack, or with 0 all since the last mark."""
        start = len(self.stack) - count if count else self._marks.pop()
        items, self.stack[start:] = self.stack[start:], []
        return items


def _storage(reference: Any) -> Storage:
    match reference:
        case ("storage", _Name(kind), str(key), _, int(count)) if count >= 0:
            return Storage(key, _TYPES[kind], count)
        case (_, _, _, _, _, None):  # the legacy format has one more field
            return _storage(reference[:5])
    raise TypeError


def _call(function: _Name, arguments: tuple[Any, ...]) -> Any:
    if function.text == _MAPPING:
        return {}
    if function.text in (_SIZE, _PARAMETER):
        return arguments[0]
    if not function.text.startswith(_TENSOR) or not isinstance(arguments[0], Storage):
        raise TypeError
    dtype = _TYPES[arguments[6].text] if function.text.endswith("v3") else arguments[0].dtype
    return View(arguments[0], dtype, arguments[1], arguments[2], arguments[3])
