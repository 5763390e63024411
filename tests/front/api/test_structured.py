import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import jsonschema
import pytest

from tests.front.api.scripts import ask


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def listed(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


FLAG = {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "maxLength": 6}
SCHEMAS = [
    FLAG,
    record(a=FLAG),
    record(n={"type": "integer", "minimum": -50, "exclusiveMaximum": 1000}),
    record(n={"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7}),
    record(x={"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.1}),
    record(s={"type": "string", "minLength": 2, "maxLength": 5}),
    record(s={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}),
    record(day={"type": "string", "format": "date"}),
    {"enum": ["red", 2, None, [True], "é\n"]},
    record(kind={"const": "cat"}, z={"type": "null"}),
    listed(DIGIT, 1, 3),
    listed(record(k=FLAG), 0, 2),
    {"type": "array", "prefixItems": [FLAG, DIGIT], "items": False, "minItems": 2},
    record(a=record(b=record(c=DIGIT))),
    {"type": "object", "properties": {"a": FLAG, "b": WORD}},
    record(v={"type": ["string", "null"], "maxLength": 4}),
    {"anyOf": [record(yes=FLAG), listed(FLAG, 1, 2)]},
    {"oneOf": [record(t={"const": 1}, w=WORD), record(t={"const": 2}, d=DIGIT)]},
    {"allOf": [DIGIT, {"minimum": 5}]},
    record(p={"$ref": "#/$defs/p"}) | {"$defs": {"p": record(x=DIGIT)}},
]


def generate(server, grammar, inputs="JSON: ", **parameters):
    asked = {"grammar": grammar, "max_new_tokens": 80, "details": True, **parameters}
    return server.post("/generate", {"inputs": inputs, "parameters": asked})


def test_sampled_generations_finish_and_validate(real):
    def finishes(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        reply = generate(real, {"type": "json", "value": schema}, do_sample=True, seed=seed)
        assert reply.status == 200, (schema, reply.text)
        finished = reply.json["details"]["finish_reason"] == "eos_token"
        if finished:
            value = json.loads(reply.json["generated_text"], parse_float=Decimal)
            exact = json.loads(json.dumps(schema), parse_float=Decimal)
            jsonschema.validate(value, exact, format_checker=jsonschema.FormatChecker())
        return finished

    with ThreadPoolExecutor(50) as pool:
        assert sum(pool.map(finishes, range(200))) >= 190


@pytest.mark.parametrize(
    "shape",
    [
        {"type": "json", "value": json.dumps(record(a=FLAG))},
        {"type": "json_object", "value": record(a=FLAG)},
        {"type": "json_object", "schema": record(a=FLAG)},
        {"type": "json_schema", "value": {"name": "n", "schema": record(a=FLAG)}},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": record(a=FLAG)}},
    ],
)
def test_every_spelling_of_a_schema(real, shape):
    asked = {"messages": ask("JSON"), "response_format": shape, "temperature": 0}
    [choice] = real.post("/v1/chat/completions", asked).json["choices"]
    assert list(json.loads(choice["message"]["content"])) == ["a"]


def test_a_regex_and_any_object(real):
    digits = generate(real, {"type": "regex", "value": r"\d{3}-[ab]"}).json["generated_text"]
    assert re.fullmatch(r"\d{3}-[ab]", digits)
    anything = generate(real, {"type": "json_object"}, max_new_tokens=3).json["generated_text"]
    assert anything.startswith("{")


@pytest.mark.parametrize("pattern", [r"\d{4}", r"^[\d.]{4}$", r"\\d[^\d]\d"])
def test_a_digit_in_a_regex_is_from_0_to_9(real, pattern):
    shape = {"type": "regex", "value": pattern}
    asked = {"messages": ask("Hi"), "response_format": shape, "temperature": 0}
    [choice] = real.post("/v1/chat/completions", asked).json["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"], re.ASCII)


def test_a_model_that_favours_newlines_still_closes_the_object(real, tokenizer):
    bias = {str(tokenizer.token_to_id(blank)): 100 for blank in ("Ċ", "ĊĊ")}
    shape = {"type": "json", "value": record(a=FLAG)}
    asked = {"prompt": "JSON:", "response_format": shape, "logit_bias": bias, "max_tokens": 200}
    [choice] = real.post("/v1/completions", asked | {"temperature": 0}).json["choices"]
    assert (choice["finish_reason"], list(json.loads(choice["text"]))) == ("stop", ["a"])


def test_hard_schemas_leave_a_live_stream_alone(real):
    deep = FLAG
    for _ in range(30):
        deep = record(a=deep)
    endless = record(a={"$ref": "#"})
    chain = {"type": "object", "properties": {"a": {"$ref": "#"}}}
    live = {"inputs": "Count: 1, 2,", "parameters": {"max_new_tokens": 40}}
    alone = real.post("/generate", live).json["generated_text"]
    with closing(real.stream("/generate_stream", live)) as events:
        next(events)
        nope, *others = [
            generate(real, {"type": "json", "value": schema}, max_new_tokens=2)
            for schema in ({"type": "nope"}, deep, endless, chain, {"$ref": "#"})
        ]
        assert list(events)[-1]["generated_text"] == alone
    assert (nope.status, "`grammar`" in nope.json["error"]) == (422, True)
    assert [reply.status for reply in others] == [200, 200, 200, 422]
    assert "no text satisfies it" in others[-1].json["error"]
