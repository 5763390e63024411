"""What a request of the Messages API becomes."""

import json

import pytest

from tgi_py.errors import RequestError
from tgi_py.front.api.anthropic.conversation import to_conversation
from tgi_py.front.api.anthropic.request_types import CountTokensRequest
from tgi_py.front.api.decoding import decode
from tgi_py.front.chat.conversation import Call, ChatMessage, ReasoningOptions
from tgi_py.front.media.source import ImageSource

READ = {"name": "Read", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral", "ttl": "1h"}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def converted(**body):
    data = json.dumps({"messages": [user(text("Hi"))]} | body).encode()
    return to_conversation(decode(data, CountTokensRequest))


def test_a_request_in_the_shape_of_claude_codes():
    hit = {"type": "web_search_result", "url": "u", "title": "t", "encrypted_content": "e"}
    got = converted(
        system=[
            text("x-anthropic-billing-header: cc_version=2.1; cch=eb6c6;"),
            text("You are an agent."),
            text("Be brief."),
        ],
        messages=[
            user(text("<system-reminder/>"), text("Read both.")),
            {"role": "system", "content": "These skills are available."},
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "EmwK"},
                    {"type": "thinking", "thinking": "Two files.", "signature": "EqQB"},
                    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
                    text("Reading."),
                    {"type": "tool_use", "id": "a", "name": "Read", "input": {"path": "é.png"}},
                    {"type": "tool_use", "id": "b", "name": "Read", "input": {}},
                ],
            },
            user(
                {"type": "tool_result", "tool_use_id": "a", "content": [text("A file"), IMAGE]},
                {"type": "tool_result", "tool_use_id": "b", "content": "No path", "is_error": True},
                text("Go on."),
            ),
        ],
        tools=[READ | {"defer_loading": True}, {"type": "web_search_20250305", "name": "search"}],
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "1"},
    )
    calls = (Call("a", "Read", '{"path": "é.png"}'), Call("b", "Read", "{}"))
    unseen = "[The tool returned content of type `image`, which you cannot see.]"
    image = ImageSource("data:;base64,AAAA", "messages[3].content[0].content[1]", substitute=unseen)
    assert got.messages == (
        ChatMessage("system", "You are an agent.\nBe brief."),
        ChatMessage("user", ("<system-reminder/>", "Read both.")),
        ChatMessage("system", "These skills are available."),
        ChatMessage("assistant", "Reading.", "Two files.", calls),
        ChatMessage("tool", ("A file", image), call_id="a"),
        ChatMessage("tool", "Error: No path", call_id="b"),
        ChatMessage("user", "Go on."),
    )
    assert [tool.name for tool in got.tools] == ["Read"]
    assert got.reasoning == ReasoningOptions(enabled=True, effort="high")


def test_documents_and_search_results_are_read_as_text():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "One"}}
    result = {"type": "search_result", "title": "Page", "source": "url", "content": [text("Two")]}
    [message] = converted(messages=[user(document, result)]).messages
    assert message.content == ("Notes\nOne", "Page\nurl\nTwo")


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "any"}, ("required", None, True)),
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", None, False)),
        ({"type": "tool", "name": "Read"}, ("required", ("Read",), False)),
        ({"type": "none"}, ("none", None, True)),
    ],
)
def test_tool_choice(choice, expected):
    got = converted(tools=[READ], tool_choice=choice)
    assert (got.tool_choice, got.allowed_tools, got.parallel_calls) == expected


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"messages": [{"role": "usr", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user()]}, "messages"),
        ({"messages": [user(text("Hi"), {"type": "video"})]}, "messages[0].content[1]"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [user({"type": "tool_use", "id": "a"})]}, "messages[0].content[0]"),
        ({"messages": [user({"type": "tool_result"})]}, "messages[0].content[0].tool_use_id"),
        ({"system": [IMAGE]}, "system[0]"),
        ({"tools": [{"name": "Read"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "function", "function": READ}]}, "tools[0]"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_field(body, field):
    with pytest.raises(RequestError) as caught:
        converted(**body)
    assert caught.value.field == field
    assert f"`{field}`" in caught.value.message
