"""Decodes a whole kernel: a step for each instruction, and when each register can be dropped."""

from dataclasses import dataclass

from tests.support.ptx import float_ops, integer_ops, memory_ops, tensor_cores, warp_ops
from tests.support.ptx.decode import FLOATS, PAIRS, Decoder, Reader, Step, Symbols, constant
from tests.support.ptx.errors import ExecutionError
from tests.support.ptx.parse import parse

_COLLECTIVE = warp_ops.INSTRUCTIONS | tensor_cores.INSTRUCTIONS
_INSTRUCTIONS = (
    _COLLECTIVE | integer_ops.INSTRUCTIONS | float_ops.INSTRUCTIONS | memory_ops.INSTRUCTIONS
)


@dataclass(slots=True)
class Operation:
    """A decoded instruction. One without a step is a branch, and `ret` branches to the end."""

    text: str
    guard: Reader | None
    step: Step | None
    target: int
    collective: bool  # threads that have diverged meet again before it
    last_uses: tuple[int, ...] = ()  # registers that are dead after it


class Program:
    """A kernel that is ready to run. Making one fails if any of its PTX is not modelled."""

    def __init__(self, ptx: str) -> None:
        module = parse(ptx)
        self.name = module.name
        self.symbols = Symbols(module)
        decoders = [Decoder(instruction, self.symbols) for instruction in module.instructions]
        self.operations = [self._decode(decoder) for decoder in decoders]
        self.smallest_shared_store = min((d.shared_store for d in decoders), default=16)
        # A register that was never written is all ones: NaN, or a wild address.
        ones = {width: constant(-1, width) for width in set(self.symbols.widths)}
        self.poison = [ones[width] for width in self.symbols.widths]
        self._find_last_uses(decoders, kept=self._watch_wgmma(decoders))

    def _decode(self, d: Decoder) -> Operation:
        instruction, module = d.instruction, self.symbols.module
        step, target = None, len(module.instructions)
        try:
            guard = d.bits(instruction.guard, 1) if instruction.guard else None
            if d.opcode in ("bra", "ret"):
                d.take("uni")
                if label := d.expect(1 if d.opcode == "bra" else 0):
                    target = module.labels[str(label[0])]
            elif d.opcode in float_ops.ARITHMETIC and set(d.modifiers) & {*FLOATS, *PAIRS}:
                step = float_ops.ARITHMETIC[d.opcode](d)
            elif d.opcode in _INSTRUCTIONS:
                step = _INSTRUCTIONS[d.opcode](d)
            else:
                raise ExecutionError(f"unknown instruction {d.opcode}")
            if d.modifiers:
                raise ExecutionError(f"unknown modifier .{d.modifiers[0]}")
        except ExecutionError as error:
            raise ExecutionError(f"{self.name}: {error}, in `{instruction.text}`") from None
        return Operation(instruction.text[:160], guard, step, target, d.opcode in _COLLECTIVE)

    def _watch_wgmma(self, decoders: list[Decoder]) -> set[int]:
        """Returns the registers that hold A. A move of an accumulator is only a renaming."""
        dots = [d for d in decoders if d.opcode == "wgmma"]
        operands = {number for d in dots for number in d.dot_operands}
        accumulators = {number for d in dots for number in d.writes}
        for d, operation in zip(decoders, self.operations, strict=True):
            if operation.step and d.opcode != "wgmma":
                written = d.writes & operands
                used = set() if d.opcode == "mov" else (d.reads | d.writes) & accumulators
                if written or used:
                    operation.step = tensor_cores.watch_registers(operation.step, written, used)
        return operands

    def _find_last_uses(self, decoders: list[Decoder], kept: set[int]) -> None:
        """Liveness analysis. Dropping dead registers keeps the live ones in the CPU's cache."""
        reads = [sum(1 << number for number in d.reads) for d in decoders]
        kills = [0 if d.instruction.guard else sum(1 << n for n in d.writes) for d in decoders]
        live = [0] * (len(decoders) + 1)  # before each instruction, as a set of bits
        changed = True
        while changed:
            changed = False
            for pc, operation in reversed(list(enumerate(self.operations))):
                after = live[pc + 1]
                if operation.step is None:
                    after = live[operation.target] | (after if operation.guard else 0)
                before = after & ~kills[pc] | reads[pc]
                changed |= before != live[pc]
                live[pc] = before
        for d, operation, after in zip(decoders, self.operations, live[1:], strict=True):
            touched = (d.reads | d.writes) - kept
            operation.last_uses = tuple(number for number in touched if not after >> number & 1)
