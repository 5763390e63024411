"""What the chat layer needs to know of a schema that `front.schemas` has rewritten."""

import re
from typing import Any

from tgi_py.front.chat.markers import escape, one_of
from tgi_py.front.schemas import Schema
from tgi_py.front.schemas.keywords import TYPES, Subschema, listed_values, type_of
from tgi_py.front.schemas.rewrite import DEFINITIONS

INTEGER = "-?(?:0|[1-9][0-9]*)"
# The values other than strings that a few letters or digits spell, in JSON or in Python.
SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": INTEGER,
    "number": INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
}

_DATE = (
    "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
)
_MINUTES = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTES}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTES})"
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_URI_CHARACTER = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@?\x2f-]|%{_HEX}{{2}})"


def _hex_groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


# For raw strings. llguidance has its own, but only for strings in JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"(?:{_DATE})T{_TIME}",
    "duration": "P(?:(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
    f"(?:{_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+'-]+(?:\.[A-Za-z0-9_%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|"
    + "|".join(f"{_hex_groups(left)}::{_hex_groups(7 - left)}" for left in range(8)),
    "uuid": "-".join(f"{_HEX}{{{length}}}" for length in (8, 4, 4, 4, 12)),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_CHARACTER}*(?:\x23{_URI_CHARACTER}*)?",
}
# ECMAScript's classes are ASCII, and Rust's are not.
_ASCII_CLASSES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\/": r"\x2f",
    "/": r"\x2f",
    "\n": r"\n",
    "\r": r"\r",
}
_PATTERN_UNIT = re.compile(r"\[\^?(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)


def definition(root: Schema, reference: str) -> Subschema:
    target: Subschema = root["$defs"][reference.removeprefix(DEFINITIONS)]
    return target


def value_types(schema: Subschema, root: Schema, seen: frozenset[str] = frozenset()) -> set[str]:
    """The types that a value may have. With "number" comes "integer"."""
    if isinstance(schema, bool):
        return set(TYPES) if schema else set()
    declared = schema.get("type", TYPES)
    types = {declared} if isinstance(declared, str) else set(declared)
    if "number" in types:
        types.add("integer")
    if (values := listed_values(schema)) is not None:
        types &= {"integer" if type(value) is int else type_of(value) for value in values}
    if "$ref" in schema:
        reference = schema["$ref"]
        target = reference not in seen and definition(root, reference)
        types &= value_types(target, root, seen | {reference})
    for part in schema.get("allOf", ()):
        types &= value_types(part, root, seen)
    if "anyOf" in schema:
        types &= set().union(*(value_types(option, root, seen) for option in schema["anyOf"]))
    return types


def raw_string_patterns(schema: Schema) -> list[str] | None:
    """The regular expressions that a string must all match; None if one cannot be written."""
    patterns = []
    if (values := listed_values(schema)) is not None:
        patterns.append(one_of(escape(value) for value in values if isinstance(value, str)))
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if "format" in schema:
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:
        if (whole := _whole_match(schema["pattern"])) is None:
            return None
        patterns.append(whole)
    return patterns


def _whole_match(search: str) -> str | None:
    """A pattern that matches a whole string, from JSON Schema's, which matches anywhere in it."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for unit in _PATTERN_UNIT.findall(search):
        depth += (unit == "(") - (unit == ")")
        if unit == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(re.sub(r"\\.|[/\n\r]", _to_rust, unit))
    patterns = []
    for units in alternatives:
        units = units[1:] if units[:1] == ["^"] else ["(?s:.*)", *units]
        units = units[:-1] if units[-1:] == ["$"] else [*units, "(?s:.*)"]
        if not {"^", "$", r"\b", r"\B"}.isdisjoint(units):
            return None
        patterns.append("".join(units))
    return one_of(patterns)


def _to_rust(match: re.Match[Any]) -> str:
    return _ASCII_CLASSES.get(match[0], match[0])


def argument_schemas(root: Schema) -> tuple[dict[str, Subschema], Subschema]:
    """The schema of each argument that a tool lists, in whichever part, and that of the others."""
    listed: dict[str, list[Subschema]] = {}
    required: list[str] = []
    others: list[Subschema] = []
    pending: list[Subschema] = [root]
    seen = set()
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        for key, value in node.get("properties", {}).items():
            listed.setdefault(key, []).append(value)
        required += node.get("required", ())
        others += filter(None, [node.get("additionalProperties")])
        pending += (*node.get("allOf", ()), *node.get("anyOf", ()))
        if (reference := node.get("$ref")) and reference not in seen:
            seen.add(reference)
            pending.append(definition(root, reference))
    other: Subschema = {"anyOf": others} if others and "patternProperties" not in root else True
    schemas: dict[str, Subschema] = {key: {"anyOf": options} for key, options in listed.items()}
    return dict.fromkeys(required, other) | schemas, other
