"""Finds machine code (SASS) that overwrites a register operand of a wgmma in flight.

On sm_90 a wgmma, HGMMA in SASS, is asynchronous: it may read its left operand from registers at
any time until a wait retires it. Code that writes them sooner gives a wrong product, but only now
and then, under load. ptxas assigns the registers, so this is checked on its output.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*(\S+) ?(.*?) ?;")
# Their first register is a source.
_NO_RESULT = re.compile(r"ST|LDGSTS|RED\b|REDG|.SETP|R2UR|R2P|BRX|NANOSLEEP|WARPSYNC|BAR|RET")
_MOST_GROUPS = 8  # older ones are merged, so that a loop without a wait has finitely many states


class Instruction(NamedTuple):
    """One line of a SASS listing."""

    address: int
    guarded: bool
    opcode: str
    operands: str

    def __str__(self) -> str:
        return f"{self.address:04x} {self.opcode} {self.operands}"


class Hazard(NamedTuple):
    """A write to a register that a wgmma in flight still reads."""

    write: Instruction
    wgmma: Instruction

    def __str__(self) -> str:
        return f"`{self.write}` overwrites an operand of `{self.wgmma}`"


# The wgmmas in flight, by commit group, oldest first. The last group is not yet committed.
Groups = tuple[frozenset[Instruction], ...]


def cuobjdump(kernel, option: str) -> str:
    """What the cuobjdump in Triton's wheel says of a `CompiledKernel`."""
    program = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run(
            [program, option, file.name],
            env=os.environ | {"NVDISASM_PATH": str(program.parent)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout


def hazards_of(kernel) -> list[Hazard]:
    """Checks a `CompiledKernel` that ptxas has assembled."""
    if "wgmma.mma_async" not in kernel.asm["ptx"]:
        return []
    listing = cuobjdump(kernel, "-sass")
    assert "HGMMA" in listing, f"no HGMMA in the SASS of {kernel.name}, so the check is blind"
    return find_hazards(listing)


def find_hazards(listing: str) -> list[Hazard]:
    """Follows every path through a listing of `cuobjdump -sass`, taking both sides of a branch."""
    code = [
        Instruction(int(address, 16), bool(guard), opcode, operands)
        for address, guard, opcode, operands in _LINE.findall(listing)
    ]
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    hazards: set[Hazard] = set()
    seen: set[tuple[int, Groups]] = set()
    todo: list[tuple[int, Groups]] = [(0, (frozenset(),))]
    while todo:
        index, groups = state = todo.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        instruction = code[index]
        if in_flight := frozenset().union(*groups):
            written = _written(instruction)
            hazards.update(Hazard(instruction, w) for w in in_flight if written & _left_operand(w))
        if instruction.guarded:
            todo.append((index + 1, groups))
        groups = _advance(groups, instruction)
        todo += [(after, groups) for after in _successors(instruction, index, index_of)]
    return sorted(hazards)


def _advance(groups: Groups, instruction: Instruction) -> Groups:
    if instruction.opcode.startswith("HGMMA"):
        if _left_operand(instruction):
            groups = (*groups[:-1], groups[-1] | {instruction})
        if "gsb0" in instruction.operands:  # it also commits its group
            groups = (*groups, frozenset())
        if len(groups) > _MOST_GROUPS:
            groups = (groups[0] | groups[1], *groups[2:])
    elif instruction.opcode == "WARPGROUP.DEPBAR.LE":  # waits until at most so many groups are left
        groups = groups[-1 - int(instruction.operands.split(", ")[1], 16) :]
    return groups


def _successors(instruction: Instruction, index: int, index_of: dict[int, int]) -> list[int]:
    name = instruction.opcode.partition(".")[0]
    assert name not in ("BRX", "JMX"), f"cannot follow the indirect branch `{instruction}`"
    if name in ("EXIT", "RET"):
        return []
    if name not in ("BRA", "CALL"):
        return [index + 1]
    *condition, target = instruction.operands.split(", ")
    return [index_of[int(target, 16)], *([index + 1] if condition or name == "CALL" else [])]


def _left_operand(wgmma: Instruction) -> set[int]:
    """Four registers, or none if the operand lies in shared memory."""
    match = re.match(r"R\w+, R(\d+)\b", wgmma.operands)
    return set(range(int(match[1]), int(match[1]) + 4)) if match else set()


def _written(instruction: Instruction) -> set[int]:
    opcode = instruction.opcode
    match = re.match(r"(?:U?P\w+, )?R(\d+)\b", instruction.operands)
    if not match or _NO_RESULT.match(opcode):
        return set()
    if shape := re.match(r"HGMMA\.64x(\d+)x\d+\.F32", opcode):
        count = int(shape[1]) // 2
    elif re.search(r"\.128|^LDSM.*\.4$|^HMMA.*\.F32", opcode):
        count = 4
    elif re.search(r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$", opcode):
        count = 2
    else:
        count = 1
    return set(range(int(match[1]), int(match[1]) + count))
