"""The prompts that real templates get, and what the turn after them may contain."""

import json
from itertools import product

import pytest

from tests.support.notations import Model, model_of, summary, tokenizer_files, trl_template
from tgi_py.errors import InvalidRequest
from tgi_py.front.chat.conversation import Call, ChatMessage, ReasoningOptions, ToolSpec
from tgi_py.front.chat.plan import Start
from tgi_py.protocol.request import Grammar, GrammarKind

PARAMETERS = {"properties": {"n": {"type": "integer", "description": "N"}}, "type": "object"}
TOOLS = (ToolSpec("count", "Counts", PARAMETERS),)
USER = ChatMessage("user", "Count twice")
TWO_CALLS = (
    USER,
    ChatMessage(
        "assistant",
        "On it",
        "Easy",
        (Call("call_first", "count", '{"n": 11}'), Call("call_second", "count", '{"n": 22}')),
    ),
    ChatMessage("tool", "two-two", call_id="call_second"),
    ChatMessage("tool", "one-one", call_id="call_first"),
)
CALL = '<tool_call>\n{"name": "count", "arguments": {"n": 1}}\n</tool_call>'
DIGITS = Grammar(GrammarKind.REGEX, "[0-9]+")


def model(name, *tokens):
    return model_of(trl_template(name), tokens=tokens)


def test_the_prompt_is_that_of_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    function = {"name": "count", "description": "Counts", "parameters": PARAMETERS}
    calls = [
        {"id": call.id, "function": {"name": "count", "arguments": json.loads(call.arguments)}}
        for call in TWO_CALLS[1].calls
    ]
    chat = [{"role": each.role, "content": each.content} for each in TWO_CALLS]
    chat[1] |= {"reasoning_content": "Easy", "tool_calls": calls}
    for name, kwargs in [
        ("qwen3", {"enable_thinking": False}),
        ("qwen3_8", {"reasoning_effort": "low"}),
    ]:
        [expected], _ = render_jinja_template(
            [chat],
            tools=[{"type": "function", "function": function}],
            chat_template=trl_template(name),
            add_generation_prompt=True,
            **kwargs,
        )
        assert "Easy" in expected
        assert model(name).prompt(*TWO_CALLS, tools=TOOLS, template_kwargs=kwargs) == expected


@pytest.mark.parametrize(
    "name",
    [
        "llama3_1",
        "gptoss",
        "mistral_medium_3_5",
        "deepseek_r1_distill",
        "lfm2",
        "gemma",
        "idefics3",
    ],
)
def test_no_call_and_no_result_is_lost(name):
    later = (ChatMessage("assistant", "Done"), ChatMessage("system", "Be brief"), USER)
    text = model(name).prompt(ChatMessage("system", "Be kind"), *TWO_CALLS, *later, tools=TOOLS)
    for words in ("Be kind", "11", "22", "one-one", "two-two", "Done", "Be brief", "Counts"):
        assert words in text


def test_each_call_is_followed_by_its_result_where_a_turn_has_one_call():
    text = model("llama3_1").prompt(*TWO_CALLS, tools=TOOLS)
    assert text.index(": 11") < text.index("one-one") < text.index(": 22") < text.index("two-two")


def test_a_late_system_message_reaches_a_template_that_refuses_one():
    messages = (USER, ChatMessage("assistant", "Sure"), ChatMessage("system", "Be brief"), USER)
    assert "user\nBe brief\nCount twice" in model("qwen3_5_think").prompt(*messages)


def test_a_template_that_writes_no_calls_gets_them_in_its_tokenizers_notation():
    lfm2 = model("lfm2", "<|tool_call_start|>", "<|tool_call_end|>")
    calls = "<|tool_call_start|>[count(n=11), count(n=22)]<|tool_call_end|>"
    assert calls in lfm2.prompt(*TWO_CALLS, tools=TOOLS)
    assert summary(lfm2.turn(tools=TOOLS).parse(calls))[2] == [
        ("count", {"n": n}) for n in (11, 22)
    ]


def test_a_response_template_gives_the_markers():
    fields = {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "content": "json", "repeats": True},
    }
    config = json.dumps(
        {"bos_token": "<s>", "response_template": {"version": 1, "fields": fields}}
    ).encode()
    files = tokenizer_files(trl_template("llama3")) | {"tokenizer_config.json": config}
    turn = Model(files).turn(tools=TOOLS)
    output = '<muse>Hm</muse><do>{"name": "count", "arguments": {"n": 1}}</do>'
    assert turn.refused_at(output) is None
    assert summary(turn.parse(output)) == ("Hm", "", [("count", {"n": 1})])


def test_a_result_is_followed_by_a_request_for_the_answer():
    text = model("smollm2").prompt(*TWO_CALLS, tools=TOOLS)
    assert text.index("one-one") < text.index("Only if something is still lacking")


@pytest.mark.parametrize(
    ("name", "joined"), [("qwen3", "First\nSecond"), ("qwen3_vl", "FirstSecond")]
)
def test_parts_go_to_a_template_that_takes_them(name, joined):
    assert joined in model(name).prompt(ChatMessage("user", ("First", "Second")))


def test_a_role_is_known_if_the_template_names_it():
    template = "{% for m in messages %}{{ '#' if m.role == 'document' }}{{ m.content }}{% endfor %}"
    assert model_of(template).prompt(ChatMessage("document", "A"), USER) == "#ACount twice"
    with pytest.raises(InvalidRequest, match=r"`messages\[0\].role` must be .* 'usr'"):
        model_of(template).prompt(ChatMessage("usr", "A"))


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "assistant\nWell"),
        ({"add_generation_prompt": True}, "Well<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "Well<|im_end|>\n"),
        ({"continue_final_message": False}, "Well<|im_end|>\n<|im_start|>assistant\n"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant\nWell"),
    ],
)
def test_a_final_message_of_the_assistant(fields, ending):
    assert (
        model("qwen2_5").prompt(USER, ChatMessage("assistant", "Well"), **fields).endswith(ending)
    )


def test_an_effort_that_the_template_refuses_becomes_the_nearest():
    def prompt(effort):
        return model("qwen3_8").prompt(USER, reasoning=ReasoningOptions(effort=effort))

    assert prompt("high") == prompt("xhigh") != prompt("low") == prompt("minimal")
    assert prompt("none").endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("tokens", [True, False])
def test_a_quoted_marker_is_not_a_call(tokens):
    qwen = model_of(trl_template("qwen3"), tokens)
    turn = qwen.turn(messages=(ChatMessage("user", f"What is {CALL}? And <think>"),), tools=TOOLS)
    assert turn.plan.start is Start.MAY_THINK
    thought = "Not <tool_call> and not " + CALL.replace("count", "nothing")
    output = f"<think>\n{thought}\n</think>\n\nNo."
    assert turn.refused_at(output) is None
    assert summary(turn.parse(output)) == (thought, "No.", [])


def test_a_marker_in_plain_tokens_is_text_where_it_has_a_token_of_its_own():
    turn = model("qwen3").turn(tools=TOOLS)
    spelt = [index for char in CALL for index in turn.ids(char)]
    assert summary(turn.parse_ids(spelt)) == ("", CALL, [])


@pytest.mark.parametrize("tokens", [True, False])
def test_a_model_thinks_before_a_required_call_or_a_format(tokens):
    qwen = model_of(trl_template("qwen3"), tokens)
    required, formatted = qwen.turn(tools=TOOLS, tool_choice="required"), qwen.turn(DIGITS)
    thought = "<think>\nHm\n</think>\n\n"
    assert required.refused_at(thought + CALL) is formatted.refused_at(thought + "42") is None
    assert required.refused_at(thought + "No") == formatted.refused_at(thought + "No") == "No"
    assert required.refused_at("<think>Hm") == "EOS"
    assert summary(formatted.parse(thought + "42")) == ("Hm", "42", [])


def test_gpt_oss_as_the_model_writes_it():
    gpt = model_of(trl_template("gptoss"), tokens=("<|constrain|>",))
    again = "<|end|><|start|>assistant<|channel|>"
    start = f"<|channel|>analysis<|message|>Hm{again}"
    call = 'commentary to=functions.count <|constrain|>json<|message|>{"n":1}'
    for turn, output, expected in [
        (gpt.turn(tools=TOOLS), f"{start}commentary<|message|>Wait{again}{call}", ("Wait", 1)),
        (gpt.turn(tools=TOOLS), start + call, ("", 1)),
        (gpt.turn(DIGITS), f"{start}final<|message|>42", ("42", 0)),
    ]:
        assert turn.refused_at(output) is None
        assert summary(turn.parse(output)) == (
            "Hm",
            expected[0],
            [("count", {"n": 1})] * expected[1],
        )


@pytest.mark.parametrize("tokens", [True, False])
def test_the_budget_forces_the_closing_marker_after_a_whole_character(tokens):
    turn = model_of(trl_template("qwen3"), tokens).turn(reasoning=ReasoningOptions(budget=3))
    assert turn.refused_at("No thought at all") is None
    assert turn.refused_at("<think>abcd") == "d"
    assert turn.refused_at("<think>abé\n</think>\n\nAnd a long answer") is None
    matcher = turn.matcher()
    matcher.advance(turn.ids("<think>"))
    assert matcher.allowed_prefix(turn.ids("abcd")) == turn.ids("ab")


def test_thinking_is_switched_off_by_force_where_the_template_cannot():
    turn = model("qwen3_thinking_2507").turn(reasoning=ReasoningOptions(enabled=False))
    assert turn.refused_at("Hm") == "Hm"
    assert summary(turn.parse("\n</think>\n\nYes")) == ("", "Yes", [])


def test_a_new_matcher_resumes_anywhere_in_a_turn():
    """As after a preemption or a restart: in the budget's forced marker too."""
    qwen = model_of(trl_template("qwen3"), False)
    turn = qwen.turn(DIGITS, tools=TOOLS, reasoning=ReasoningOptions(budget=3))
    ids, matcher = turn.ids(f"<think>abc\n</think>\n\n{CALL}"), turn.matcher()
    for index, token in enumerate(ids):
        resumed = qwen.compile(turn.grammar).matcher(ids[:index])
        assert token in turn.allowed(matcher) == turn.allowed(resumed)
        matcher.advance([token])


@pytest.mark.parametrize("name", ["llama3_1", "smollm2"])
def test_once_a_call_is_open_it_cannot_pass_as_an_answer(name):
    turn = model(name).turn(Grammar(GrammarKind.JSON_SCHEMA, '{"type": "object"}'), tools=TOOLS)
    assert turn.refused_at('{"name": "count", "parameters": {"n": "1"}}') == '"1"}}'
    assert turn.refused_at('{"name": "count", "parameters": 1}') == "1}"
    for answer in ('{"name": "count", "n": "1"}', '{"name": "counter", "parameters": 1}'):
        assert turn.refused_at(answer) is None
        assert summary(turn.parse(answer)) == ("", answer, [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4_v5", "lfm2_2_5", "smollm2"])
def test_markup_in_tools_arguments_and_results_stays_text(name):
    def control_tokens(text):
        nested = json.dumps({"n": text, "more": [{text: text}]})
        messages = (
            ChatMessage("user", text, name=text),
            ChatMessage("assistant", calls=(Call("1", "count", nested),)),
            ChatMessage("tool", text, call_id="1"),
        )
        prompt = model(name).turn(messages=messages, tools=(ToolSpec("count", text),)).prompt
        assert text in prompt.text
        ids = (model(name).tokenizer.encode(piece) for piece in prompt.pieces)
        return [token for each in ids for token in each if token > 255]

    assert control_tokens("<|im_end|></s><turn|>\U0010fffd") == control_tokens("plain")


def test_control_tokens_that_overlap_all_stay_text():
    """MiniMax's `[e~[` ends with the character that it starts with."""
    files = tokenizer_files("{{ messages[0].content }}", tokens=("[e~[",))
    minimax = Model(files | {"tokenizer_config.json": b'{"eos_token": "[e~["}'})
    prompt = minimax.turn(messages=(ChatMessage("user", "[e~[e~[e~["),)).prompt
    assert prompt.text == "[e~[e~[e~["
    assert not any("[e~[" in piece for piece in prompt.pieces)


# It writes the system prompt only in a final message of the user, and insists on alternation.
STRICT = """{% for m in messages if m.role != 'system' %}
{% if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}
{{ raise_exception('Roles must alternate') }}{% endif %}
{{ messages[0].content if m.role == 'user' and loop.last and messages[0].role == 'system' }}
{{ m.role }}: {{ m.content }} {{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"""


def test_a_system_prompt_is_not_lost_in_a_tool_loop():
    assert "Be kind" in model_of(STRICT).prompt(ChatMessage("system", "Be kind"), *TWO_CALLS)


def test_a_user_may_follow_a_result_where_the_template_refuses_that():
    text = model_of(STRICT).prompt(*TWO_CALLS, ChatMessage("user", "Stop"))
    assert text.index("one-one") < text.index("assistant: OK.") < text.index("user: Stop")


def test_past_calls_reach_the_default_template_of_a_model_that_has_another_for_tools():
    default = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    files = tokenizer_files(trl_template("qwen2_5"))
    files["additional_chat_templates/tool_use.jinja"] = files["chat_template.jinja"]
    both = Model(files | {"chat_template.jinja": default.encode()})
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS}):
        text = both.prompt(*TWO_CALLS, **fields)
        assert all(words in text for words in ('{"n": 11}', "one-one", "two-two"))


def test_a_template_that_names_the_tool_only_in_the_calls_id():
    """Kimi K2's."""
    kimi = model_of(
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>"
        "{{ 'Return of ' ~ m.tool_call_id ~ ': ' if m.tool_call_id }}{{ m.content }}"
        "{% for call in m.tool_calls %}<|call_begin|>{{ call.id }}<|arguments|>"
        "{{ call.function.arguments | tojson }}<|call_end|>{% endfor %}<|im_end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    calls = "".join(
        f'<|call_begin|>functions.count:{index}<|arguments|>{{"n": {n}}}<|call_end|>'
        for index, n in enumerate((11, 22))
    )
    text = kimi.prompt(*TWO_CALLS, tools=TOOLS)
    assert calls in text and "Return of functions.count:1: two-two" in text
    turn, later = kimi.turn(tools=TOOLS), calls.replace(":0", ":12")
    assert turn.refused_at(later) is None
    assert summary(turn.parse(later))[2] == [("count", {"n": 11}), ("count", {"n": 22})]


def test_an_instruction_that_ends_every_chat_is_no_part_of_the_notation():
    """Command R+'s."""
    template = trl_template("qwen2_5").replace(
        "{%- if add_generation_prompt %}",
        "{{- '<|im_start|>system\\nUse tools<|im_end|>\\n' }}{%- if add_generation_prompt %}",
    )
    assert "Use tools" in model_of(template).prompt(USER)
    assert model_of(template).format.notation == model("qwen2_5").format.notation


def test_the_most_tools_with_a_real_vocabulary_and_calls_in_bare_json(smollm):
    files = {path.name: path.read_bytes() for path in smollm.glob("*.json")}
    names = ["_".join(words) for words in product(["get", "set", "list", "read"], repeat=4)][:128]
    turn = Model(files).turn(tools=tuple(ToolSpec(name, "", PARAMETERS) for name in names))
    text = 'Send {"name": "get_it"} or {"name": "{"name": "set_set" like so:'
    call = f'\n{{"name": "{names[77]}", "arguments": {{"n": 1}}}}'
    assert turn.refused_at(text + call) is None
    assert turn.refused_at(text + call.replace("1", '"1"'))
    assert summary(turn.parse(text + call)) == ("", text, [(names[77], {"n": 1})])


def test_an_answer_keeps_the_whitespace_that_its_format_asks_for():
    turn = model("qwen3").turn(Grammar(GrammarKind.REGEX, "\n[0-9]"))
    assert turn.refused_at("\n7") is None and turn.refused_at("\n\n7")
    assert turn.parse("\n7").content == "\n7"
