import json

import jsonschema
import openai
import pytest

from tests.front.api.scripts import ask
from tests.support.scripted import Prefer, serve_scripted
from tgi_py.front.api.openai.tools import AllowedTools, parse_tool_calls
from tgi_py.front.api.openai.types import FunctionDefinition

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
# Calls that the grammar forbids. The model prefers them, so CALLS proves that it was applied.
NOTATIONS = {
    "hermes": ["<tool_call>", '\n{"name": "get_weather", "arguments": {"unit": "K"}}'],
    "mistral": ["[TOOL_CALLS]", ' [{"name": "get_weather", "arguments": {"city": 1}}]'],
    "pythonic": ["[get_weather(", "town='Oslo')]"],
}
SCRIPTS = {
    "weather": CALL_PIECES,
    "markup": ["<img src=x ", 'onerror="document.title=1">', " is **markup**"],
    "mention": ["I could use", " get_time, but", " I will not."],
    **{name: Prefer(pieces, CALL_PIECES) for name, pieces in NOTATIONS.items()},
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    with serve_scripted(folder, SCRIPTS, special=["[TOOL_CALLS]"]) as server:
        yield server


def answer(server, messages, **options):
    """The only choice, once the stream is seen to join up to the same."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
    asked = {"model": "tgi", "messages": messages, "tools": TOOLS, "temperature": 0, **options}
    whole = client.chat.completions.create(**asked)
    type(whole).model_validate(whole.to_dict())
    with client.chat.completions.stream(**asked) as stream:
        joined = stream.until_done().current_completion_snapshot.choices[0]
    [choice] = whole.choices
    assert calls_of(joined) == calls_of(choice)
    assert joined.message.content == choice.message.content
    assert joined.finish_reason == choice.finish_reason
    return choice


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [{"name": f.name, "arguments": json.loads(f.arguments)} for f in functions]


def test_a_named_tool_is_called_with_valid_arguments(real):
    named = {"type": "function", "function": {"name": "get_weather"}}
    choice = answer(real, ask("the weather in Oslo"), tool_choice=named)
    [call] = calls_of(choice)
    assert (call["name"], choice.finish_reason) == ("get_weather", "tool_calls")
    jsonschema.validate(call["arguments"], WEATHER | {"additionalProperties": False})


def test_a_tool_with_no_parameters_by_its_bare_name(real):
    choice = answer(real, ask("hello"), tool_choice="get_time")
    assert calls_of(choice) == [{"name": "get_time", "arguments": {}}]


def test_a_schema_that_cannot_be_enforced_is_blamed_on_tools(real):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "nope"}}}}
    asked = {"messages": ask("hi"), "tools": [{"function": function}], "tool_choice": "f"}
    reply = real.post("/v1/chat/completions", asked)
    assert (reply.status, "`tools` is not valid" in reply.json["error"]) == (422, True)


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls_some_tool(real, parallel):
    choice = answer(real, ask("hello"), tool_choice="required", parallel_tool_calls=parallel)
    assert choice.finish_reason == "tool_calls"
    assert 1 <= len(calls_of(choice)) <= (8 if parallel else 1)


def test_a_tool_that_is_not_needed_leaves_plain_content(real):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    choice = answer(real, question, max_tokens=10)
    assert choice.message.content
    assert choice.message.tool_calls is None


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parallel_calls_have_ids_of_their_own(scripted, tool_choice):
    choice = answer(scripted, ask("weather"), tool_choice=tool_choice)
    assert (calls_of(choice), choice.message.content) == (CALLS, None)
    assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("notation", NOTATIONS)
def test_auto_holds_a_call_in_the_models_own_notation_to_the_grammar(scripted, notation):
    unconstrained = answer(scripted, ask(notation), tool_choice="none")
    assert unconstrained.message.content.endswith(NOTATIONS[notation][-1])
    choice = answer(scripted, ask(notation), tool_choice="auto")
    assert (calls_of(choice), choice.message.content) == (CALLS, None)
    assert choice.finish_reason == "tool_calls"


def test_auto_stops_after_one_call_unless_parallel_calls_are_allowed(scripted):
    choice = answer(scripted, ask("weather"), tool_choice="auto", parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


def test_arguments_end_at_their_own_closing_brace():
    calls = [{"name": "a", "arguments": {"b": 'Pa}r"is\\', "days": {"first": 1}}}, *CALLS]
    parsed = [call.function for call in parse_tool_calls(json.dumps(calls))]
    assert [{"name": f.name, "arguments": json.loads(f.arguments)} for f in parsed] == calls


def test_arguments_stream_in_pieces(scripted):
    asked = {"messages": ask("weather"), "tools": TOOLS, "stream": True}
    *chunks, _ = scripted.stream("/v1/chat/completions", asked)
    parts = [part for c in chunks for part in c["choices"][0]["delta"].get("tool_calls", ())]
    assert [part["function"]["arguments"] for part in parts] == [
        *('{"city": "', *CALL_PIECES[2:6], 'C"}', "{}")
    ]
    assert [part["index"] for part in parts if "id" in part] == [0, 1]


@pytest.mark.parametrize(
    ("cue", "tool_choice"), [("markup", "auto"), ("mention", "auto"), ("weather", "none")]
)
def test_other_text_stays_content(scripted, cue, tool_choice):
    choice = answer(scripted, ask(cue), tool_choice=tool_choice)
    assert (choice.message.content, calls_of(choice)) == ("".join(SCRIPTS[cue]), [])


@pytest.mark.parametrize(
    ("opening", "is_call"),
    [
        ('<tool_call>\n{"name": "get_time",', True),
        ('[TOOL_CALLS] [{"name": "get_time"', True),
        ('<|python_tag|>{"type": "function", "name": "get_time"', True),
        ("[get_time(", True),
        ('```json\n{"name": "get_time"', True),
        ("\n", None),
        ('{"name": "get_timer"', None),
        ("I could use get_time, but", False),
        ("```python\n" + "print(1)\n" * 9, False),
    ],
)
def test_a_call_is_known_in_any_notation(opening, is_call):
    assert AllowedTools([FunctionDefinition("get_time")], False, 1).is_call(opening) is is_call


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
