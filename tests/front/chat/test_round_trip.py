"""A turn that a template renders must parse back to its message, and fit the grammar."""

import json
import re
from os.path import commonprefix

import pytest

from tests.support.notations import (
    EOS_TOKENS,
    SHARED_DATA,
    TRL_TEMPLATES,
    model_of,
    summary,
    trl_template,
)
from tgi_py.front.chat.conversation import Call, ChatMessage, ReasoningOptions, ToolSpec
from tgi_py.front.chat.known import FALLBACK


def described(kind, **keywords):
    return {"type": kind, "description": "A value", **keywords}


PLACE = {"city": described("string"), "zip": described("string"), "floor": described("integer")}
TOOLS = (
    ToolSpec(
        "book",
        "Books a trip",
        {
            "type": "object",
            "properties": {
                "place": described(
                    "object", properties=PLACE, additionalProperties={"type": "string"}
                ),
                "code": described("string"),
                "nights": described("integer"),
                "flexible": described("boolean"),
                "guests": described("array", items={"type": "string"}),
            },
            "required": ["place", "code"],
        },
    ),
    ToolSpec(
        "book_table",
        "Books a table",
        {"type": "object", "properties": {"note": described("string"), "tip": described("number")}},
    ),
)
CALLS = [
    (
        "book",
        {
            "code": "007",
            "nights": 7,
            "flexible": True,
            "guests": ["Zoë", "李 🙂", "true"],
            "place": {"zip": "75001", "city": "Paris {1er}", "floor": -1},
        },
    ),
    ("book_table", {"tip": 2.5, "note": "42"}),
]
REASONING, TEXT = "They want a trip.\n\nSo I call book.", "Booking it, déjà 🙂"
QUESTION = ChatMessage("user", "Book my trip")


def rendered_turn(model, prompt, reasoning, text, calls, fields):
    """What the model would write for a message: the template's text, from the prompt's end."""
    past = tuple(
        Call(f"call0000{index}", name, json.dumps(arguments, ensure_ascii=False))
        for index, (name, arguments) in enumerate(calls)
    )
    message = ChatMessage("assistant", text, reasoning, past)
    whole = model.prompt(QUESTION, message, add_generation_prompt=False, **fields)
    prompt, whole = (each.rpartition(QUESTION.content)[2] for each in (prompt, whole))
    if trailer := re.search(
        r"<[^<>]+><[^<>]+>Write 'Action:'.*<\|END_OF_TURN_TOKEN\|>", prompt, re.S
    ):
        # Command R+ ends every chat with this instruction, which the model does not write.
        prompt, whole = (each.replace(trailer[0], "") for each in (prompt, whole))
    shared = re.sub(r"<[^<>]*\Z", "", commonprefix([prompt, whole]))  # noqa: RUF071
    return re.split("|".join(map(re.escape, EOS_TOKENS)), whole[len(shared) :])[0]


def check_round_trip(template, markers_are_tokens=True, step=1):
    """Checks the richest message that the template can write, and simpler ones."""
    model = model_of(template, markers_are_tokens)
    traits = model.format.traits
    calls = CALLS if traits.writes_several_calls else CALLS[:1]
    checked = 0
    for reasoning, text, calls in [  # noqa: B020
        (REASONING, TEXT, calls),
        (REASONING, "", calls),
        (REASONING, TEXT, []),
        ("", TEXT, calls),
        ("", "", calls[-1:]),
    ]:
        if text and calls and (traits.calls_need_null_content or "<|channel|>" in template):
            continue  # these write such text in a turn of its own, or as reasoning
        fields = {"tools": TOOLS, "reasoning": ReasoningOptions(enabled=bool(reasoning) or None)}
        turn = model.turn(messages=(QUESTION,), **fields)
        output = rendered_turn(model, turn.prompt.text, reasoning, text, calls, fields)
        thinking = turn.plan.thinking
        if turn.plan.start.name == "IN_REASONING" and thinking.close.strip() not in output:
            output = thinking.close + output  # the template leaves empty reasoning out
        elif not thinking and (closed := model.format.notation.thinking):
            output = output.rpartition(closed.close.strip())[2]  # the prompt has closed it
        expected = (reasoning * (REASONING in output), text * (TEXT in output), calls)
        assert turn.refused_at(output) is None, output
        for message in (turn.parse(output), *turn.parse_cut(output, step)):
            assert summary(message) == expected, output
        checked += bool(calls)
        if calls and not text and "<|content_text|>" not in output:  # Inkling's empty text
            required = model.turn(messages=(QUESTION,), tool_choice="required", **fields)
            assert required.refused_at(output) is None, output
            assert summary(required.parse(output)) == expected, output
    assert checked
    assert model.format.notation.source != FALLBACK.source


ONE_OF_EACH_SHAPE = [
    *("qwen3", "llama3_1", "mistral_medium_3_5", "deepseekv3", "gptoss", "inkling"),
    *("qwen3_5_think", "glm4moe", "deepseekv4_1_flash", "muse_spark", "gemma4_v5"),
    *("lfm2_2_5", "olmo3_instruct"),
]


@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
def test_a_template_of_each_shape(name):
    check_round_trip(trl_template(name), step=7)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "lfm2_2_5"])
def test_markers_that_are_plain_text(name):
    check_round_trip(trl_template(name), markers_are_tokens=False, step=7)


CANNOT = {
    "mistral_v2": "it gathers calls, and writes none",
    "MiroThinker": "it assigns to attributes, which only llama.cpp's Jinja allows",
}


def writing_calls(folder):
    paths = sorted(folder.glob("*.jinja"))
    return [
        pytest.param(path, id=path.stem)
        for path in paths
        if "tool_calls" in path.read_text()
        and "training" not in path.stem
        and path.stem not in CANNOT
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", writing_calls(TRL_TEMPLATES) + writing_calls(SHARED_DATA / "templates")
)
def test_every_template(path):
    check_round_trip(path.read_text())
