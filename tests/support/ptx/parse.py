"""Turns the text of a PTX module with one entry point into instructions and declarations."""

import re
from dataclasses import dataclass, field

from tests.support.ptx.errors import ExecutionError

Operand = str | list[str]  # a list is a vector, written in braces

_IGNORED = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\b.*", re.MULTILINE)
_TABLE = re.compile(r"\.global\s+\.align \d+ \.b8 (\w+)\[(\d+)\] = \{([^}]*)\}")
_PARAMETER = re.compile(r"\.param\s+\.(\w+)[^,]*?(\w+)\s*(?:,|\))")
_BRACE_OR_LABEL = re.compile(r"([{}])\s*|([$\w]+):(?!:)\s*")
_REGISTERS = re.compile(r"\.reg ?\.(pred|[a-z]+\d+(?:x2)?) ?(.*)")
_LOCAL = re.compile(r"\.local \.align \d+ \.b8 (\w+)\[(\d+)\]")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w]+) )?([a-z][\w.:]*) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")


@dataclass(frozen=True)
class Instruction:
    """One statement, such as `@%p1 add.s32 %r1, %r2, 4`."""

    text: str
    guard: str | None  # a predicate, with "!" in front if it is negated
    opcode: str
    modifiers: list[str]  # types included
    operands: list[Operand]
    scopes: tuple[int, ...]  # the enclosing braces, innermost first


@dataclass
class Module:
    """A parsed kernel."""

    name: str
    parameters: list[str]
    tables: dict[str, bytes]  # constants in global memory, which libdevice brings
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[tuple[int, str], str] = field(default_factory=dict)  # (scope, name): type
    local: tuple[str, int] = ("", 0)  # the name and size of each thread's local memory


def parse(ptx: str) -> Module:
    head, _, entry = _IGNORED.sub("", ptx.partition(".section")[0]).partition(".entry")
    if "{" not in entry:
        raise ExecutionError("the PTX has no entry point")
    signature, body = entry[: entry.index("{")], entry[entry.index("{") + 1 : entry.rindex("}")]
    module = Module(
        name=signature.partition("(")[0].strip(),
        parameters=[name for _, name in _PARAMETER.findall(signature)],
        tables={
            name: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
            for name, size, values in _TABLE.findall(head)
        },
    )
    scopes: tuple[int, ...] = (0,)
    opened = 0
    for statement in body.split(";"):
        text = " ".join(statement.split())
        while match := _BRACE_OR_LABEL.match(text):
            text = text[match.end() :]
            if match[1] == "{":
                opened += 1
                scopes = (opened, *scopes)
            elif match[1] == "}":
                scopes = scopes[1:]
            elif match[2] in module.labels:
                raise ExecutionError(f"the label {match[2]} is defined twice")
            else:
                module.labels[match[2]] = len(module.instructions)
        if text:
            _add_statement(module, text, scopes)
    return module


def _add_statement(module: Module, text: str, scopes: tuple[int, ...]) -> None:
    if match := _REGISTERS.fullmatch(text):
        for declared in match[2].replace(" ", "").split(","):
            name, _, count = declared.rstrip(">").partition("<")
            for suffix in map(str, range(int(count))) if count else [""]:
                module.registers[scopes[0], name + suffix] = match[1]
    elif (match := _LOCAL.fullmatch(text)) and not module.local[1]:
        module.local = (match[1], int(match[2]))
    elif match := _INSTRUCTION.fullmatch(text):
        opcode, *modifiers = match[2].split(".")
        operands = [
            operand[1:-1].split(",") if operand[0] == "{" else operand
            for operand in _OPERAND.findall(match[3].replace(" ", ""))
        ]
        module.instructions.append(Instruction(text, match[1], opcode, modifiers, operands, scopes))
    else:
        raise ExecutionError(f"unknown statement `{text}` in {module.name}")
