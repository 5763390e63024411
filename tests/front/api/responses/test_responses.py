"""`/v1/responses` with OpenAI's SDK, on a scripted model in the real shard."""

import json
import re
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.front.api.scripts import POISON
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
from tests.support.notations import trl_template
from tests.support.scripted import EOS, serve_scripted

TOOLS = [{"type": "function", "name": "get_weather", "parameters": CITY, "strict": False}]
EVENT = TypeAdapter(ResponseStreamEvent)


def client_of(server, key="secret"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(agent):
    return client_of(agent)


def without_ids(response):
    """The output as JSON. The SDK adds `parsed` fields to what it joins from a stream."""
    output = [item.to_dict(exclude_none=True, warnings=False) for item in response.output]
    for item in output:
        item.pop("parsed_arguments", None)
    return re.sub(r'"(call_)?id": "\w+"', "", json.dumps(output, sort_keys=True))


def respond(client, input, **fields):
    """The whole response, once the stream is seen to be valid and to end with the same."""
    whole = client.responses.create(model="tgi", input=input, **fields)
    Response.model_validate(whole.to_dict())
    events = list(client.responses.create(model="tgi", input=input, **fields, stream=True))
    for number, event in enumerate(events):
        assert EVENT.validate_python(event.to_dict()).sequence_number == number
    streamed = events[-1].response
    assert (without_ids(streamed), streamed.status) == (without_ids(whole), whole.status)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    for index, item in enumerate(streamed.output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        said = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert "".join(each.delta for each in deltas) == (said or item.content[0].text)
        assert {each.item_id for each in deltas} == {item.id}
    return whole


def test_reasoning_text_and_a_call(client):
    response = respond(client, "Say think", tools=[*TOOLS, {"type": "web_search"}])
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text) == (THOUGHT, PROSE)
    assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)
    assert (response.status, [tool.type for tool in response.tools]) == ("completed", ["function"])
    assert response.usage.output_tokens == len(SCRIPTS["think"]) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == len(THINKING)


def test_the_order_of_events(client):
    with client.responses.stream(model="tgi", input="Say think", tools=TOOLS) as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        assert stream.get_final_response().output_text == PROSE

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *call]
    assert [kind for kind, _ in groupby(kinds)] == [*expected, "completed"]


def test_every_way_to_send_the_history_gives_the_prompt_of_a_chat_completion(client):
    first = client.responses.create(
        model="tgi", input="Say think", tools=TOOLS, include=["reasoning.encrypted_content"]
    )
    reasoning, *rest = first.output
    call, asked = rest[-1], {"role": "user", "content": "Say think"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]

    function = {"name": call.name, "arguments": call.arguments}
    said = {"role": "assistant", "content": PROSE, "reasoning_content": THOUGHT}
    said["tool_calls"] = [{"id": call.call_id, "type": "function", "function": function}]
    expected = client.chat.completions.create(
        model="tgi",
        messages=[asked, said, {"role": "tool", "tool_call_id": call.call_id, "content": RESULT}],
        tools=[{"type": "function", "function": {"name": call.name, "parameters": CITY}}],
    ).usage.prompt_tokens
    for fields in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [asked, *first.output, result]},
        {"input": [asked, sealed, *rest, result]},
        {"input": [asked, *references, result]},
    ):
        second = client.responses.create(model="tgi", tools=TOOLS, **fields)
        assert (second.output_text, second.usage.input_tokens) == (ANSWER, expected)
        assert second.usage.input_tokens_details.cached_tokens > expected / 2
        assert client.responses.input_tokens.count(tools=TOOLS, **fields).input_tokens == expected
    forgetful = client.responses.input_tokens.count(tools=TOOLS, input=[asked, *rest, result])
    assert forgetful.input_tokens < expected


def test_a_stored_response_can_be_read_and_deleted(client):
    kept = client.responses.create(model="tgi", input="Say answer", metadata={"a": "b"})
    assert client.responses.retrieve(kept.id).to_dict() == kept.to_dict()
    client.responses.delete(kept.id)
    for gone in (kept, client.responses.create(model="tgi", input="Say answer", store=False)):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(model="tgi", input="Hi", previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "get_weather"}])
def test_a_call_can_be_forced(client, choice):
    assert respond(client, "Say forced", tools=TOOLS).output_text == "No."
    [call] = respond(client, "Say forced", tools=TOOLS, tool_choice=choice).output
    assert json.loads(call.arguments) == ARGUMENTS


def test_structured_output(client):
    class Place(BaseModel):
        city: str

    parsed = client.responses.parse(model="tgi", input="Say forced", text_format=Place)
    assert parsed.output_parsed == Place(city="Bergen")
    unique = {"type": "array", "uniqueItems": True}
    shape = {"type": "json_schema", "name": "a", "schema": unique, "strict": True}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        client.responses.create(model="tgi", input="Hi", text={"format": shape})
    assert caught.value.param == "text.format"


def test_the_effort_none_closes_the_reasoning_in_the_prompt(client):
    def count(**fields):
        return client.responses.input_tokens.count(input="Hi", **fields).input_tokens

    assert count(reasoning={"effort": "none"}) > count(reasoning={"effort": "high"}) == count()


def test_a_call_that_is_cut_short_is_never_done(client):
    asked = {"input": "Say call", "tools": TOOLS, "max_output_tokens": 5}
    response = respond(client, **asked)
    assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    events = client.responses.create(model="tgi", **asked, stream=True)
    done = [event.item.type for event in events if event.type == "response.output_item.done"]
    assert done == ["message"]


def test_logprobs_are_those_of_the_text(client):
    response = respond(client, "Say answer", top_logprobs=2)
    logprobs = response.output[0].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in logprobs] == [
        (piece, 2) for piece in SCRIPTS["answer"]
    ]


def test_errors(agent, client):
    with pytest.raises(openai.AuthenticationError) as caught:
        client_of(agent, "wrong").responses.create(model="tgi", input="Hi")
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="tgi", input="word " * 1000, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    assert f"request_id={caught.value.request_id}" in agent.log


def test_a_generation_that_fails_is_an_error_of_the_server(faked):
    with pytest.raises(openai.APIStatusError) as caught:
        client_of(faked).responses.create(model="tgi", input=f"Say{POISON}")
    assert (caught.value.status_code, caught.value.type) == (424, "server_error")
    events = list(faked.stream("/v1/responses", {"input": "Say doomed", "stream": True}))
    *_, error, failed = map(EVENT.validate_python, events)
    assert (error.type, failed.response.error.code) == ("error", "server_error")
    assert (failed.response.status, failed.response.output_text) == ("failed", "It was poison")
    with pytest.raises(openai.APIError, match="the row failed"):
        list(client_of(faked).responses.create(model="tgi", input="Say doomed", stream=True))


@pytest.mark.slow
def test_a_custom_tool_in_a_namespace_on_a_model_with_tagged_arguments(tmp_path):
    patch = '+print("é")\n-\\n'
    call = ["<tool_call>", "\n<function=files__patch>\n<parameter=input>\n+", patch[1:]]
    scripts = {"patch": [*call, "\n</parameter>\n</function>\n", "</tool_call>"]}
    template = trl_template("qwen3_5_nothink").replace("<|im_end|>", EOS)
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": []}]
    tools[0]["tools"].append({"type": "custom", "name": "patch"})
    with serve_scripted(tmp_path, scripts, template=template) as server:
        [made] = respond(client_of(server), "Say patch", tools=tools).output
    assert (made.type, made.namespace, made.name) == ("custom_tool_call", "files", "patch")
    assert made.input == patch
