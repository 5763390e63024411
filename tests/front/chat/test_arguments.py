"""Arguments in each syntax: what the grammar allows, and the JSON that the parser makes of it."""

import json
import random

import jsonschema
import pytest

from tests.support.notations import SHARED_DATA, model_of, summary, trl_template
from tgi_py.errors import InvalidRequest
from tgi_py.front.chat.conversation import ReasoningOptions, ToolSpec
from tgi_py.protocol.request import FinishReason

SYNTAXES = {
    "json": "qwen2_5",
    "tagged": "qwen3_coder",
    "tagged with tokens": "glm4_7",
    "flagged": "deepseekv4_1_flash",
    "gemma": "gemma4_v5",
    "python": "lfm2_2_5",
}
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def forced_call(syntax, parameters, strict=False):
    model = model_of(trl_template(SYNTAXES[syntax]))
    return model.turn(
        tools=(ToolSpec("f", "", parameters, strict),),
        tool_choice="required",
        parallel_calls=False,
        reasoning=ReasoningOptions(enabled=False),
    )


def one_argument(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def tagged(text):
    return (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )


def arguments_of(turn, output):
    assert turn.refused_at(output) is None
    [parsed] = {repr(summary(message)) for message in (turn.parse(output), *turn.parse_cut(output))}
    assert parsed == repr(summary(turn.parse(output)))
    return summary(turn.parse(output))[2][0][1]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "7", "7"),
        (STRING, "", ""),
        (STRING, '\n  "a" \\ <b> </param\n', '\n  "a" \\ <b> </param\n'),
        (STRING, "<tool_call></tool_call>", "<tool_call></tool_call>"),
        (INTEGER, "7", 7),
        ({"type": "boolean"}, "true", True),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, "nullable", "nullable"),
        ({"anyOf": [STRING, NULL]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({"type": ["string", "array"]}, "[draft] x", "[draft] x"),
        ({"enum": ["1", "2"], "nullable": True}, "2", "2"),
        ({"enum": ["1", "2"], "nullable": True}, "null", None),
        ({"type": "array", "items": STRING}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29"),
        ({"type": "string", "pattern": r"^\d/\w$|z"}, "a z b", "a z b"),
        ({}, '{"b": [1]}', {"b": [1]}),
        ({}, "words", "words"),
    ],
)
def test_the_schema_types_a_tagged_argument(schema, text, value):
    assert arguments_of(forced_call("tagged", one_argument(schema)), tagged(text)) == {"a": value}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (INTEGER, "seven"),
        ({"type": "integer", "minimum": 8}, "7"),
        ({"enum": ["C", "F"]}, "K"),
        ({"type": "string", "maxLength": 2}, "abc"),
        ({"type": "string", "format": "date"}, "2023-02-29"),
        ({"type": "string", "pattern": r"^\d+$"}, "٣"),
        ({"type": "array", "items": INTEGER, "maxItems": 1}, "[1, 2]"),
    ],
)
def test_a_tagged_argument_is_held_to_its_schema(schema, text):
    assert forced_call("tagged", one_argument(schema)).refused_at(tagged(text))


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_keys_come_in_any_order_and_once_each(syntax):
    window = {"type": "object", "properties": {"offset": INTEGER, "limit": INTEGER}}
    parameters = window | {
        "properties": window["properties"] | {"path": STRING},
        "required": ["path"],
    }
    turn = forced_call(syntax, parameters)
    write = turn.plan.notation.write_calls
    arguments = {"limit": 2, "path": "a", "offset": 1}
    assert arguments_of(turn, write([("f", arguments)])) == arguments
    assert turn.refused_at(write([("f", {"limit": 2})]))
    assert turn.refused_at(write([("f", arguments)]).replace("offset", "limit"))
    assert turn.refused_at(write([("f", arguments | {"other": 1})]))
    assert turn.refused_at(write([("g", arguments)]))


def test_nested_keys_come_in_any_order_too():
    window = {"type": "object", "properties": {"offset": INTEGER, "limit": INTEGER}}
    turn = forced_call("json", one_argument({"type": "array", "items": window}))
    arguments = {"a": [{"limit": 2, "offset": 1}]}
    assert arguments_of(turn, turn.plan.notation.write_calls([("f", arguments)])) == arguments


def test_pythons_literals_become_json():
    turn = forced_call("python", one_argument({}))
    value = {"it's": ['say "hi"\n\\', "\x01é", None, False, 1e-3]}
    output = f"<|tool_call_start|>[f(a={value!r})]<|tool_call_end|>".replace('"it\'s"', "'its'")
    assert arguments_of(turn, output) == {"a": {"its": value["it's"]}}


def test_a_strict_schema_that_the_syntax_cannot_enforce_is_refused():
    parameters = one_argument({"type": "array", "prefixItems": [INTEGER, STRING]})
    assert forced_call("json", parameters, strict=True).grammar
    assert forced_call("gemma", parameters).grammar
    with pytest.raises(InvalidRequest, match="strict tool 'f', whose `prefixItems`"):
        forced_call("gemma", parameters, strict=True)


def random_output(turn, rng, eos_id):
    """Token ids that the grammar allows, drawn with a leaning to those that close something."""
    closers = [ids[0] for ids in map(turn.ids, "\"'}])<\n")]
    matcher, ids = turn.matcher(), []
    while len(ids) < 1500 and eos_id not in (allowed := turn.allowed(matcher)):
        closing = [each for each in allowed if each in closers or each > 255]
        steered = turn.ids("</parameter>" if rng.random() < 0.5 else "</｜DSML｜ parameter>")
        if len(allowed) > 150 and matcher.allowed_prefix(steered) == steered and rng.random() < 0.2:
            new = steered
        else:
            new = [rng.choice(closing if closing and rng.random() < 0.3 else sorted(allowed))]
        matcher.advance(new)
        ids += new
    return ids if len(ids) < 1500 else None


RICH = {
    "type": "object",
    "properties": {
        "text": STRING,
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "when": {"type": "string", "format": "date"},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, NULL]},
        "either": {"anyOf": [STRING, {"type": "array", "items": INTEGER}]},
        "size": {"type": "number", "minimum": 1, "maximum": 9},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["tree", "either"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "leaf": {"type": ["boolean", "string"]},
                "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
            },
        }
    },
}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_whatever_a_strict_grammar_allows_fits_the_schema(syntax):
    turn, rng = forced_call(syntax, RICH, strict=True), random.Random(0)
    eos_id = min(turn.plan.controls.eos_ids)
    outputs = list(filter(None, (random_output(turn, rng, eos_id) for _ in range(8))))
    assert len(outputs) > 3
    for ids in outputs:
        [call] = turn.parse_ids(ids).calls
        jsonschema.validate(
            json.loads(call.arguments), RICH, format_checker=jsonschema.FormatChecker()
        )
        cut = turn.parse_ids(ids[: rng.randrange(1, len(ids))], FinishReason.LENGTH)
        assert not cut.content


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs jsonschemabench's schemas")
@pytest.mark.parametrize("syntax", ["json", "tagged", "gemma", "python"])
def test_every_real_schema_is_served_as_an_argument(syntax):
    failures = {}
    for number, line in enumerate((SHARED_DATA / "schemas.jsonl").read_text().splitlines()):
        try:
            forced_call(syntax, one_argument(json.loads(line)["schema"])).matcher()
        except InvalidRequest as error:
            failures[number] = error.message
    assert failures == {}
