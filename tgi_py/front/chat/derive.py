"""Finds a model's notation, by comparing what its template renders for made-up turns."""

import json
import re
from collections.abc import Container, Sequence
from os.path import commonprefix

from msgspec.structs import replace

from tgi_py.front.chat import known
from tgi_py.front.chat.notation import (
    CALL_ID,
    NAME,
    CallMarkers,
    KeyedArguments,
    Literals,
    Notation,
    Thinking,
)
from tgi_py.front.chat.probes import ARGUMENTS, CALL_IDS, QUESTION, REASONING, TEXT, TOOL, Prober
from tgi_py.front.chat.template import ChatTemplate

TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_ ]+\]")
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z|\[/?[A-Z_]*\Z")
_INDEX = re.compile(r"(?<![A-Za-z0-9])[0-9]+")
_JSON_ID = re.compile(f',\\s*"id":\\s*"{CALL_ID}"')
_KEYED = re.compile(
    "(?P<head>.*?)zqa(?P<string_open>.*?)zqfirst(?P<after_string>.*?)"
    "zqb(?P<value_open>.*?)73451(?P<after_value>.*?)"
    "zqc(?P<nested>.*?)zqd(?P<boolean>.*?)zqe.*?zqlast(?P<tail>.*)",
    re.DOTALL,
)


def find_notation(
    template: ChatTemplate, prober: Prober, added_tokens: Container[str], eos_tokens: Sequence[str]
) -> Notation:
    """The template's notation. What it does not show comes from `known`."""
    turns = _Turns(prober, eos_tokens)
    if known.HARMONY.text_opens[0] in turns.text:
        return known.HARMONY
    thinking, text_open = turns.thinking_and_text_open()
    thinking = (
        thinking
        or known.declared_thinking(template.response_template)
        or known.thinking_by_mention(template.source, added_tokens)
    )
    text_open = _without_thinking(text_open, thinking)
    derived = _derive_calls(turns, thinking, text_open) if prober.traits.writes_calls else None
    notation = (
        derived
        or known.declared_calls(template.response_template)
        or (prober.traits.lists_tools and known.calls_by_token(added_tokens))
        or known.FALLBACK
    )
    if not derived and text_open.strip():  # such calls are text, as far as the template knows
        calls = tuple(
            replace(markers, first=text_open + markers.first) for markers in notation.calls
        )
        notation = replace(notation, calls=calls)
    # Muse Spark addresses text that comes before a call to another recipient.
    before_call, found, _ = turns.render(TEXT, num_calls=1).partition(TEXT)
    other_open = _without_thinking(before_call, thinking)
    text_opens = [text_open] if text_open.strip() else [text_open, turns.space]
    if found and text_open.strip() and other_open.strip() and TOOL not in other_open:
        text_opens.append(other_open)
    return replace(
        notation,
        thinking=thinking,
        text_opens=tuple(dict.fromkeys(filter(None, text_opens))),
        text_close=turns.text_close,
    )


class _Turns:
    """Renders the assistant's part alone: after its header, and before the token that ends it."""

    def __init__(self, prober: Prober, eos_tokens: Sequence[str]) -> None:
        self._prober = prober
        self._eos_tokens = eos_tokens
        # Command R+ ends every chat with an instruction, which is no part of a turn.
        question, answered = prober.question(), prober.turn(TEXT)
        prompt = prober.prompt().rpartition(QUESTION)[2]
        self._trailer = ""
        if prompt.startswith(question) and not answered.startswith(question.rstrip()):
            # The first tag ends the user's own message.
            trailer = question[tag.end() :].lstrip() if (tag := TAG.search(question)) else ""
            self._trailer = trailer if answered.endswith(trailer) else ""
        self._prompt = prompt.replace(self._trailer, "", 1)
        samples = (prober.turn(TEXT), prober.turn(TEXT, REASONING), prober.turn(num_calls=1))
        self._header = _common_start(self._prompt, *filter(None, samples))
        # The model itself writes the space after a header such as `assistant:`.
        bare = prober.prompt(False).rpartition(QUESTION)[2]
        self.space = " " * self._header.startswith(f"{bare} ")
        if self._header.rstrip() == bare:
            self._header = bare
        self.text = self.render(TEXT)
        self.text_close = self.text.partition(TEXT)[2]

    def render(self, text: str = "", reasoning: str = "", num_calls: int = 0) -> str:
        turn = self._prober.turn(text, reasoning, num_calls).removesuffix(self._trailer)
        turn = turn[len(_common_start(self._header, turn)) :]
        for token in self._eos_tokens:
            turn = turn.partition(token)[0]
        return turn

    def thinking_and_text_open(self) -> tuple[Thinking | None, str]:
        """The markers of reasoning, if the template writes any, and what comes before text."""
        text_open = self.text.partition(TEXT)[0] if TEXT in self.text else ""
        opener, found, rest = self.render(TEXT, REASONING).partition(REASONING)
        with_text = bool(found) and TEXT in rest
        if not with_text:  # some write reasoning only in a turn with calls
            opener, found, rest = self.render("", REASONING, 1).partition(REASONING)
        if not (found and (tag := TAG.search(rest.partition(TEXT)[0]))):
            return None, text_open
        closer = rest[: tag.end()]
        text_open = text_open.rpartition(tag[0])[2]
        if with_text and (between := rest.partition(TEXT)[0]).endswith(text_open):
            closer = max(closer, between.removesuffix(text_open), key=len)
        if not opener.strip():  # the prompt opens it
            opener = self._prompt[len(self._header) :]
        if not opener.strip() and (tags := list(TAG.finditer(self._header))):
            opener = self._header[tags[-1].start() :]
        return (Thinking(opener, closer) if opener.strip() else None), text_open


def _derive_calls(turns: _Turns, thinking: Thinking | None, text_open: str) -> Notation | None:
    """None if the calls have a shape that a `Notation` cannot describe."""
    one = turns.render(num_calls=1)
    arguments = None if len(_around_json(one)) == 2 else _keyed_arguments(one)

    def around_arguments(turn: str) -> list[str]:
        for call_id in CALL_IDS:
            turn = turn.replace(call_id, CALL_ID)
        turn = turn.replace(TOOL, NAME)
        return _around_keyed(turn, arguments) if arguments else _around_json(turn)

    single, two, three = (around_arguments(turns.render(num_calls=count)) for count in (1, 2, 3))
    if len(single) != 2 or NAME not in single[0] or NAME in single[1]:
        return None
    first, last = _without_thinking(single[0], thinking), single[1]
    following = two[1] if len(two) == 3 and NAME in two[1] else ""
    lasts = [last, two[2]] if following else [last]  # DeepSeek R1's closes only several calls
    lasts += [each.removesuffix(turns.text_close) for each in lasts]

    before, *after = around_arguments(turns.render(TEXT, num_calls=1))
    after_text = before.partition(TEXT)[2] if after else ""
    if NAME not in after_text:
        starts_a_message = text_open.strip() and thinking and not TAG.match(first)
        after_text = thinking.close + first if thinking and starts_a_message else first

    calls = [
        CallMarkers(first=first, after_text=after_text, next=following, last=each)
        for each in dict.fromkeys(lasts)
    ]
    if following and len(three) == 4 and following != three[2]:  # the calls are numbered
        calls = [_substitute(markers, _INDEX, CALL_ID) for markers in calls]
    # Mistral's older templates write an id after the arguments, which the model does not.
    calls = [*(_substitute(markers, _JSON_ID, "") for markers in calls), *calls]
    is_bare_json = first.lstrip().startswith("{")
    if is_bare_json:
        calls += known.BARE_JSON_CALLS
    return Notation(
        source="from the chat template",
        calls=tuple(dict.fromkeys(calls)),
        arguments=arguments,
        lead_ins=known.JSON_LEAD_INS if is_bare_json else (),
        text_after_calls=bool(after) and TEXT in after[-1],
    )


def _around_json(turn: str) -> list[str]:
    """The text before, between and after the arguments, where those are JSON objects."""
    pieces, start = [], 0
    for match in re.finditer(r'\{\s*"zqa"', turn):
        try:
            value, end = json.JSONDecoder().raw_decode(turn, match.start())
        except ValueError:
            continue
        if value == ARGUMENTS:
            pieces.append(turn[start : match.start()])
            start = end
    return [*pieces, turn[start:]]


def _around_keyed(turn: str, arguments: KeyedArguments) -> list[str]:
    # Where strings are literals, the last one ends with a quote.
    closer = re.escape(arguments.string_close) or "['\"]"
    return re.split(f"{re.escape(arguments.key_open)}zqa.*?zqlast{closer}", turn, flags=re.DOTALL)


def _keyed_arguments(turn: str) -> KeyedArguments | None:
    found = _KEYED.fullmatch(turn)
    if not found:
        return None
    string_open, value_open = found["string_open"], found["value_open"]
    string_close = _common_start(found["after_string"], found["tail"]).rstrip()
    to_next_key = found["after_string"].removeprefix(string_close)
    key_open = _common_prefix(found["head"][::-1], to_next_key[::-1])[::-1]
    if not (string_close and value_open and found["after_value"].endswith(to_next_key)):
        return None
    literals = Literals.JSON
    if string_close in ("'", '"') and string_open == value_open + string_close:
        literals, string_open, string_close = Literals.PYTHON, "", ""
    elif f"{string_close}zqnested{string_close}" in found["nested"]:
        literals = Literals.BARE
    elif "'zqnested'" in found["nested"] or "True" in found["boolean"]:
        literals = Literals.PYTHON
    return KeyedArguments(
        key_open=key_open,
        value_open=value_open,
        value_close=found["after_value"].removesuffix(to_next_key),
        string_open=string_open,
        string_close=string_close,
        separator=to_next_key.removesuffix(key_open),
        literals=literals,
    )


def _substitute(markers: CallMarkers, pattern: re.Pattern[str], text: str) -> CallMarkers:
    fields = markers.__struct_fields__
    return CallMarkers(**{name: pattern.sub(text, getattr(markers, name)) for name in fields})


def _without_thinking(text: str, thinking: Thinking | None) -> str:
    """Drops the empty reasoning that many templates write in a turn that has none."""
    return text.rpartition(thinking.close.strip())[2] if thinking else text


def _common_start(*texts: str) -> str:
    """The longest common prefix that does not end inside a tag."""
    return _UNFINISHED_TAG.sub("", _common_prefix(*texts))


def _common_prefix(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 - these are not paths
