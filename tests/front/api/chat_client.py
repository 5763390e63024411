"""Asks for a chat completion with OpenAI's SDK, both whole and streamed."""

import json

import openai

from tests.front.api.scripts import ask


def completion(server, messages, **options):
    """The reply, once the stream is seen to join up to the same. `messages` may be a cue."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
    messages = ask(messages) if isinstance(messages, str) else messages
    asked = {"model": "tgi", "messages": messages, "temperature": 0, **options}
    whole = client.chat.completions.create(**asked)
    type(whole).model_validate(whole.to_dict())
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert calls_of(one) == calls_of(other)
        assert (one.message.content, one.finish_reason) == (
            other.message.content,
            other.finish_reason,
        )
        for name in ("reasoning_content", "reasoning"):
            assert getattr(one.message, name, None) == getattr(other.message, name, None)
    for name in ("completion_tokens", "completion_tokens_details"):
        assert getattr(whole.usage, name) == getattr(streamed.usage, name)
    return whole


def answer(server, messages, **options):
    [choice] = completion(server, messages, **options).choices
    return choice


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [{"name": f.name, "arguments": json.loads(f.arguments)} for f in functions]
