"""Maps the many spellings of "answer in this shape" to one `Grammar`."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tgi_py.front.api.decoding import decode_object
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.limits import GRAMMAR_BYTES
from tgi_py.protocol.request import Grammar, GrammarKind

Schema = dict[str, Any]


class NamedSchema(Struct):
    name: str | None = None
    schema: Schema | None = None


class Format(Struct):
    """The shape of the answer. TGI puts it in `value`, LoRAX in `schema` and OpenAI in
    `json_schema`. JSON without a schema is any object."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: str | Schema | None = None
    schema: str | Schema | None = None
    json_schema: NamedSchema | None = None


def to_grammar(shape: Format | None, field: str) -> Grammar | None:
    if shape is None or shape.type == "text":
        return None
    check_size(shape, field)
    if shape.type == "regex":
        if not isinstance(shape.value, str):
            raise invalid(f"{field}.value", "must be a string that holds a regular expression")
        return Grammar(GrammarKind.REGEX, _ascii_digits(shape.value))
    return Grammar(GrammarKind.JSON_SCHEMA, schema_text(_schema(shape, field)))


def check_size(value: object, field: str) -> None:
    if (size := len(msgspec.json.encode(value))) > GRAMMAR_BYTES:
        raise invalid(field, f"must have at most {GRAMMAR_BYTES} bytes. Given: {size}")


def schema_text(schema: Schema, options: Schema | None = None) -> str:
    """The schema as the grammar compiler gets it. Only we may set the compiler's options."""
    schema = msgspec.to_builtins(schema)  # a copy
    schema.pop("x-guidance", None)
    _close_objects(schema)
    return msgspec.json.encode(schema | {"x-guidance": options} if options else schema).decode()


def _ascii_digits(pattern: str) -> str:
    """To the compiler a digit is one of any script, and a model does pick the exotic ones."""
    return re.sub(r"\\.", lambda escape: "[0-9]" if escape[0] == r"\d" else escape[0], pattern)


def _schema(shape: Format, field: str) -> Schema:
    places = (shape.json_schema and shape.json_schema.schema, shape.value, shape.schema)
    given = next((place for place in places if place is not None), None)
    if given is None and (shape.json_schema or shape.type == "json_schema"):
        # Usually the schema is there, a level too high. Any object would pass for an answer.
        raise invalid(f"{field}.json_schema.schema", "is required, and must hold the schema")
    if isinstance(given, str):
        given = decode_object(given, field) if given else None
    if shape.type == "json_schema" and given and isinstance(given.get("schema"), dict):
        given = given["schema"]  # TGI's {name, schema}
    return given or {"type": "object"}


def _close_objects(schema: Schema) -> None:
    """Keeps the model to the properties that an object lists, as TGI does.

    JSON Schema allows any others by default, and a model that begins to invent them may not end.
    """
    nodes = list(_subschemas(schema))
    if any(map(_intersects, nodes)):
        return  # each part would forbid the properties of the other
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if "minProperties" not in node and all(str(name) in listed for name in required):
            node.setdefault("additionalProperties", False)


def _intersects(node: Schema) -> bool:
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
