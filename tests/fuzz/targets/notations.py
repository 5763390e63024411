"""Any output that a turn's grammar allows is parsed, to the same message wherever it is cut.

The first byte picks a template and the second the kind of turn. The rest is the model's text, less
the tokens that the grammar refuses, as the shard would.
"""

import json
import re
from functools import cache

from tests.front.chat import test_round_trip as examples
from tests.fuzz.targets import mutate_bytes
from tests.support.notations import model_of, trl_template
from tgi_py.front.chat.conversation import ReasoningOptions
from tgi_py.front.chat.events import to_message
from tgi_py.front.chat.parser import TurnParser
from tgi_py.protocol.request import FinishReason, Grammar, GrammarKind

_TEMPLATES = examples.ONE_OF_EACH_SHAPE
_FIELDS = {"tools": examples.TOOLS, "reasoning": ReasoningOptions(enabled=True)}
_KINDS = (
    _FIELDS,
    _FIELDS | {"tool_choice": "required"},
    _FIELDS | {"answer": Grammar(GrammarKind.JSON_SCHEMA, '{"type":"object"}')},
)
_SYNTAX = [*"{}[]\"'\\,:=() \n\t", "\\u00e9", "\\ud83d", "\\x00", "null", "None", "-0", "1e9", "🙂"]


@cache
def _model(template):
    return model_of(trl_template(_TEMPLATES[template]))


@cache
def _turn(template, kind):
    model = _model(template)
    return model.turn(messages=(examples.QUESTION,), **_KINDS[kind])


@cache
def _example(template):
    model, prompt = _model(template), _turn(template, 0).prompt.text
    calls = examples.CALLS[: 2 if model.format.traits.writes_several_calls else 1]
    return examples.rendered_turn(model, prompt, examples.REASONING, "", calls, _FIELDS)


def seeds():
    indices = range(len(_TEMPLATES))
    return [bytes([index, index % len(_KINDS)]) + _example(index).encode() for index in indices]


def mutate(data, rng):
    template = data[0] % len(_TEMPLATES) if data else 0
    markers = re.findall(r"<[^<>]+>|\[[A-Z_/]+\]|\w+", _example(template))
    words = [each.encode() for each in (*markers, *_SYNTAX)]
    kind = rng.randbytes(1) if rng.random() < 0.1 else data[1:2]
    return bytes([template]) + kind + mutate_bytes(data[2:], rng, words)


def check(data):
    if len(data) < 2:
        return
    turn = _turn(data[0] % len(_TEMPLATES), data[1] % len(_KINDS))
    model = _model(data[0] % len(_TEMPLATES))
    matcher, ids = turn.matcher(), []
    for token in turn.ids(data[2:1500].decode(errors="ignore")):
        if matcher.allowed_prefix([token]):
            matcher.advance([token])
            ids.append(token)
    is_complete = matcher.eos_token_ids[0] in turn.allowed(matcher)
    message = (
        turn.parse_ids(ids, FinishReason.EOS if is_complete else FinishReason.LENGTH)
        if ids
        else None
    )
    if not (message and is_complete):
        return
    for call in message.calls:
        assert isinstance(json.loads(call.arguments), dict)
    assert message.calls or not turn.plan.must_call
    text = model.tokenizer.decode(ids, skip_special_tokens=False)
    if turn.ids(text) == ids:  # else skipping has spelt a marker in plain tokens
        whole = to_message(TurnParser(turn.patterns).feed(turn.plan.controls.mask(text), last=True))
        assert _summary(whole) == _summary(message)


def _summary(message):
    return message.reasoning, message.content, [(c.name, c.arguments) for c in message.calls]
