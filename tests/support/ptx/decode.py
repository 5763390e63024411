"""What an instruction's decoder works with: its modifiers, and closures for its operands.

Each instruction is decoded once into a step, a function of a cohort. A decoder takes the
modifiers that it models, and any that is left over is an error.
"""

import re
from collections.abc import Callable

import numpy as np

from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.formats import Array, narrow, widen
from tests.support.ptx.parse import Instruction, Module, Operand
from tests.support.ptx.threads import Cohort

Step = Callable[[Cohort], None]
Reader = Callable[[Cohort], Array]
Writer = Callable[[Cohort, Array], None]

UNTYPED = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
BYTES = ("b8", "u8", "s8")
HALVES = ("f16", "bf16")
PAIRS = ("f16x2", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
WIDTH = {kind: int(kind.lstrip("busf")) for kind in UNTYPED + INTEGERS + BYTES + FLOATS}
WIDTH |= {"pred": 1, "f16x2": 32, "bf16x2": 32}
UNSIGNED = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
SIGNED = {8: np.int8, 16: np.int16, 32: np.int32, 64: np.int64}

CARRY = "%carry"
SPECIAL = (
    "%laneid",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
)
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")


def constant(value: int, width: int) -> Array:
    return np.full((1, 1), value & (1 << width) - 1, UNSIGNED[width])


def integer_dtype(kind: str) -> type:
    return (SIGNED if kind[0] == "s" else UNSIGNED)[WIDTH[kind]]


class Symbols:
    """Numbers a module's registers, and places its variables."""

    def __init__(self, module: Module) -> None:
        self.module = module
        declared = {(0, name): "u32" for name in (*SPECIAL, CARRY)} | module.registers
        self.numbers = {key: number for number, key in enumerate(declared)}
        self.widths = [WIDTH[kind] for kind in declared.values()]
        self.tables = {
            name: np.frombuffer(data, np.uint8).copy() for name, data in module.tables.items()
        }
        self.addresses = {name: table.ctypes.data for name, table in self.tables.items()}
        self.addresses |= {"global_smem": 0, module.local[0]: 0}


class Decoder:
    """One instruction while it is being decoded. Notes which registers it reads and writes."""

    def __init__(self, instruction: Instruction, symbols: Symbols) -> None:
        self.instruction = instruction
        self.opcode, self.operands = instruction.opcode, instruction.operands
        self.modifiers = list(instruction.modifiers)
        self.symbols = symbols
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.shared_store = 16  # the bytes that a thread stores to shared memory, if fewer
        self.dot_operands: frozenset[int] = frozenset()

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first of the modifiers that is among the choices."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if (modifier := self.take(*choices)) is None:
            raise ExecutionError(f"unknown modifier or form (expected .{' or .'.join(choices)})")
        return modifier

    def expect(self, count: int) -> list[Operand]:
        if len(self.operands) != count:
            raise ExecutionError(f"unknown form (expected {count} operands)")
        return self.operands

    def register(self, name: Operand) -> int:
        if isinstance(name, str):
            for scope in self.instruction.scopes:
                if (number := self.symbols.numbers.get((scope, name))) is not None:
                    return number
        raise ExecutionError(f"unknown operand {name}")

    def immediate(self, operand: Operand) -> int | None:
        """The bits of a literal, or the address of a variable."""
        if isinstance(operand, list):
            return None
        if operand[:2] in ("0f", "0d", "0F", "0D"):
            return int(operand[2:], 16)
        if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0b[01]+|[1-9]\d*|0)U?", operand):
            return int(operand.rstrip("U"), 0)
        return self.symbols.addresses.get(operand)

    def literal(self, operand: Operand, *allowed: int) -> int:
        value = self.immediate(operand)
        if value is None or (allowed and value not in allowed):
            raise ExecutionError(f"unknown form (operand {operand})")
        return value

    def bits(self, operand: Operand, width: int) -> Reader:
        """Reads an operand as unsigned. A wider register gives its low bits."""
        if (literal := self.immediate(operand)) is not None:
            value = constant(literal != 0 if width == 1 else literal, width)
            return lambda cohort: value
        if isinstance(operand, str) and operand[0] == "!":
            positive = self.bits(operand[1:], 1)
            return lambda cohort: ~positive(cohort)
        self.reads.add(number := self.register(operand))
        if self.symbols.widths[number] == width:
            return lambda cohort: cohort.registers[number]
        if self.symbols.widths[number] < width:
            raise ExecutionError(f"unknown form ({operand} has fewer than {width} bits)")
        return lambda cohort: cohort.registers[number].astype(UNSIGNED[width])

    def reader(self, operand: Operand, kind: str) -> Reader:
        """Reads a value. Halves come as float32, and a pair of them as [2, ...], low first."""
        bits = self.bits(operand, WIDTH[kind])
        if kind in PAIRS:
            return lambda cohort: _widen_pair(bits(cohort), kind[:-2])
        if kind in HALVES:
            return lambda cohort: widen(bits(cohort), kind)
        if kind[0] in "sf":
            dtype = integer_dtype(kind) if kind[0] == "s" else np.dtype(f"f{WIDTH[kind] // 8}")
            return lambda cohort: bits(cohort).view(dtype)
        return bits

    def writer(self, operand: Operand, kind: str, rounding: str = "rn") -> Writer:
        """Writes a value in the active threads. An integer is extended to fill a wider register."""
        if operand == "_":
            return lambda cohort, value: None
        self.writes.add(number := self.register(operand))
        if self.symbols.widths[number] < WIDTH[kind]:
            raise ExecutionError(f"unknown form ({operand} is too narrow for .{kind})")
        register_type = np.dtype(UNSIGNED[self.symbols.widths[number]])

        def store(cohort: Cohort, value: Array) -> None:
            if value.dtype is not register_type:
                value = (
                    value.view(register_type)
                    if value.itemsize == register_type.itemsize
                    else value.astype(register_type)
                )
            if cohort.mask is not None:
                value = np.where(cohort.mask, value, cohort.registers[number])
            cohort.registers[number] = value

        if kind in PAIRS:
            return lambda cohort, value: store(cohort, _pack(narrow(value, kind[:-2], rounding)))
        if kind in FLOATS:
            return lambda cohort, value: store(cohort, narrow(value, kind, rounding))
        dtype = integer_dtype(kind)
        return lambda cohort, value: store(cohort, value.astype(dtype, copy=False))

    def address(self, operand: Operand) -> Reader:
        """Reads `[base + offset]` as int64. With a 32-bit base, the sum wraps at 32 bits."""
        if not (match := _ADDRESS.fullmatch(str(operand))):
            raise ExecutionError(f"unknown address {operand}")
        literal = self.immediate(match[1]) is not None
        width = 64 if literal else self.symbols.widths[self.register(match[1])]
        base, offset = self.bits(match[1], width), constant(self.literal(match[2] or "0"), width)
        if width == 64:
            return lambda cohort: (base(cohort) + offset).view(np.int64)
        return lambda cohort: (base(cohort) + offset).astype(np.int64)

    def elementwise(
        self, function: Callable[..., Array], result: str, *sources: str, rounding: str = "rn"
    ) -> Step:
        """The step `d = function(a, b, ...)`, with operands of these types."""
        destination, *operands = self.expect(1 + len(sources))
        readers = list(map(self.reader, operands, sources))
        write = self.writer(destination, result, rounding)
        if len(readers) == 2:
            a, b = readers
            return lambda cohort: write(cohort, function(a(cohort), b(cohort)))
        return lambda cohort: write(cohort, function(*[read(cohort) for read in readers]))


def _widen_pair(bits: Array, kind: str) -> Array:
    halves = np.empty((2, *bits.shape), np.uint16)
    halves[0], halves[1] = bits, bits >> 16
    return widen(halves, kind)


def _pack(halves: Array) -> Array:
    return halves[1].astype(np.uint32) << 16 | halves[0]


def as_vector(operand: Operand) -> list[str]:
    return operand if isinstance(operand, list) else [operand]


class InstructionSet(dict[str, Callable[[Decoder], Step]]):
    """Decoders by opcode."""

    def decodes(self, *opcodes: str) -> Callable[[Callable], Callable]:
        def add(decode: Callable[[Decoder], Step]) -> Callable[[Decoder], Step]:
            self.update(dict.fromkeys(opcodes, decode))
            return decode

        return add
