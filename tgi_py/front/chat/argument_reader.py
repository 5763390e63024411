"""Reads a call's arguments in any notation, and streams them as JSON."""

import ast
import json
from collections.abc import Callable

from tgi_py.front.chat.argument_rules import FREE_KEY
from tgi_py.front.chat.markers import (
    ControlTokens,
    any_name,
    closing_trigger,
    escape,
    one_of,
    pattern,
)
from tgi_py.front.chat.notation import KeyedArguments, Literals
from tgi_py.front.chat.scanner import Reader, Scanner, compiled
from tgi_py.front.chat.values import SCALARS, argument_schemas, value_types
from tgi_py.front.schemas import Schema
from tgi_py.front.schemas.keywords import type_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = r"[\w.+-]+(?=[^\w.+-])"
_BARE_KEY = compiled(r"\s*([^\s:,{}\[\]][^:,{}\[\]]*)(?=:)")
_IN_DOUBLE_QUOTES = compiled(r'[^"\\]+|\\.|"')
_IN_SINGLE_QUOTES = compiled(r"[^'\\]+|\\x..|\\u....|\\[^xu]|'")
_PYTHON_ESCAPES = {"'": "'", '"': '\\"', "\\": "\\\\", **{c: f"\\{c}" for c in "bfnrt"}}


class ArgumentReader:
    """Reads arguments that the grammar of `ArgumentRules` has allowed.

    Each reader gives whether it came to the end of its part: the turn may be cut short.
    """

    def __init__(
        self,
        scanner: Scanner,
        controls: ControlTokens,
        syntax: KeyedArguments | None,
        emit: Callable[[str], None],
    ) -> None:
        self._scanner = scanner
        self._controls = controls
        self._syntax = syntax
        self._emit = emit
        is_bare = syntax and syntax.literals is Literals.BARE
        self._quote = controls.mask(syntax.string_close) if syntax and is_bare else ""
        quote = f"|{escape(self._quote)}" if self._quote else ""
        self._lexeme = compiled(rf"""(\s*)([][{{}},:"']{quote}|{_WORD})""")

    def read(self, schema: Schema) -> Reader[bool]:
        return self._keyed(self._syntax, schema) if self._syntax else self._literal()

    def _keyed(self, syntax: KeyedArguments, schema: Schema) -> Reader[bool]:
        scanner, mask = self._scanner, self._controls.mask
        listed, others = argument_schemas(schema)
        key = f"({any_name(list(listed))}|{FREE_KEY})" if listed else f"({FREE_KEY})"
        start = f"(?:{pattern(mask(syntax.separator))})?{pattern(mask(syntax.key_open))}{key}"
        before_string, before_value = (
            compiled(start + pattern(mask(opener), exact_end=True))
            for opener in (syntax.string_open, syntax.value_open)
        )
        self._emit("{")
        comma = ""
        while True:
            raw = (yield from scanner.take(before_string)) if syntax.string_open else None
            if not (match := raw or (yield from scanner.take(before_value))):
                break
            self._emit(f"{comma}{_json(match[1])}: ")
            comma = ", "
            types = {"string"}
            if syntax.string_open == syntax.value_open:  # the schema alone says what "7" is
                types = value_types(listed.get(match[1], others), schema)
            if raw and "string" in types:
                is_whole = yield from self._raw(mask(syntax.string_close), types)
            elif is_whole := (yield from self._literal()):
                yield from scanner.take(compiled(pattern(mask(syntax.value_close))))
            if not is_whole:
                return False
        if not scanner.ended:
            self._emit("}")
        return not scanner.ended

    def _raw(self, closer: str, types: set[str]) -> Reader[bool]:
        """A raw string and its closer; or a value of another of `types`, if it reads as one."""
        scanner, trigger = self._scanner, closing_trigger(closer)
        end = f"(?:{escape(trigger.lead)})?{pattern(trigger.core)}"
        scalars = [SCALARS[kind] for kind in sorted(types) if kind in SCALARS]
        brackets = r"\[" * ("array" in types) + r"\{" * ("object" in types)
        if scalars and (match := (yield from scanner.take(compiled(f"({one_of(scalars)}){end}")))):
            self._emit(_PYTHON_WORDS.get(match[1], match[1]))
        elif brackets and (match := (yield from scanner.take(compiled(f"[{brackets}]")))):
            parts = [match[0]]
            if not (yield from scanner.until(compiled(end), parts.append)):
                return False
            self._emit(_as_json(self._controls.unmask("".join(parts)), types))
        else:
            self._emit('"')
            if not (yield from scanner.until(compiled(end), self._emit_escaped)):
                return False
            self._emit('"')
        yield from scanner.take(compiled(pattern(trigger.rest)))
        return True

    def _literal(self) -> Reader[bool]:
        """One value in JSON, in Python or in Gemma's notation."""
        scanner, emit = self._scanner, self._emit
        brackets: list[str] = []  # those that are open
        while match := (yield from scanner.take(self._lexeme)):
            space, lexeme = match.groups()
            emit(space if brackets else "")
            is_whole = True
            if lexeme == self._quote:
                is_whole = yield from self._raw(self._quote, {"string"})
            elif lexeme in ('"', "'"):
                is_whole = yield from self._quoted(lexeme)
            else:
                emit(_PYTHON_WORDS.get(lexeme, lexeme))
            if lexeme in ("[", "{"):
                brackets.append(lexeme)
            elif lexeme in ("]", "}"):
                del brackets[-1:]
            if not (is_whole and brackets):
                return is_whole
            expects_key = brackets[-1] == "{" and lexeme in ("{", ",")
            if self._quote and expects_key and (key := (yield from scanner.take(_BARE_KEY))):
                emit(_json(self._controls.unmask(key[1])))
        return False

    def _quoted(self, quote: str) -> Reader[bool]:
        """The rest of a string in JSON's quotes or Python's."""
        self._emit('"')
        pieces = _IN_DOUBLE_QUOTES if quote == '"' else _IN_SINGLE_QUOTES
        scanner = self._scanner
        while True:
            while quote == '"' and not scanner.ended and _is_unescaped(scanner.text):
                text, scanner.text = scanner.text, ""  # most tokens, without a pattern's cost
                self._emit(self._controls.unmask(text))
                yield
            if not (match := (yield from scanner.take(pieces))):
                return False
            piece = match[0]
            if piece == quote:
                self._emit('"')
                return True
            if quote == '"' or piece.startswith("\\u"):
                self._emit(self._controls.unmask(piece))
            elif piece.startswith("\\x"):
                self._emit(f"\\u00{piece[2:]}")
            elif piece[0] == "\\" and piece[1] in _PYTHON_ESCAPES:
                self._emit(_PYTHON_ESCAPES[piece[1]])
            else:
                self._emit_escaped(piece)

    def _emit_escaped(self, text: str) -> None:
        self._emit(_json(self._controls.unmask(text))[1:-1])


def _is_unescaped(text: str) -> bool:
    return '"' not in text and "\\" not in text


def _as_json(text: str, types: set[str]) -> str:
    """Text that may be a list or an object, in JSON or Python. If not, it is a string."""
    for parse in (json.loads, ast.literal_eval):
        try:
            if type_of(value := parse(text)) in types:
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
    return _json(text)


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
