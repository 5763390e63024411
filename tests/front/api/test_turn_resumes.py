"""A turn's reasoning, budget and call come out the same however the engine runs it."""

import json

import pytest

from tests.front.api.chat_client import calls_of, completion
from tests.front.api.scripts import ask
from tests.support.notations import trl_template
from tests.support.scripted import EOS, serve_scripted
from tests.support.server import wait_for

pytestmark = pytest.mark.slow

THOUGHTS = [f"t{index};" for index in range(100)]
WORDS = [f"w{index};" for index in range(300)]
CALL = ["<tool_call>", '\n{"name": "say", "arguments": {"text": "', *WORDS, '"}}\n', "</tool_call>"]
SCRIPT = ["<think>", *THOUGHTS, "</think>", "\n\nSo", *CALL]
PARAMETERS = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
FIELDS = {"tools": [{"type": "function", "function": {"name": "say", "parameters": PARAMETERS}}]}
CALLED = [{"name": "say", "arguments": {"text": "".join(WORDS)}}]
BUDGET = 61


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--mode", "openai", "--speculate", 3]
    flags += ["--max-total-tokens", 1536, "--max-batch-total-tokens", 1536]
    template = trl_template("qwen3").replace("<|im_end|>", EOS)
    folder = tmp_path_factory.mktemp("long")
    with serve_scripted(folder, {"it": SCRIPT}, *flags, template=template) as server:
        yield server


def check(reply):
    for choice in reply.choices:
        assert choice.message.reasoning == "".join(THOUGHTS[:BUDGET])
        assert (choice.message.content, calls_of(choice)) == ("So", CALLED)
        assert choice.finish_reason == "tool_calls"
    # With the opener, and the closer's two tokens.
    reasoning_tokens = reply.usage.completion_tokens_details.reasoning_tokens
    assert reasoning_tokens == (BUDGET + 3) * len(reply.choices)


def test_with_drafts(server):
    # The n-gram proposer finds the whole script in the system prompt.
    messages = [{"role": "system", "content": "".join(SCRIPT)}, *ask("it")]
    check(completion(server, messages, **FIELDS, extra_body={"thinking_token_budget": BUDGET}))
    assert server.metrics()["tgi_speculation_accepted_tokens"] > len(WORDS)


def test_several_choices_that_preempt_each_other(server):
    check(completion(server, "it", n=4, **FIELDS, extra_body={"thinking_token_budget": BUDGET}))
    assert server.metrics()["tgi_preemption_count"]


def test_a_stop_string_ends_each_choice(server):
    reply = completion(server, "it", n=2, stop=["t5;", "o"], logprobs=True, **FIELDS)
    for choice in reply.choices:
        assert (choice.message.reasoning, choice.message.content) == ("".join(THOUGHTS), "S")
        assert (choice.finish_reason, calls_of(choice)) == ("stop", [])
        assert [each.token for each in choice.logprobs.content] == SCRIPT[: -len(CALL)]
    assert reply.usage.completion_tokens == 2 * (len(SCRIPT) - len(CALL))


def test_a_shard_that_dies_in_the_middle_of_a_call(server):
    asked, arguments = {"messages": ask("it"), "stream": True, **FIELDS}, []
    [shard] = server.shards()
    for chunk in server.stream("/v1/chat/completions", asked):
        if chunk != "[DONE]" and (calls := chunk["choices"][0]["delta"].get("tool_calls")):
            arguments.append(calls[0]["function"]["arguments"])
            if len(arguments) == 3:
                shard.kill()
    assert json.loads("".join(arguments)) == CALLED[0]["arguments"]
    assert wait_for(lambda: server.metrics()["tgi_shard_restart_count"]) == 1
