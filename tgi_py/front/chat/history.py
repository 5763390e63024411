"""Rewrites a conversation's messages into those that one template takes, and loses none."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from msgspec.structs import replace

from tgi_py.front.chat.content import concatenate, images_of, joined, parts_of
from tgi_py.front.chat.conversation import Call, ChatMessage
from tgi_py.front.chat.images import with_results_images_moved
from tgi_py.front.chat.notation import Notation
from tgi_py.front.chat.probes import (
    IMAGE_PART,
    THINKING_PART,
    TemplateTraits,
    naming_call_id,
    text_parts,
    with_reasoning,
)

_ACKNOWLEDGEMENT = ChatMessage("assistant", "OK.")  # some templates refuse an empty message


def fit_to_template(
    messages: Sequence[ChatMessage], traits: TemplateTraits, notation: Notation
) -> list[ChatMessage]:
    """Messages with only the roles and calls that the template writes."""
    fitted: Iterable[ChatMessage] = messages
    if not traits.writes_calls:
        fitted = (_with_calls_as_text(message, notation) for message in fitted)
    elif not traits.writes_several_calls:
        fitted = _one_call_at_a_time(messages)
    if traits.calls_need_null_content:
        fitted = _text_before_calls(fitted)
    if traits.ids_name_the_tool:
        fitted = _with_naming_ids(fitted)
    if traits.takes_results and not traits.writes_images_in_results:
        fitted = messages = list(with_results_images_moved(fitted))
    if traits.system_needs_final_user and messages[-1].role != "user":
        traits = replace(traits, takes_system=False)
    return _with_known_roles(fitted, traits)


def to_template_message(
    message: ChatMessage, traits: TemplateTraits, notation: Notation
) -> dict[str, Any]:
    """A message in OpenAI's form."""
    text, reasoning = message.content, message.reasoning
    if message.calls and reasoning and text and not traits.takes_text_beside_reasoned_calls:
        text, reasoning = "", f"{reasoning}\n\n{joined(text)}"
    parts = parts_of(text)
    # Templates that take a user's parts often take no one else's.
    in_parts = len(parts) > 1 and traits.takes_parts and message.role == "user"
    result: dict[str, Any] = {"role": message.role, "content": joined(text)}
    if in_parts or traits.needs_parts or images_of(text):
        result["content"] = [
            text_parts(part)[0] if isinstance(part, str) else IMAGE_PART for part in parts
        ]
    if message.name:
        result["name"] = message.name
    if message.call_id:
        result["tool_call_id"] = _call_id(message.call_id, traits)
    if message.calls:
        result["tool_calls"] = [_template_call(call, traits, notation) for call in message.calls]
        if traits.calls_need_null_content:
            result["content"] = None
    if reasoning and traits.reasoning_key != THINKING_PART:
        result["reasoning_content"] = reasoning
    if reasoning and traits.reasoning_key:
        return with_reasoning(result, reasoning, traits.reasoning_key)
    return result


def _template_call(call: Call, traits: TemplateTraits, notation: Notation) -> dict[str, Any]:
    # A template for JSON prints any text. The others loop over an object.
    arguments = json.dumps(_as_object(call.arguments)) if notation.arguments else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, traits), "type": "function", "function": function}


def _call_id(call_id: str, traits: TemplateTraits) -> str:
    if not traits.needs_short_call_ids or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _as_object(arguments: str) -> dict[str, Any]:
    """Arguments as an object, even those of a call that was cut short."""
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def _with_calls_as_text(message: ChatMessage, notation: Notation) -> ChatMessage:
    if not message.calls:
        return message
    calls = notation.write_calls(
        [(call.name, _as_object(call.arguments)) for call in message.calls]
    )
    return replace(message, content=joined(message.content) + calls, calls=())


def _one_call_at_a_time(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """Splits a turn with several calls into turns with one, each followed by its result."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.calls) < 2:
            yield message
            continue
        results = []
        while index < len(messages) and messages[index].role == "tool":
            results.append(messages[index])
            index += 1
        ids = {call.id for call in message.calls}
        for call in message.calls:
            yield replace(message, calls=(call,))
            message = ChatMessage("assistant")
            # A result that names no call is taken to be in its call's place.
            own = (each for each in results if each.call_id == call.id or each.call_id not in ids)
            if result := next(own, None):
                results.remove(result)
                yield result
        yield from results


def _text_before_calls(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    for message in messages:
        if message.calls and message.content:
            yield replace(message, calls=())
            yield ChatMessage("assistant", calls=message.calls)
        else:
            yield message


def _with_naming_ids(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    new_ids: dict[str, str] = {}
    indices = count()
    for message in messages:
        calls = []
        for call in message.calls:
            new_ids[call.id] = naming_call_id(call.name, next(indices))
            calls.append(replace(call, id=new_ids[call.id]))
        call_id = new_ids.get(message.call_id, message.call_id)
        yield replace(message, calls=tuple(calls), call_id=call_id)


def _with_known_roles(messages: Iterable[ChatMessage], traits: TemplateTraits) -> list[ChatMessage]:
    """Gives the user what the template has no role for. Many insist that roles then alternate."""
    fitted: list[ChatMessage] = []
    after_rewritten = False
    for message in messages:
        content, role = concatenate("", [message.content]), message.role
        is_rewritten = False
        if role == "tool" and not traits.takes_results:
            content = concatenate(" ", ["The function returned:", content])
            role, is_rewritten = "user", True
        elif role == "system" and not (
            traits.takes_later_system if fitted else traits.takes_system
        ):
            follows_system = bool(fitted) and fitted[-1].role == "system"
            role, is_rewritten = "system" if follows_system else "user", True
        follows_result = bool(fitted) and fitted[-1].role == "tool"
        if role == "user" and follows_result and not traits.takes_user_after_result:
            fitted.append(_ACKNOWLEDGEMENT)
        if fitted and fitted[-1].role == role and (is_rewritten or after_rewritten):
            fitted[-1] = replace(
                fitted[-1], content=concatenate("\n", [fitted[-1].content, content])
            )
        else:
            fitted.append(ChatMessage(role, content) if is_rewritten else message)
        after_rewritten = is_rewritten and role == "user"
    return fitted
