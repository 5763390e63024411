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
    "torch.float4_e2m1fn_x2": "U8",  # two values to a byte, which is how the FP4 readers take them
}
_MAPPING, _SIZE = "collections.OrderedDict", "torch.Size"
_PARAMETER, _TENSOR = "torch._utils._rebuild_parameter", "torch._utils._rebuild_tensor"
_TENSORS = (_TENSOR, f"{_TENSOR}_v2", f"{_TENSOR}_v3")
_UNWRAPPED = (_SIZE, _PARAMETER, f"{_PARAMETER}_with_state")  # each stands for its first argument
# A tensor with attributes is saved as (its rebuilder, its class, the arguments, the attributes).
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_TENSOR_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
# The other values that `torch.load(weights_only=True)` admits. They are dropped.
_DROPPED = {
    *(
        f"{module}.{name}"
        for module in ("builtins", "__builtin__")
        for name in ("set", "complex", "bytearray")
    ),
    *("torch.device", "_codecs.encode", "collections.Counter"),
}
_ALLOWED_CALLS = {_MAPPING, _WITH_ATTRIBUTES, *_TENSORS, *_UNWRAPPED, *_TENSOR_CLASSES, *_DROPPED}

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "NONE"),
}
_MAX_OPCODES = 10_000_000


class UnsafePickle(Exception):
    """A pickle that refers to something other than tensors. The message is its name."""


@dataclass(frozen=True)
class _PickledGlobal:
    """A global that the pickle refers to. It is never imported."""

    text: str


@dataclass(frozen=True)
class PickledStorage:
    """A torch storage: a flat array of `count` values, which tensors are views of."""

    key: str
    dtype: str
    count: int


@dataclass(frozen=True)
class PickledTensor:
    """A tensor as the pickle describes it. Its offset, shape and strides are unchecked."""

    storage: PickledStorage
    dtype: str
    offset: Any
    shape: Any
    strides: Any


def read_pickle(stream: IO[bytes]) -> tuple[Any, dict[str, PickledStorage]]:
    """Returns the pickled value and its storages. Raises `ValueError` if the stream ends early."""
    interpreter = _PickleInterpreter()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > _MAX_OPCODES:
                raise MalformedHeader("its pickle is too long")
            interpreter.step(opcode.name, argument)
        return interpreter.stack.pop(), interpreter.storages
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise MalformedHeader("its pickle is not one that torch.save writes") from None


class _PickleInterpreter:
    """A pickle interpreter for only the opcodes and globals that `torch.save` writes."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.storages: dict[str, PickledStorage] = {}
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
                stack.append(tuple(self._pop(int(opcode[5:] or 0))))
            case "APPEND" | "APPENDS":
                items = self._pop(1 if opcode == "APPEND" else 0)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if opcode == "SETITEM" else 0)
                pairs = zip(items[::2], items[1::2], strict=False)
                # Only string keys: hashing a crafted, deeply shared tuple could take for ever.
                stack[-1].update(pair for pair in pairs if isinstance(pair[0], str))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "GLOBAL" | "STACK_GLOBAL" | "INST":
                name = ".".join(argument.split() if argument else self._pop(2))
                if opcode == "INST" or (name not in _ALLOWED_CALLS and name not in _TYPES):
                    raise UnsafePickle(name[:200])
                stack.append(_PickledGlobal(name))
            case "BINPERSID":
                stack[-1] = storage = _storage(stack[-1])
                self.storages[storage.key] = storage
            case "REDUCE":
                stack.append(_call(*self._pop(2)))
            case "BUILD":
                stack.pop()  # a state dict's `_metadata`
            case _:
                raise UnsafePickle(f"the pickle instruction {opcode}")

    def _pop(self, count: int) -> list[Any]:
        """Pops `count` items, or with 0 all since the last mark."""
        start = len(self.stack) - count if count else self._marks.pop()
        items, self.stack[start:] = self.stack[start:], []
        return items


def _storage(reference: Any) -> PickledStorage:
    match reference:
        case ("storage", _PickledGlobal(kind), str(key), _, int(count)) if count >= 0:
            return PickledStorage(key, _TYPES[kind], count)
        case (_, _, _, _, _, None):  # the legacy format has one more field
            return _storage(reference[:5])
    raise TypeError


def _call(function: _PickledGlobal, arguments: tuple[Any, ...]) -> Any:
    """Stands in for a call of one of the allowed globals."""
    if function.text == _WITH_ATTRIBUTES:
        function, _, arguments, _ = arguments
    if function.text == _MAPPING:
        return {}
    if function.text in _DROPPED:
        return None
    if function.text in _UNWRAPPED:
        return arguments[0]
    if function.text not in _TENSORS or not isinstance(arguments[0], PickledStorage):
        raise TypeError
    dtype = _TYPES[arguments[6].text] if function.text.endswith("v3") else arguments[0].dtype
    return PickledTensor(arguments[0], dtype, arguments[1], arguments[2], arguments[3])
