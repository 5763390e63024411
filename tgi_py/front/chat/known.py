"""The notations that no template reveals, and those that a `response_template` declares."""

from collections.abc import Container, Mapping
from typing import Any

from tgi_py.front.chat.notation import (
    NAME,
    CallMarkers,
    KeyedArguments,
    Literals,
    Notation,
    Thinking,
)

THINK_TAGS = Thinking("<think>", "</think>")
# For a template that writes no reasoning back, though its model thinks.
_THINKING = (
    THINK_TAGS,
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
)

_CALL = f'{{"name": "{NAME}", "arguments": '


def _markers(first: str, next: str = "", last: str = "") -> CallMarkers:
    return CallMarkers(first=first, after_text=first, next=next, last=last)


def _json_list(opener: str) -> CallMarkers:
    return _markers(f"{opener}[{_CALL}", f"}}, {_CALL}", "}]")


def _json_between(opener: str, closer: str) -> CallMarkers:
    return _markers(f"{opener}\n{_CALL}", f"}}\n{closer}\n{opener}\n{_CALL}", f"}}\n{closer}")


# A model that is asked for a bare JSON call often writes one of these instead.
BARE_JSON_CALLS = (
    _markers(_CALL, last="}"),
    _markers(f'{{"name": "{NAME}", "parameters": ', last="}"),
    _markers(f'{{"type": "function", "name": "{NAME}", "parameters": ', last="}"),
)
JSON_LEAD_INS = ("```json", "```", "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")

FALLBACK = Notation(
    source="the JSON fallback", calls=(_json_list(""), *BARE_JSON_CALLS), lead_ins=JSON_LEAD_INS
)

_NEXT_MESSAGE = "<|end|><|start|>assistant"
# gpt-oss. Its template writes a call's header in an order that the model itself rarely uses.
HARMONY = Notation(
    source="gpt-oss's channels",
    thinking=Thinking("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    text_opens=tuple(
        f"<|channel|>{header}<|message|>"
        # When its answer is JSON, the model often says so in the header.
        for header in (
            *("final", "commentary", "final json"),
            *("final <|constrain|>json", "final <|constrain|>JSON"),
        )
    ),
    calls=tuple(
        CallMarkers(first=header, after_text=_NEXT_MESSAGE + header)
        for content_type in (" <|constrain|>json", " json", "")
        for header in (
            f"<|channel|>commentary to=functions.{NAME}{content_type}<|message|>",
            f" to=functions.{NAME}<|channel|>commentary{content_type}<|message|>",
        )
    ),
)

# For a template that lists tools but writes no calls, by a token that gives the notation away.
_BY_TOKEN = {
    "<|tool_call_start|>": Notation(  # LFM2
        source="the tokenizer's markers",
        calls=(_markers(f"<|tool_call_start|>[{NAME}(", f"), {NAME}(", ")]<|tool_call_end|>"),),
        arguments=KeyedArguments(value_open="=", separator=", ", literals=Literals.PYTHON),
    ),
    "<|tool_call|>": Notation(  # Granite 3
        source="the tokenizer's markers", calls=(_json_list("<|tool_call|>"),)
    ),
    "<tool_call>": Notation(
        source="the tokenizer's markers", calls=(_json_between("<tool_call>", "</tool_call>"),)
    ),
}


def calls_by_token(added_tokens: Container[str]) -> Notation | None:
    return next((notation for token, notation in _BY_TOKEN.items() if token in added_tokens), None)


def thinking_by_mention(template_source: str, added_tokens: Container[str]) -> Thinking | None:
    """The usual markers of reasoning, if the template or the tokenizer has them."""
    for thinking in _THINKING:
        if thinking.close in added_tokens or any(
            marker in template_source for marker in (thinking.open, thinking.close)
        ):
            return thinking
    return None


def declared_thinking(response_template: object) -> Thinking | None:
    """The markers of reasoning in transformers' `response_template`."""
    for name in ("thinking", "reasoning_content", "reasoning"):
        if region := _region(response_template, name):
            return Thinking(region["open"], region["close"])
    return None


def declared_calls(response_template: object) -> Notation | None:
    """The calls of a `response_template`, if each is a JSON object between two markers."""
    region = _region(response_template, "tool_calls")
    if not region or region.get("content") != "json":
        return None
    markers = _json_between(region["open"].strip(), region["close"].strip())
    return Notation(source="the response_template", calls=(markers,))


def _region(response_template: object, name: str) -> Mapping[str, Any] | None:
    """A field that lies between two plain markers. One that has patterns gives no grammar."""
    fields = response_template.get("fields") if isinstance(response_template, dict) else None
    field = fields.get(name) if isinstance(fields, dict) else None
    if isinstance(field, dict) and all(
        isinstance(field.get(key), str) and field[key].strip() for key in ("open", "close")
    ):
        return field
    return None
