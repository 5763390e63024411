"""Constrained decoding in a worker."""

import json
import re

import pytest

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import FinishReason, Grammar, GrammarKind, SamplingParams

PROMPT = [5, 80, 81]
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "size": {"enum": ["S", "XL"]}},
    "required": ["on", "size"],
    "additionalProperties": False,
}
OBJECT = Grammar(GrammarKind.JSON_SCHEMA, json.dumps(SCHEMA))


def test_a_regex_binds_its_own_row_only(driver):
    [alone] = driver.generate([PROMPT], 20)
    each = [{"grammar": Grammar(GrammarKind.REGEX, r"\d{3}-[a-c]{2}")}, {}]
    bound, free = driver.generate([PROMPT, PROMPT], 20, each=each)
    assert bound.error is None
    assert re.fullmatch(r"\d{3}-[a-c]{2}", driver.tokenizer.decode(bound.tokens[:-1]))
    assert bound.finish is FinishReason.EOS
    assert free == alone


def test_a_model_that_favours_whitespace_still_closes_its_object(driver):
    blanks = [driver.tokenizer.encode(blank, add_special_tokens=False)[0] for blank in "\n \t"]
    sampling = SamplingParams(logit_bias=tuple((id_, 100.0) for id_ in blanks))
    [out] = driver.generate([PROMPT], 250, grammar=OBJECT, sampling=sampling)
    assert out.finish is FinishReason.EOS
    assert json.loads(driver.tokenizer.decode(out.tokens[:-1])).keys() == {"on", "size"}


def test_a_resumed_request_carries_on_within_its_grammar(driver):
    fields = {"grammar": OBJECT, "sampling": SamplingParams(temperature=1, seed=3)}
    [whole] = driver.generate([PROMPT], 200, **fields)
    [rest] = driver.generate([PROMPT], 200, tokens=PROMPT + whole.tokens[:7], **fields)
    assert (rest.tokens, rest.logprobs) == (whole.tokens[7:], whole.logprobs[7:])


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        (GrammarKind.JSON_SCHEMA, '{"type": "nope"}', "nope"),
        (GrammarKind.JSON_SCHEMA, '{"type": "integer", "minimum": 3, "maximum": 1}', "minimum"),
        (GrammarKind.JSON_SCHEMA, '{"$ref": "#"}', "no text satisfies it"),
        (GrammarKind.REGEX, "(a", "unclosed group"),
    ],
)
async def test_a_bad_grammar_is_refused_with_its_cause(driver, kind, text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await driver.worker.compile_grammar(0, Grammar(kind, text))
