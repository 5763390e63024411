"""llguidance judges what a rewritten schema lets a model write, and jsonschema what should fit."""

import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from tgi_py.errors import InvalidRequest
from tgi_py.front.schemas import UnenforceableSchema, enforceable_schema, tool_schema

BYTES = LLTokenizer("byte")
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def matcher(schema):
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
    return LLMatcher(BYTES, grammar, log_level=0)


def compiles(schema):
    state = matcher(schema)
    state.compute_bitmask()
    return not state.is_error()


def can_write(schema, value):
    state = matcher(schema)
    assert not state.is_error(), state.get_error()
    text = json.dumps(value, separators=(",", ":")).encode()
    return state.consume_tokens(list(text)) and state.is_accepting()


def random_value(schema, rng):
    """JSON that the grammar allows, or None if it runs long. Closing characters are favoured."""
    state, text = matcher(schema), bytearray()
    while not state.is_accepting():
        bits = np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits[:127]).tolist()
        if not allowed or len(text) > 600:
            return None
        closers = [byte for byte in allowed if byte in b'"]},']
        text.append(rng.choice(closers if closers and rng.random() < 0.6 else allowed))
        state.consume_token(text[-1])
    return json.loads(text)


UNENFORCEABLE = {
    "pattern": (TEXT | {"pattern": "^(?!x)", "maxLength": 2}, "ab", "abc"),
    "propertyNames": ({"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}, 1),
    "uniqueItems": ({"type": "array", "items": NUMBER, "uniqueItems": True}, [1, 2], ["a"]),
    "not": (NUMBER | {"not": {"const": 3}}, 4, "a"),
    "if": (record(a=NUMBER) | {"if": {}, "then": record(b=TEXT)}, {"a": 1, "b": ""}, {"a": ""}),
    "dependencies": (record(a=NUMBER) | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {}),
    "oneOf": ({"oneOf": [NUMBER, {"type": "number"}]}, 1.5, "a"),
    "$ref": (TEXT | {"$ref": "other.json"}, "a", 1),
    "maximum": (NUMBER | {"minimum": -(2**63), "maximum": 2**63}, 5, "a"),
    "minProperties": (
        {"type": "object", "properties": dict.fromkeys("abc", NUMBER), "minProperties": 2},
        {"a": 1, "b": 2},
        {"a": ""},
    ),
    "patternProperties": (
        record(a=NUMBER) | {"patternProperties": {"x": {}, "y": {}}, "additionalProperties": False},
        {"a": 1, "x": 2},
        {"a": ""},
    ),
    "type": ({"type": "dict", "properties": {"a": NUMBER}}, {"a": 1}, {"a": ""}),
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_a_keyword_that_cannot_be_enforced_is_refused_if_strict_and_else_left_out(keyword):
    schema, good, bad = UNENFORCEABLE[keyword]
    enforced = tool_schema("f", record(x=schema, y=NUMBER))
    assert can_write(enforced, {"x": good, "y": 1})
    assert not can_write(enforced, {"x": bad, "y": 1})
    assert not can_write(enforced, {"x": good, "y": ""})
    with pytest.raises(InvalidRequest) as raised:
        tool_schema("find", record(x=schema), strict=True)
    named = ("`minimum`", "`maximum`") if keyword == "maximum" else (f"`{keyword}`",)
    assert any(f"'find', whose {name} at #/properties/x" in raised.value.message for name in named)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Path, "/a", 1),
        (bytes, "a", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.AnyUrl, "http://a.example/", "a b"),
        (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1, version=1))),
        (dict[Colour, int], {"blue": 1}, {"green": 1}),
        (dict[Annotated[str, pydantic.Field(pattern="^a")], int], {"ab": 1}, {"ab": ""}),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": ""}),
        (Cat, {"kind": "cat", "friend": {"kind": "cat"}}, {"kind": "cat", "friend": {}}),
    ],
)
def test_pydantics_types_are_enforced_in_full(annotation, good, bad):
    schema = pydantic.create_model("Arguments", x=annotation).model_json_schema()
    enforced = tool_schema("f", schema, strict=True)
    assert (can_write(enforced, {"x": good}), can_write(enforced, {"x": bad})) == (True, False)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"nullable": True, "enum": ["a"]}, None, "b"),
        (TEXT | {"format": "url"}, "anything", 1),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"type": "array", "uniqueItems": False, "maxItems": 2.0}, [1, 1], [1, 1, 1]),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        (record(a=NUMBER) | {"unevaluatedProperties": False}, {"a": 1}, {"a": 1, "b": 2}),
        ({"oneOf": [record(a=NUMBER), record(b=NUMBER)]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"oneOf": [{"const": n, "title": "t"} for n in range(900)]}, 899, 900),
        ({"$ref": "#/$defs/a b", "$defs": {"a b": NUMBER}}, 1, "a"),
        ({"$ref": "#n", "$defs": {"a": NUMBER | {"$anchor": "n"}}}, 1, "a"),
        (record(a={"$ref": "#/$defs/n", "$defs": {"n": NUMBER}}), {"a": 1}, {"a": ""}),
        ({"type": "array", "items": {"$ref": "#", "type": "array"}}, [[], [[]]], [1]),
        (record(type=NUMBER, format=NUMBER), {"type": 1, "format": 1}, {"type": 1}),
        ({"$schema": "x", "x-guidance": {"lenient": True}, "const": None}, None, 1),
    ],
)
def test_what_has_an_exact_equivalent_is_served_when_strict(schema, good, bad):
    enforced = enforceable_schema(schema, strict=True)
    assert (can_write(enforced, good), can_write(enforced, bad)) == (True, False)


def test_closing_an_object_does_not_make_overlapping_options_exclusive():
    # `{"a": 1}` also fits the second option, which allows properties that it does not list.
    schema = {"oneOf": [record(a=NUMBER), {"type": "object", "properties": {"b": NUMBER}}]}
    assert not jsonschema.Draft202012Validator(schema).is_valid({"a": 1})
    with pytest.raises(UnenforceableSchema, match="`oneOf`"):
        enforceable_schema(schema, strict=True)


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [record(a=NUMBER), record(b=NUMBER)]},
        record(a=NUMBER) | {"anyOf": [record(b=NUMBER)]},
        record(a=NUMBER) | {"required": ["unlisted"]},
        record(a=NUMBER) | {"additionalProperties": True},
        {"const": record(a=NUMBER)},
    ],
)
def test_objects_stay_open_where_closing_would_change_the_meaning(schema):
    assert enforceable_schema(schema, strict=True) == schema


@pytest.mark.parametrize(
    "mistake",
    [
        NUMBER | {"enum": ["1", "2"]},
        NUMBER | {"minimum": 5, "maximum": 1},
        TEXT | {"pattern": 5, "minLength": "1", "enum": None},
        {"type": "object", "required": True, "properties": [], "$id": 5},
        {"type": "object", "required": ["a"], "additionalProperties": False},
        {"type": "array", "items": "string", "anyOf": []},
        {"type": [{}], "$ref": "#/properties/x/type/9"},
        "string",
    ],
)
def test_a_mistake_in_a_tool_that_is_not_strict_does_not_fail_the_request(mistake):
    assert compiles(tool_schema("f", record(x=mistake)))


def test_a_chain_of_references_is_bounded():
    chain = {str(n): record(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(1000)} | {"1000": {}}
    schema = {"$ref": "#/$defs/0", "$defs": chain}
    assert compiles(enforceable_schema(schema, strict=False))
    with pytest.raises(UnenforceableSchema, match="more than 100 schemas deep"):
        enforceable_schema(schema, strict=True)


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}])
def test_a_tool_without_parameters_takes_an_empty_object(parameters):
    enforced = tool_schema("f", parameters)
    assert (can_write(enforced, {}), can_write(enforced, {"a": 1})) == (True, False)


def test_a_recursive_model_gives_a_tool_its_properties():
    assert list(tool_schema("f", Cat.model_json_schema())["properties"]) == ["kind", "friend"]


@pytest.fixture(scope="module")
def benchmark(shared):
    """Real schemas from JSONSchemaBench, by name."""
    rows = map(json.loads, (shared / "data/schemas.jsonl").read_text().splitlines())
    return {row["name"]: row["schema"] for row in rows}


def test_every_real_schema_is_served_as_an_argument_of_a_tool(benchmark):
    served = {name: compiles(tool_schema("f", record(x=each))) for name, each in benchmark.items()}
    assert [name for name in served if not served[name]] == []


def test_real_schemas_are_served_when_strict_and_then_enforced_in_full(benchmark):
    rng, num_served, num_checked = random.Random(0), 0, 0
    for name, schema in benchmark.items():
        try:
            enforced = enforceable_schema(schema, strict=True)
        except UnenforceableSchema:
            continue
        num_served += compiles(enforced)
        if (value := random_value(enforced, rng)) is not None:
            num_checked += 1
            assert jsonschema.validators.validator_for(schema)(schema).is_valid(value), name
    print(f"{num_served} of {len(benchmark)} served; {num_checked} outputs validated")
    assert num_served >= 0.93 * len(benchmark)
    assert num_checked >= 0.8 * num_served
