"""Structured output: maps each dialect's `grammar` or `response_format` to one `Grammar`."""

import re
from typing import Literal

import msgspec
from msgspec import Struct

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.decoding import decode_object
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.limits import MAX_GRAMMAR_BYTES
from tgi_py.front.schemas import Schema as Schema
from tgi_py.front.schemas import UnenforceableSchema, enforceable_schema
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.system.offload import offload


class NamedSchema(Struct):
    """A JSON Schema for the output, as OpenAI's `response_format` wraps it.

    A `strict` schema is enforced in full or refused. Of any other, what can be enforced is.
    """

    name: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class Format(Struct):
    """Constrains the output to JSON, a JSON Schema or a regular expression.

    Give the schema in `json_schema` (OpenAI), `value` (TGI) or `schema` (LoRAX), and a regular
    expression in `value`. JSON without a schema is any object.
    """

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: str | Schema | None = None
    schema: str | Schema | None = None
    json_schema: NamedSchema | None = None


async def to_grammar(context: RequestContext, spec: Format | None, field: str) -> Grammar | None:
    """The grammar for `spec`, or None for free text. Errors name `field`."""
    if spec is None or spec.type == "text":
        return None
    context.admit()
    return await offload(lambda: _format_grammar(spec, field), size=None)


def _format_grammar(spec: Format, field: str) -> Grammar:
    check_size(spec, field)
    if spec.type == "regex":
        if not isinstance(spec.value, str):
            raise invalid(f"{field}.value", "must be a string that holds a regular expression")
        return regex_grammar(spec.value)
    # Only OpenAI's form can say that a schema is not strict. The others promise the whole of it.
    strict = not (spec.json_schema and spec.json_schema.schema and not spec.json_schema.strict)
    return schema_grammar(_extract_schema(spec, field), field, strict=strict)


def schema_grammar(
    schema: Schema, field: str, *, strict: bool, whitespace: str | None = None
) -> Grammar:
    """The grammar of JSON that fits `schema`. Errors name `field`.

    `whitespace` is a regular expression for what may lie between JSON's tokens; "" allows nothing.
    """
    try:
        enforced = enforceable_schema(schema, strict=strict)
    except UnenforceableSchema as error:
        raise invalid(field, f"is not valid: {error}") from None
    if whitespace is None:
        return Grammar(GrammarKind.JSON_SCHEMA, msgspec.json.encode(enforced).decode())
    # In Lark, since the shard gives a bare schema its own whitespace.
    enforced["x-guidance"] = {
        "whitespace_flexible": False,
        "whitespace_pattern": whitespace or None,
    }
    return Grammar(GrammarKind.LARK, f"start: %json {msgspec.json.encode(enforced).decode()}")


def regex_grammar(pattern: str) -> Grammar:
    return Grammar(GrammarKind.REGEX, _ascii_digits(pattern))


def check_size(value: object, field: str) -> None:
    """Refuses a grammar or a list of tools whose JSON exceeds `MAX_GRAMMAR_BYTES`."""
    if (size := len(msgspec.json.encode(value))) > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"must have at most {MAX_GRAMMAR_BYTES} bytes. Given: {size}")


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
