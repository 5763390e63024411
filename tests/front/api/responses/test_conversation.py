"""What a Responses request becomes: its messages, tools and stored items."""

import json

import pytest

from tgi_py.errors import RequestError
from tgi_py.front.api.decoding import decode
from tgi_py.front.api.history import pack_reasoning
from tgi_py.front.api.responses.conversation import resolve
from tgi_py.front.api.responses.request_types import ResponsesRequest
from tgi_py.front.api.responses.store import ResponseStore
from tgi_py.front.api.responses.tools import CallTarget, CustomInputDecoder
from tgi_py.front.chat.conversation import Call, ChatMessage

PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'
SHELL = {"type": "function", "name": "shell", "strict": False, "parameters": {"type": "object"}}


def message(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": t} for t in texts]}


def resolved(**body):
    request = decode(json.dumps({"input": "Hi"} | body).encode(), ResponsesRequest)
    return resolve(request, ResponseStore(0), payload_limit=10_000)


def test_a_request_in_the_shape_of_codexs():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    search = {"type": "function", "name": "search", "description": "Finds pages."}
    thought = [{"type": "reasoning_text", "text": "Look first."}]
    got = resolved(
        instructions="You are Codex.",
        input=[
            {
                "type": "additional_tools",
                "role": "developer",
                "tools": [{"type": "namespace", "name": "functions", "tools": [SHELL]}],
            },
            message("developer", "<permissions/>"),
            message("user", "AGENTS.md"),
            message("user", "Fix it."),
            {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
            message("assistant", "Looking.") | {"phase": "commentary"},
            {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
            {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": PATCH},
            {
                "type": "function_call",
                "call_id": "b",
                "namespace": "mcp__docs__",
                "name": "search",
                "arguments": "{}",
            },
            {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
            {
                "type": "function_call_output",
                "call_id": "b",
                "output": [{"type": "input_text", "text": "A page"}, {"type": "input_image"}],
            },
            {
                "type": "agent_message",
                "content": [
                    {"type": "input_text", "text": "Payload:"},
                    {"type": "encrypted_content", "encrypted_content": "Review it."},
                ],
            },
        ],
        tools=[
            {"type": "custom", "name": "apply_patch", "format": grammar},
            {"type": "web_search", "external_web_access": False},
            {"type": "tool_search", "execution": "client", "parameters": {}},
            {"type": "namespace", "name": "mcp__docs__", "description": "Docs.", "tools": [search]},
        ],
        reasoning={"effort": "high", "summary": "auto"},
        text={"verbosity": "low"},
        parallel_tool_calls=False,
        prompt_cache_key="thread-1",
        client_metadata={"x-codex-installation-id": "1"},
    )
    calls = (
        Call("a", "apply_patch", json.dumps({"input": PATCH}, ensure_ascii=False)),
        Call("b", "mcp__docs__search", "{}"),
    )
    unseen = "[The tool returned content of type `input_image`, which you cannot see.]"
    assert got.conversation.messages == (
        ChatMessage("system", "You are Codex.\n\n<permissions/>"),
        ChatMessage("user", "AGENTS.md\n\nFix it."),
        ChatMessage("assistant", "Looking.", "Look first.", calls),
        ChatMessage("tool", "Done", call_id="a"),
        ChatMessage("tool", f"A page\n{unseen}", call_id="b"),
        ChatMessage("user", ("Payload:", "Review it.")),
    )
    assert got.toolbox.targets == {
        "apply_patch": CallTarget("apply_patch", None, is_custom=True),
        "mcp__docs__search": CallTarget("search", "mcp__docs__", is_custom=False),
        "shell": CallTarget("shell", "functions", is_custom=False),
    }
    patch, docs, _ = got.conversation.tools
    assert "start: hunk+" in patch.parameters["properties"]["input"]["description"]
    assert docs.description == "Docs.\n\nFinds pages."
    assert [tool.type for tool in got.toolbox.served] == ["custom", "namespace"]
    assert (got.conversation.reasoning.effort, got.conversation.parallel_calls) == ("high", False)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"encrypted_content": pack_reasoning("Déjà vu")}, "Déjà vu"),
        ({"encrypted_content": "gAAAAAB", "summary": [{"type": "summary_text", "text": "S"}]}, "S"),
        ({"encrypted_content": "tgi-py:é!a"}, ""),
    ],
)
def test_reasoning_comes_back_from_wherever_the_client_kept_it(item, expected):
    items = [message("user", "Hi"), {"type": "reasoning", **item}, message("assistant", "Hello")]
    assert resolved(input=items).conversation.messages[1].reasoning == expected


def test_a_call_that_was_cut_short_and_never_run_is_left_out():
    cut = {"type": "function_call", "call_id": "a", "name": "shell", "arguments": '{"cm'}
    items = [message("user", "Hi"), cut | {"status": "incomplete"}, message("user", "Go on")]
    assert resolved(input=items).conversation.messages == (ChatMessage("user", "Hi\n\nGo on"),)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", ("required", None, True)),
        ({"type": "function", "name": "shell"}, ("required", ("shell",), False)),
        ({"type": "allowed_tools", "mode": "auto", "tools": [SHELL]}, ("auto", ("shell",), True)),
        ({"type": "allowed_tools", "tools": [{"type": "web_search"}]}, ("none", None, True)),
    ],
)
def test_tool_choice(choice, expected):
    got = resolved(tools=[SHELL], tool_choice=choice).conversation
    assert (got.tool_choice, got.allowed_tools, got.parallel_calls) == expected


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 10_001}, "input"),
        ({"input": [message("usr", "Hi")]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "x"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAAAAB"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "output": "1"}]}, "input[0].call_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [{"type": "function", "function": SHELL}]}, "tools[0].name"),
        ({"tools": [SHELL, SHELL]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [SHELL], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_field(body, field):
    with pytest.raises(RequestError) as caught:
        resolved(**body)
    assert caught.value.field == field
    assert f"`{field}`" in caught.value.message


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_a_custom_tools_input_is_decoded_wherever_it_is_cut(ensure_ascii, size):
    text = PATCH + '\\u0041 \\" \x01 🙂🙂"}'
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    decoder = CustomInputDecoder()
    pieces = [decoder.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) == text


def test_a_lone_surrogate_in_a_custom_tools_input_is_replaced():
    assert CustomInputDecoder().feed(r'{"input": "a\ud83d\u0041\ud83d"}') == "a?A?"
