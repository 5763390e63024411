"""Tools on models whose templates know none, so that calls are in the JSON fallback."""

import json

import jsonschema
import pytest

from tests.front.api.chat_client import answer, calls_of
from tests.front.api.scripts import ask
from tests.support.scripted import Prefer, serve_scripted

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["city", "unit"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time", "description": "The time now"}},
]

CALLS = [
    {"name": "get_weather", "arguments": {"city": 'Pa}r"is\\', "unit": "C"}},
    {"name": "get_time", "arguments": {}},
]
CALL_PIECES = [
    *('[{"name": "get_', 'weather", "arguments": {"city": "', "Pa}", 'r\\"', "is\\\\"),
    *('", "unit": "', 'C"}}', ', {"name": "get_time", "arguments": {}}', "]"),
]
TIME = '{"name": "get_time", "arguments": {'
FAHRENHEIT = ': {"unit": "F", "city": "Ur"}}'
# What models write when they are asked for a JSON list.
HABITS = {
    "hermes": ["<tool_call>", "\n" + TIME, "} }", "\n</tool_call>"],
    "mistral": ["[TOOL_CALLS]", " [" + TIME, "}}]"],
    "fenced": [
        '```json\n[\n  {\n    "name": "get_time",\n    "arguments": {}',
        "\n  }\n]",
        "\n```",
    ],
    "llama": ['{"type": "function", "name": "get_time", "parameters": {}}'],
}
WORDS = {
    "markup": ["<img src=x ", 'onerror="document.title=1">', " is **markup**"],
    "mention": ["I could use", " get_time, but", " I will not."],
    "code": ["```python\n", "def get_time():\n", "    pass\n```"],
    "object": ['{"name": "Ada",', ' "arguments": {}}'],
}
SCRIPTS = {
    "weather": CALL_PIECES,
    "sentence": ["Let me look.", "\n\n", *CALL_PIECES],
    "greeting": ["<think>", "Only a greeting, so no get_time.", "</think>", "Hello!"],
    # The model prefers a unit that the schema lacks, so "F" proves that the grammar held it.
    "kelvin": Prefer(
        ['[{"name": "get_weather", "arguments": {"unit": "K"'],
        ['[{"name": "get_weather", "arguments": {"unit": "F"', ', "city": "Rome"}}]'],
    ),
    "unit": ['{"name": "get_weather", "arguments"', Prefer([': {"unit": "K"}}'], [FAHRENHEIT])],
    "format": ['{"name": ', '"Grace"}'],
    **HABITS,
    **WORDS,
}
PERSON = {
    "type": "json_schema",
    "json_schema": {"schema": {"properties": {"name": {"type": "string"}}, "required": ["name"]}},
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    with serve_scripted(folder, SCRIPTS, special=["[TOOL_CALLS]"]) as server:
        yield server


def test_a_named_tool_is_called_with_valid_arguments(real):
    named = {"type": "function", "function": {"name": "get_weather"}}
    choice = answer(real, "the weather in Oslo", tools=TOOLS, tool_choice=named)
    [call] = calls_of(choice)
    assert (call["name"], choice.finish_reason) == ("get_weather", "tool_calls")
    jsonschema.validate(call["arguments"], WEATHER | {"additionalProperties": False})


def test_a_tool_with_no_parameters_by_its_bare_name(real):
    choice = answer(real, "hello", tools=TOOLS, tool_choice="get_time")
    assert calls_of(choice) == [{"name": "get_time", "arguments": {}}]


def test_a_strict_schema_that_cannot_be_enforced_is_blamed_on_its_tool(scripted):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "f", "parameters": parameters}
    asked = {"messages": ask("mention"), "tools": [{"function": function}]}
    assert scripted.post("/v1/chat/completions", asked).status == 200
    function["strict"] = True
    reply = scripted.post("/v1/chat/completions", asked)
    assert reply.status == 422
    assert "strict tool 'f', whose `uniqueItems`" in reply.json["error"]


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls_some_tool(real, parallel):
    options = {"tool_choice": "required", "parallel_tool_calls": parallel}
    choice = answer(real, "hello", tools=TOOLS, **options)
    assert choice.finish_reason == "tool_calls"
    assert 1 <= len(calls_of(choice)) <= (8 if parallel else 1)


def test_a_tool_that_is_not_needed_leaves_plain_content(real):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    choice = answer(real, question, tools=TOOLS, max_tokens=10)
    assert choice.message.content
    assert choice.message.tool_calls is None


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parallel_calls_have_ids_of_their_own(scripted, tool_choice):
    choice = answer(scripted, "weather", tools=TOOLS, tool_choice=tool_choice)
    assert (calls_of(choice), choice.message.content) == (CALLS, None)
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_call_after_a_sentence(scripted):
    choice = answer(scripted, "sentence", tools=TOOLS)
    assert (choice.message.content, calls_of(choice)) == ("Let me look.", CALLS)


def test_a_tool_that_is_named_in_reasoning_is_not_called(scripted):
    message = answer(scripted, "greeting", tools=TOOLS).message
    assert (message.content, message.tool_calls) == ("Hello!", None)
    assert message.reasoning_content == "Only a greeting, so no get_time."


@pytest.mark.parametrize("habit", HABITS)
def test_a_call_in_the_models_own_wrapping(scripted, habit):
    choice = answer(scripted, habit, tools=TOOLS)
    assert (calls_of(choice), choice.message.content) == (CALLS[1:], None)
    assert choice.finish_reason == "tool_calls"


def test_auto_holds_a_call_to_the_schema_in_any_order_of_keys(scripted):
    free = answer(scripted, "kelvin", tools=TOOLS, tool_choice="none")
    assert free.message.content.endswith('"K"')
    [call] = calls_of(answer(scripted, "kelvin", tools=TOOLS))
    assert call["arguments"] == {"unit": "F", "city": "Rome"}


def test_auto_stops_after_one_call_unless_parallel_calls_are_allowed(scripted):
    choice = answer(scripted, "weather", tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


def test_arguments_stream_in_pieces(scripted):
    asked = {"messages": ask("weather"), "tools": TOOLS, "stream": True}
    *chunks, _ = scripted.stream("/v1/chat/completions", asked)
    parts = [part for c in chunks for part in c["choices"][0]["delta"].get("tool_calls", ())]
    assert [part["function"]["arguments"] for part in parts] == [
        *("", '{"city": "', *CALL_PIECES[2:6], 'C"}', "", "{}")
    ]
    assert [part["index"] for part in parts if "id" in part] == [0, 1]


@pytest.mark.parametrize(
    ("cue", "tool_choice"), [*((c, "auto") for c in WORDS), ("weather", "none")]
)
def test_other_text_stays_content(scripted, cue, tool_choice):
    choice = answer(scripted, cue, tools=TOOLS, tool_choice=tool_choice)
    assert (choice.message.content, calls_of(choice)) == ("".join(SCRIPTS[cue]), [])


@pytest.mark.parametrize(("cue", "content"), [("format", '{"name": "Grace"}'), ("weather", None)])
def test_tools_with_a_format_give_a_call_or_an_answer_that_fits(scripted, cue, content):
    choice = answer(scripted, cue, tools=TOOLS, response_format=PERSON)
    assert (choice.message.content, calls_of(choice)) == (content, [] if content else CALLS)


def test_a_loose_format_does_not_let_a_call_break_its_schema(scripted):
    choice = answer(scripted, "unit", tools=TOOLS, response_format={"type": "json_object"})
    assert calls_of(choice) == [{"name": "get_weather", "arguments": {"unit": "F", "city": "Ur"}}]


def test_a_stop_string_does_not_break_a_call(scripted):
    choice = answer(scripted, "sentence", tools=TOOLS, stop=["city", ".!"])
    assert (choice.message.content, calls_of(choice)) == ("Let me look.", CALLS)


def test_a_call_that_is_cut_short_says_so(scripted):
    asked = {"messages": ask("weather"), "tools": TOOLS, "max_tokens": 3}
    [choice] = scripted.post("/v1/chat/completions", asked).json["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Pa}'
    assert choice["finish_reason"] == "length"


def test_allowed_tools_limit_the_calls(scripted):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "get_weather"}}]}
    tool_choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert calls_of(answer(scripted, "kelvin", tools=TOOLS, tool_choice=tool_choice))
    assert not calls_of(answer(scripted, "llama", tools=TOOLS, tool_choice=tool_choice))


def test_the_older_functions(scripted):
    asked = {"messages": ask("weather"), "functions": [tool["function"] for tool in TOOLS]}
    [choice] = scripted.post("/v1/chat/completions", asked | {"temperature": 0}).json["choices"]
    call = choice["message"]["function_call"]
    assert {**call, "arguments": json.loads(call["arguments"])} == CALLS[0]
    assert choice["finish_reason"] == "function_call"
    asked["messages"] += [choice["message"], {"role": "function", "name": "f", "content": "Warm"}]
    text = scripted.post("/chat_tokenize", asked).json["templated_text"]
    assert text.index(json.dumps(CALLS[:1])) < text.index("returned: Warm")


def test_past_calls_reach_a_template_that_knows_no_tools(scripted):
    call = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    messages = [
        *ask("the time"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    asked = {"messages": messages, "tools": TOOLS, "tool_prompt": "Use them."}
    text = scripted.post("/chat_tokenize", asked).json["templated_text"]
    assert 'assistant\n[{"name": "get_time", "arguments": {}}]' in text
    assert text.index("returned: noon") < text.index("The time now") < text.index("Use them.")


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"role": "usr", "content": "Hello"}, "messages[1].role"),
        ({"role": "user", "contnet": "Hello"}, "messages[1].content"),
        ({"role": "assistant", "toolcalls": []}, "messages[1].content"),
        ({"role": "tool", "output": "noon"}, "messages[1].content"),
        (
            {"role": "user", "content": [{"type": "text", "txt": "Hi"}]},
            "messages[1].content[0].text",
        ),
    ],
)
def test_a_message_that_would_be_lost_is_refused(scripted, message, field):
    reply = scripted.post("/v1/chat/completions", {"messages": [*ask("mention"), message]})
    assert (reply.status, f"`{field}`" in reply.json["error"]) == (422, True)


@pytest.mark.parametrize(
    ("length", "fields", "words"),
    [
        (5000, {}, "`messages` may have at most 4095"),
        (4000, {"max_completion_tokens": 500}, "`max_completion_tokens` asks for 500 more"),
    ],
)
def test_a_chat_that_is_too_long(scripted, length, fields, words):
    asked = {"messages": [{"role": "user", "content": "a" * length}], **fields}
    error = scripted.post("/v1/chat/completions", asked, {"User-Agent": "OpenAI/"}).json["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert words in error["message"]
