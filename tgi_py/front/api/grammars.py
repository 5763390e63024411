"""Structured output: maps each dialect's `grammar` or `response_format` to one `Grammar`."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tgi_py.front.api.decoding import decode_object
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.limits import MAX_GRAMMAR_BYTES
from tgi_py.protocol.request import Grammar, GrammarKind

Schema = dict[str, Any]


class NamedSchema(Struct):
    """A JSON Schema for the output, as OpenAI's `response_format` wraps it."""

    name: str | None = None
    schema: Schema | None = None


class Format(Struct):
    """Constrains the output to JSON, a JSON Schema or a regular expression.

    Give the schema in `json_schema` (OpenAI), `value` (TGI) or `schema` (LoRAX), and a regular
    expression in `value`. JSON without a schema is any object.
    """

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: str | Schema | None = None
    schema: str | Schema | None = None
    json_schema: NamedSchema | None = None


def to_grammar(spec: Format | None, field: str) -> Grammar | None:
    """The grammar for `spec`, or None for free text. Errors name `field`."""
    if spec is None or spec.type == "text":
        return None
    check_size(spec, field)
    if spec.type == "regex":
        if not isinstance(spec.value, str):
            raise invalid(f"{field}.value", "must be a string that holds a regular expression")
        return Grammar(GrammarKind.REGEX, _ascii_digits(spec.value))
    return Grammar(GrammarKind.JSON_SCHEMA, schema_text(_extract_schema(spec, field)))


def check_size(value: object, field: str) -> None:
    """Refuses a grammar or a list of tools whose JSON exceeds `MAX_GRAMMAR_BYTES`."""
    if (size := len(msgspec.json.encode(value))) > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"must have at most {MAX_GRAMMAR_BYTES} bytes. Given: {size}")


def schema_text(schema: Schema, options: Schema | None = None) -> str:
    """Serialises a schema for llguidance, with `options` as its compiler options.

    A client's own `x-guidance` options are dropped.
    """
    schema = msgspec.to_builtins(schema)  # a copy
    schema.pop("x-guidance", None)
    _forbid_additional_properties(schema)
    return msgspec.json.encode(schema | {"x-guidance": options} if options else schema).decode()


def _ascii_digits(pattern: str) -> str:
    """Limits the digit class to 0-9: llguidance's has all Unicode digits, and models pick them."""
    return re.sub(r"\\.", lambda escape: "[0-9]" if escape[0] == r"\d" else escape[0], pattern)


def _extract_schema(spec: Format, field: str) -> Schema:
    """The JSON Schema, from whichever field the client's dialect puts it in."""
    candidates = (spec.json_schema and spec.json_schema.schema, spec.value, spec.schema)
    schema = next((candidate for candidate in candidates if candidate is not None), None)
    if schema is None and (spec.json_schema or spec.type == "json_schema"):
        # The client has probably put the schema one level too high. Falling back to "any object"
        # would hide that mistake.
        raise invalid(f"{field}.json_schema.schema", "is required, and must hold the schema")
    if isinstance(schema, str):
        schema = decode_object(schema, field) if schema else None
    if spec.type == "json_schema" and schema and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]  # TGI's {name, schema}
    return schema or {"type": "object"}


def _forbid_additional_properties(schema: Schema) -> None:
    """Limits each object to the properties that it lists, in place, as TGI does.

    JSON Schema allows other properties by default, and a model that starts to invent them may never
    stop.
    """
    nodes = list(_subschemas(schema))
    if any(map(_is_intersection, nodes)):
        return  # each part would forbid the properties of the other
    for node in nodes:
        properties, required = node.get("properties"), node.get("required", [])
        if not (properties and isinstance(properties, dict) and isinstance(required, list)):
            continue
        if "minProperties" not in node and all(str(name) in properties for name in required):
            node.setdefault("additionalProperties", False)


def _is_intersection(node: Schema) -> bool:
    """Whether a value must satisfy several subschemas at once."""
    combined = not {"anyOf", "oneOf", "$ref"}.isdisjoint(node)
    return "allOf" in node or (combined and not {"properties", "required"}.isdisjoint(node))


def _subschemas(node: object) -> Iterator[Schema]:
    if not isinstance(node, dict):
        return
    yield node
    for keyword, value in node.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            children = list(value.values())
        elif keyword in ("anyOf", "oneOf", "prefixItems") and isinstance(value, list):
            children = value
        else:
            children = [value] if keyword in ("items", "additionalProperties") else []
        for child in children:
            yield from _subschemas(child)
