"""A scripted reasoning model with Qwen3.5's template, whose prompt opens the reasoning."""

import pytest

from tests.front.api.chat_client import answer, calls_of, completion
from tests.front.api.scripts import ask
from tests.support.notations import trl_template
from tests.support.scripted import EOS, serve_scripted

PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "offset": {"type": "integer"}},
    "required": ["path"],
}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
CALL = [{"name": "read", "arguments": {"offset": 7, "path": "007"}}]
# A piece has one successor, so all scripts go on alike after `</think>`: by the grammar's leave.
AFTER_THINKING = [
    *("</think>", "\n\n", "Reading", " it.", " \n", "<tool_call>", "\n<function=read>\n"),
    *("<parameter=offset>\n7\n</parameter>\n", "<parameter=path>\n00", "7\n</para"),
    *("meter>\n</function>\n", "</tool_call>"),
]
SCRIPTS = {
    "call": ["First", " I", " think", " a", " lot.\n", *AFTER_THINKING],
    "plain": ["No", " thought."],
}
THOUGHT = "First I think a lot."
DIGIT = {"response_format": {"type": "regex", "value": "Reading it\\."}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template = trl_template("qwen3_5_think").replace("<|im_end|>", EOS)
    folder = tmp_path_factory.mktemp("thinker")
    with serve_scripted(folder, SCRIPTS, "--speculate", 3, template=template) as server:
        yield server


def test_the_log_says_what_was_found(thinker):
    assert "<function=NAME> <parameter=KEY> VALUE </parameter>" in thinker.log
    assert "Reasoning: <think> ... </think>" in thinker.log


def test_reasoning_text_and_a_call(thinker):
    reply = completion(thinker, "call", tools=TOOLS)
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.reasoning) == (THOUGHT, THOUGHT)
    assert (choice.message.content, calls_of(choice)) == ("Reading it.", CALL)
    assert choice.finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 6
    assert reply.usage.completion_tokens == len(SCRIPTS["call"]) + 1


def test_a_released_mode_leaves_reasoning_inline_unless_it_is_asked_for(thinker):
    inline = answer(thinker, "call").message
    assert inline.content == "".join(SCRIPTS["call"])
    assert "reasoning_content" not in inline.to_dict()
    apart = answer(thinker, "call", reasoning_effort="low").message
    assert (apart.reasoning_content, apart.content) == (THOUGHT, "".join(AFTER_THINKING[2:]))


def test_a_format_waits_for_the_reasoning(thinker):
    message = answer(thinker, "call", extra_body=DIGIT).message
    assert (message.reasoning_content, message.content) == (THOUGHT, "Reading it.")


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_switched_off(thinker, fields):
    asked = {"messages": ask("plain"), **fields}
    assert "<think>\n\n</think>\n\n" in thinker.post("/chat_tokenize", asked).json["templated_text"]
    message = answer(thinker, "plain", extra_body=fields).message
    assert (message.content, "reasoning" in message.to_dict()) == ("No thought.", False)


@pytest.mark.parametrize(("budget", "thought"), [(0, None), (3, "First I think"), (99, THOUGHT)])
def test_the_budget_ends_the_reasoning(thinker, budget, thought):
    choice = answer(thinker, "call", tools=TOOLS, extra_body={"thinking_token_budget": budget})
    assert (getattr(choice.message, "reasoning", None), calls_of(choice)) == (thought, CALL)


def test_a_stop_string_ends_the_text_but_not_the_reasoning(thinker):
    reply = completion(thinker, "call", tools=TOOLS, stop=["think", "g i"])
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, "Readin")
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("stop", 9)


def test_reasoning_that_is_cut_short(thinker):
    reply = completion(thinker, "call", reasoning_effort="high", max_tokens=2)
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.finish_reason) == ("First I", "length")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2


def test_reasoning_can_be_hidden_and_every_token_has_a_logprob(thinker):
    options = {"tools": TOOLS, "logprobs": True, "extra_body": {"include_reasoning": False}}
    choice = answer(thinker, "call", **options)
    assert "reasoning" not in choice.message.to_dict()
    assert [entry.token for entry in choice.logprobs.content] == SCRIPTS["call"]


def test_a_users_control_token_is_tokenised_as_text(thinker):
    asked = {"messages": [{"role": "user", "content": f"é {EOS} <tool_call>!"}], "max_tokens": 1}
    reply = thinker.post("/chat_tokenize", asked).json
    text, tokens = reply["templated_text"].encode(), reply["tokenize_response"]
    assert f"é {EOS} <tool_call>!{EOS}".encode() in text
    assert [token["text"] for token in tokens if len(token["text"]) > 2] == [EOS]
    assert all(text[t["start"] : t["stop"]].decode() == t["text"] for t in tokens)
    usage = thinker.post("/v1/chat/completions", asked).json["usage"]
    assert usage["prompt_tokens"] == len(tokens)
