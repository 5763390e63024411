"""Bad input gets a JSON error that names its cause, and odd input harms no neighbour."""

import math
from contextlib import closing

import pytest

from tests.front.api.scripts import POISON, ask
from tgi_py.errors import TemplateError
from tgi_py.front.api import limits
from tgi_py.front.api.errors import client_message

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BASES = {CHAT: {"messages": ask("hi")}, COMPLETIONS: {"prompt": "Hi"}}
TOOL = {"type": "function", "function": {"name": "f"}}
NOPE = {"type": "json", "value": {"type": "nope"}}
MISPLACED = {"type": "json_schema", "json_schema": {"properties": {"a": {"type": "null"}}}}


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("parameters", "field"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": 10**30}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"typical_p": 1.1}, "typical_p"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"truncate": 10**6}, "truncate"),
        ({"top_n_tokens": 6}, "top_n_tokens"),
        ({"stop": list("abcde")}, "stop"),
        ({"stop": ["a" * (limits.MAX_STOP_LENGTH + 1)]}, "stop"),
        ({"best_of": 2}, "best_of"),
        ({"best_of": 3, "do_sample": True}, "best_of"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "best_of"),
        ({"grammar": {"type": "yaml"}}, "grammar.type"),
        ({"grammar": {"type": "regex", "value": {}}}, "grammar.value"),
        ({"grammar": {"type": "json", "value": "{"}}, "grammar"),
        ({"grammar": {"type": "json", "value": '{"const": "\\ud800"}'}}, "grammar"),
        ({"grammar": {"type": "json", "value": '{"a":' * 70 + "1" + "}" * 70}}, "grammar"),
        ({"grammar": {"type": "regex", "value": "a" * (limits.MAX_GRAMMAR_BYTES + 1)}}, "grammar"),
        ({"adapter_id": "a", "merged_adapters": {"ids": ["b"], "weights": [1]}}, "adapter_id"),
        ({"merged_adapters": {"ids": ["a", "b"], "weights": [1]}}, "weights"),
        ({"adapter_id": "a", "adapter_source": "pbase"}, "adapter_source"),
    ],
)
def test_a_bad_native_parameter_is_named(faked, path, parameters, field):
    reply = faked.post(path, {"inputs": "Hi", "parameters": parameters})
    assert (reply.status, reply.json["error_type"]) == (422, "validation")
    assert reply.json["error"].startswith("Input validation error: ")
    assert field in reply.json["error"]


@pytest.mark.parametrize(
    ("path", "change", "field", "kind"),
    [
        (CHAT, {"messages": []}, "messages", "validation"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role", "validation"),
        (CHAT, {"messages": ask("a") * (limits.MAX_MESSAGES + 1)}, "messages", "validation"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content", ""),
        (CHAT, {"n": 3}, "--max-best-of", "validation"),
        (CHAT, {"top_logprobs": 6}, "top_logprobs", "validation"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias", "validation"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias", "validation"),
        (CHAT, {"logit_bias": [0.5]}, "must map token ids", "validation"),
        (CHAT, {"response_format": MISPLACED}, "json_schema.schema", "validation"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "tool_error"),
        (CHAT, {"tools": [TOOL], "tool_choice": "g"}, "tool_choice", "tool_error"),
        (CHAT, {"response_format": NOPE}, "not valid", "validation"),
        (COMPLETIONS, {"prompt": []}, "prompt", "validation"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "validation"),
        (COMPLETIONS, {"prompt": [99999]}, "prompt", "validation"),
        (COMPLETIONS, {"prompt": list("abcde")}, "prompt", "batch size exceeded"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "suffix not supported"),
        ("/generate", {}, "`inputs` is required", "validation"),
        ("/generate", {"inputs": ""}, "`inputs` cannot be empty", "validation"),
        ("/generate", {"inputs": "a " * 5000}, "must have less than 4095 tokens", "validation"),
        ("/invocations", {}, "inputs", "validation"),
        ("/vertex", {"instances": [{"inputs": ""}]}, "inputs", "validation"),
        ("/v1/embeddings", {"input": "a"}, "embeds texts", "unsupported"),
    ],
)
def test_a_bad_body_is_named(faked, path, change, field, kind):
    reply = faked.post(path, BASES.get(path, {}) | change | {"stream": True})
    assert (reply.status, reply.json["error_type"]) == (422, kind or "validation")
    assert field in reply.json["error"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "it ends too early"),
        (b'{"inputs": "\\ud800 and more"}', 400, "surrogate"),
        (b'{"inputs": "a\\ud800"}', 400, "surrogate"),
        (b'{"inputs": "\xff"}', 400, "UTF-8"),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', 400, "malformed"),
        (b'{"inputs": "a", "parameters": {"temperature": 1e999}}', 422, "temperature"),
        (b'{"inputs": "a", "parameters": {"seed": %b}}' % (b"9" * 5000), 422, "seed"),
        (b'{"inputs": "a", "x": %b}' % (b"[" * 64 + b"]" * 64), 400, "64 levels"),
        (b'{"inputs": "a", "x": %b' % (b"[" * 100_000), 400, "64 levels"),
        (b'{"inputs": "a", "\xff": 1, "parameters": []}', 422, "parameters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_json_is_explained(faked, body, status, cause):
    reply = faked.post("/generate", body)
    assert reply.status == status
    assert cause in reply.json["error"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": " a" * 5000}, "`prompt` may have at most 4095. Given: 5000"),
        ({"prompt": " a" * 200_000}, "or more"),
        ({"prompt": [[5], [5] * 4090], "max_tokens": 9}, "has 4090, and `max_tokens` asks for 9"),
    ],
    ids=["long", "far too long", "no room"],
)
def test_a_completion_that_is_too_long_names_its_own_fields(faked, body, words):
    error = faked.post(COMPLETIONS, body, {"User-Agent": "OpenAI/"}).json["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    assert words in error["message"]


def test_an_error_that_quotes_a_lone_surrogate_can_be_sent():
    assert client_message(TemplateError("no tool \ud800")).encode() == b"no tool \\ud800"


def test_a_body_may_begin_with_a_byte_order_mark(faked):
    saved = '{"inputs": "Hi"}\r\n'.encode("utf-8-sig")
    assert faked.post("/tokenize", saved).json == faked.post("/tokenize", {"inputs": "Hi"}).json


def test_brackets_in_strings_are_not_depth(faked):
    assert faked.post("/tokenize", {"inputs": '\\"' + "[{" * 100 + "\\"}).status == 200


def test_routing_errors_are_json_too(faked):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    replies = {
        404: faked.get("/page/../keys.py"),
        405: faked.get("/generate"),
        415: faked.post("/generate", {"inputs": "a"}, form),
        400: faked.post("/generate", b"not gzip", {"Content-Encoding": "gzip"}),
    }
    for status, reply in replies.items():
        assert (reply.status, set(reply.json)) == (status, {"error", "error_type"})
    assert "Traceback" not in faked.log


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_failure_before_the_first_token_has_its_own_status(faked, path):
    reply = faked.post(path, {"inputs": f"Say{POISON}"})
    assert (reply.status, reply.json["error_type"]) == (424, "generation")


def test_extreme_values_are_served_and_harm_no_neighbour(real):
    extremes = [
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 2**31 - 1},
        {"top_p": 1e-300, "typical_p": 1e-300},
        {"repetition_penalty": 1e300, "temperature": 1e-4},
        {"repetition_penalty": 1e-300, "temperature": 1e-4},
        {"seed": 2**64 - 1, "do_sample": True, "top_k": 1},
    ]
    live = {"inputs": "Count: 1, 2,", "parameters": {"max_new_tokens": 24}}
    alone = list(real.stream("/generate_stream", live))
    with closing(real.stream("/generate_stream", live)) as events:
        first = next(events)
        for extreme in extremes:
            asked = (
                {"seed": 1} | extreme | {"max_new_tokens": 2, "details": True, "top_n_tokens": 3}
            )
            reply = real.post("/generate", {"inputs": "a\0b", "parameters": asked})
            assert reply.status == 200, (extreme, reply.text)
            details = reply.json["details"]
            tokens = [*details["tokens"], *details["top_tokens"][0]]
            assert all(math.isfinite(token["logprob"]) for token in tokens), extreme
        assert [first, *events] == alone
