"""A scripted model with Qwen3's template, which thinks, calls tools and reads their results."""

from tests.support.notations import trl_template
from tests.support.scripted import EOS, Prefer, write_scripted

THOUGHT, PROSE, ANSWER = "I need the weather.", "Let me look.", "It is 21 °C."
ARGUMENTS = {"city": "Tromsø"}
RESULT = "21 °C. Say answer"  # a tool's result, which cues the next turn
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

THINKING = ["<think>", "\nI need", " the weather.\n", "</think>"]
_CALL = [
    *("<tool_call>", '\n{"name": "get_weather", "arguments": {"city": "Tr', "oms", 'ø"}}\n'),
    "</tool_call>",
]
_PROSE_AND_CALL = ["Let me", " look.\n", *_CALL]
_CITY_AS_JSON = ['{"city": "Ber', 'gen"}']
SCRIPTS = {
    "think": [*THINKING, "\n\n", *_PROSE_AND_CALL],
    "call": _PROSE_AND_CALL,
    "answer": ["It is", " 21 °", "C."],
    # It would rather not, so only a grammar gets these out of it.
    "forced": Prefer(["No."], _CALL, _CITY_AS_JSON),
}


def write(folder):
    template = trl_template("qwen3").replace("<|im_end|>", EOS)
    return write_scripted(folder, SCRIPTS, template=template)
