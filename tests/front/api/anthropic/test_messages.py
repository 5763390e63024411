"""`/v1/messages` with Anthropic's SDK, on a scripted model in the real shard."""

from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.front.api.scripts import ask
from tests.support.agent_model import (
    ANSWER,
    ARGUMENTS,
    CITY,
    PROSE,
    RESULT,
    SCRIPTS,
    THINKING,
    THOUGHT,
)

TOOLS = [{"name": "get_weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
THINK = {"type": "enabled", "budget_tokens": 50}
EVENT = TypeAdapter(RawMessageStreamEvent)


def client_of(server, **key):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **key)


@pytest.fixture
def client(agent):
    return client_of(agent, api_key="secret")


def blocks(message):
    keys = {"type", "text", "thinking", "signature", "name", "input"}
    return [block.model_dump(include=keys, warnings=False) for block in message.content]


def create(client, messages, **fields):
    """The whole message, once the stream is seen to join up to the same."""
    messages = ask(messages) if isinstance(messages, str) else messages
    asked = {"model": "claude", "max_tokens": 99, "messages": messages, **fields}
    whole = client.messages.create(**asked)
    Message.model_validate(whole.to_dict())
    with client.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    assert (blocks(streamed), streamed.stop_reason) == (blocks(whole), whole.stop_reason)
    assert (prompt_tokens(streamed), streamed.usage.output_tokens) == (
        prompt_tokens(whole),
        whole.usage.output_tokens,
    )
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_thinking_text_and_a_call(client):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    message = create(client, "think", tools=[*TOOLS, hosted], thinking=THINK)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, PROSE, "tool_use")
    assert (call.name, call.input) == ("get_weather", ARGUMENTS)
    assert message.usage.output_tokens == len(SCRIPTS["think"]) + 1
    assert message.usage.output_tokens_details.thinking_tokens == len(THINKING)


def test_the_order_of_events(client):
    asked = {"messages": ask("think"), "tools": TOOLS, "thinking": THINK}
    events = client.messages.create(model="claude", max_tokens=99, stream=True, **asked)
    valid = [EVENT.validate_python(event.to_dict()) for event in events]
    kinds = [each.delta.type if each.type == "content_block_delta" else each.type for each in valid]
    start, stop = "content_block_start", "content_block_stop"
    assert [kind for kind, _ in groupby(kinds)] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop, start, "input_json_delta", stop),
        *("message_delta", "message_stop"),
    ]


def test_thinking_is_taken_back_even_if_it_was_omitted(client):
    def second_turn(thinking, first_block=0):
        options = {"tools": TOOLS, "thinking": thinking}
        first = create(client, "think", **options)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": RESULT}
        said = {"role": "assistant", "content": first.content[first_block:]}
        history = [*ask("think"), said, {"role": "user", "content": [result]}]
        second = create(client, history, **options)
        assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")
        counted = client.messages.count_tokens(model="claude", messages=history, **options)
        assert counted.input_tokens == prompt_tokens(second)
        return first.content[0].thinking, counted.input_tokens

    _, length = second_turn(THINK)
    assert second_turn(THINK | {"display": "omitted"}) == ("", length)
    assert second_turn(THINK, first_block=1)[1] < length


def test_a_thread_is_refused_so_that_the_tool_runner_sends_the_whole_history(client):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return RESULT

    question = ask("call, " + "with many more words " * 9)
    asked = {"model": "claude", "max_tokens": 99, "messages": question}
    first, second = client.beta.messages.tool_runner(**asked, tools=[get_weather])
    assert (second.content[0].text, prompt_tokens(second) > prompt_tokens(first)) == (ANSWER, True)
    with pytest.raises(anthropic.BadRequestError, match="`thread` is not supported"):
        client.beta.messages.create(**asked, thread={"type": "create"})


def test_the_budget_ends_the_thinking(client):
    message = create(client, "think", tools=TOOLS, thinking=THINK | {"budget_tokens": 1})
    assert (message.content[0].thinking, message.content[-1].input) == ("I need", ARGUMENTS)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "get_weather"}])
def test_a_call_can_be_forced(client, choice):
    assert create(client, "forced", tools=TOOLS).content[0].text == "No."
    [call] = create(client, "forced", tools=TOOLS, tool_choice=choice).content
    assert call.input == ARGUMENTS


def test_structured_output(client):
    class Place(BaseModel):
        city: str

    asked = {"model": "claude", "max_tokens": 99, "messages": ask("forced")}
    assert client.messages.parse(**asked, output_format=Place).parsed_output == Place(city="Bergen")
    shape = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format.*uniqueItems"):
        client.messages.create(**asked, output_config={"format": shape})


def test_why_a_message_stops(client):
    stopped = create(client, "answer", stop_sequences=["21"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("It is ", "21")
    assert stopped.stop_reason == "stop_sequence"
    assert create(client, "answer", max_tokens=1).stop_reason == "max_tokens"
    cut = client.messages.create(model="claude", max_tokens=5, messages=ask("call"), tools=TOOLS)
    assert ([block.type for block in cut.content], cut.stop_reason) == (["text"], "max_tokens")


def test_a_last_message_of_the_assistant_is_continued(client):
    message = create(client, [*ask("nothing"), {"role": "assistant", "content": "It is"}])
    assert message.content[0].text == ANSWER.removeprefix("It is")


def test_keys_and_errors(agent, client):
    assert create(client_of(agent, auth_token="secret"), "answer").content[0].text == ANSWER
    with pytest.raises(anthropic.AuthenticationError) as caught:
        create(client_of(agent, api_key="wrong"), "answer")
    assert caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(client, "word " * 1000)
    assert caught.value.body["error"]["message"].startswith("prompt is too long")
    assert caught.value.request_id == caught.value.body["request_id"]
    assert f"request_id={caught.value.request_id}" in agent.log


def test_a_stream_that_fails_ends_with_an_error(faked):
    client, texts = client_of(faked, api_key="-"), []
    with (
        pytest.raises(anthropic.APIStatusError, match="api_error"),
        client.messages.stream(model="claude", max_tokens=9, messages=ask("doomed")) as stream,
    ):
        texts += stream.text_stream
    assert "".join(texts) == "It was poison"


def test_only_an_edit_that_would_change_the_history_gets_a_warning(agent, client):
    def send(edit):
        extra = {"context_management": {"edits": [edit]}, "metadata": {"user_id": "me"}}
        messages = [{"role": "user", "content": "Hi"}]
        client.messages.create(model="tgi", max_tokens=1, messages=messages, extra_body=extra)

    send({"type": "clear_thinking_20251015", "keep": "all"})
    assert "context_management" not in agent.log and "'metadata'" not in agent.log
    for _ in range(2):
        send({"type": "clear_tool_uses_20250919"})
    assert agent.log.count("`context_management` has no effect") == 1
