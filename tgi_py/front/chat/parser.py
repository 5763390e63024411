"""Parses a turn's tokens into events, as they come."""

import secrets
from collections.abc import Iterable

from tgi_py.front.chat.argument_reader import ArgumentReader
from tgi_py.front.chat.events import CallArguments, CallStart, Event, Reasoning, Text
from tgi_py.front.chat.markers import (
    END,
    OTHER_SPECIAL,
    SPACE,
    any_name,
    closing_trigger,
    escape,
    one_of,
    pattern,
)
from tgi_py.front.chat.notation import NAME
from tgi_py.front.chat.plan import Start, TurnPlan
from tgi_py.front.chat.scanner import Pattern, Reader, Scanner, compiled
from tgi_py.protocol.request import FinishReason, OutputToken

_WHITESPACE = compiled(r"\s*(?=\S)")
_TRAILING_WHITESPACE = r"\s{0,16}"
_NOT_IN_A_NAME = rf"(?=[^\w.:/{END}-])"


class TurnPatterns:
    """A plan's markers as compiled patterns. With many tools, compiling takes milliseconds."""

    def __init__(self, plan: TurnPlan) -> None:
        self.plan = plan
        notation, mask = plan.notation, plan.controls.mask
        self._name = f"(?P<name>{any_name([tool.name for tool in plan.tools])})"

        if thinking := plan.thinking:
            closer = closing_trigger(mask(thinking.close))
            self.reasoning_open = compiled(pattern(" " + mask(thinking.open).strip()))
            self.reasoning_close = compiled(
                f"{_TRAILING_WHITESPACE}(?:{pattern(closer.lead.strip())})?{pattern(closer.core)}"
            )
            self.after_reasoning = compiled(pattern(closer.rest.rstrip()))

        openers = [mask(opener) for opener in notation.text_opens]
        if notation.wraps_text:
            opener = one_of(pattern(each, exact_end=True) for each in openers)
            self.text_open = compiled(rf"\s*{opener}")
        else:  # only the whitespace that a template puts before the text
            opener = one_of(map(escape, openers))
            self.text_open = compiled(rf"{opener}?+\n*+(?=.)" if thinking or openers else "")

        # What the template writes after any text is not part of it.
        text_ends = [escape(mask(notation.text_close)) + END] if notation.text_close else []
        if plan.tools:
            triggers = list(map(plan.call_trigger, notation.calls))
            self.first_call = self._heads(
                " " + mask(each.first).lstrip() for each in notation.calls
            )
            self.call_after_text = self._heads(each.core + each.rest for each in triggers)
            self.next_call = self._heads(mask(each.next) for each in notation.calls if each.next)
            self.last_call = compiled(one_of(pattern(mask(each.last)) for each in notation.calls))
            leads = [*map(escape, notation.lead_ins), *(pattern(each.lead) for each in triggers)]
            cores = one_of(pattern(each.core, self._name) for each in triggers)
            if plan.has_free_text:
                text_ends.append(f"{_TRAILING_WHITESPACE}{one_of(leads)}?{SPACE}(?={cores})")
        self.text_close = compiled(one_of(text_ends)) if text_ends else None

    def _heads(self, markers: Iterable[str]) -> Pattern:
        """Matches any of the masked heads, up to the arguments."""
        heads = [
            pattern(marker.rstrip(), self._name) + _NOT_IN_A_NAME * marker.rstrip().endswith(NAME)
            for marker in markers
        ]
        return compiled(one_of(heads or ["(?!)"]))


class TurnParser:
    """The parser of one choice. Its events do not depend on where tokens end."""

    def __init__(self, patterns: TurnPatterns) -> None:
        self._patterns = patterns
        self._plan = plan = patterns.plan
        self._unmask = plan.controls.unmask
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._reader = self._turn()
        self._num_tokens = 0
        self.num_reasoning_tokens = 0  # with the markers
        self.num_calls = 0
        self.in_text = False
        self.in_call = False  # a call has started, and its arguments are not complete

    def push(self, token: OutputToken) -> list[Event]:
        """The events that one more token completes. The last token gives all that are left."""
        if token.finish is FinishReason.EOS:
            return self.feed(token.delta, last=True)
        text = self._plan.controls.mask_by_id.get(token.id)
        self._num_tokens += 1
        return self.feed(
            text or (OTHER_SPECIAL if token.special else token.delta), bool(token.finish)
        )

    def is_marker(self, token: OutputToken) -> bool:
        return token.id in self._plan.controls.mask_by_id

    def feed(self, masked_text: str, last: bool = False) -> list[Event]:
        scanner = self._scanner
        scanner.text += masked_text
        next(self._reader, None)
        if last:
            scanner.text, scanner.ended = scanner.text + END, True
            next(self._reader, None)
        events, self._events = self._events, []
        return events

    def _turn(self) -> Reader[None]:
        plan, patterns, scanner = self._plan, self._patterns, self._scanner
        thinks = plan.start is Start.IN_REASONING or (
            plan.start is Start.MAY_THINK and (yield from scanner.take(patterns.reasoning_open))
        )
        if thinks:
            yield from scanner.take(_WHITESPACE)
            yield from scanner.until(patterns.reasoning_close, self._emit_reasoning)
            self.num_reasoning_tokens = self._num_tokens
            yield from scanner.take(patterns.after_reasoning)

        head = (yield from scanner.take(patterns.first_call)) if plan.tools else None
        if not head:
            if plan.must_call:  # the turn was cut short in the call's head
                return
            # Whitespace that opens an answer in a format belongs to it.
            has_opener = thinks or plan.notation.wraps_text or not plan.answer
            if has_opener and plan.start is not Start.IN_TEXT:
                yield from scanner.take(patterns.text_open)
            self.in_text = True
            if (
                not (yield from scanner.until(patterns.text_close, self._emit_text))
                or not plan.tools
            ):
                return
            self.in_text = False
            head = yield from scanner.take(patterns.call_after_text)

        arguments = ArgumentReader(scanner, plan.controls, plan.notation.arguments, self._emit_json)
        schemas = {tool.name: tool.schema for tool in plan.tools}
        while head:
            call_id = secrets.token_hex(5)[:9]  # Mistral's templates accept only ids of length 9
            self._events.append(CallStart(self.num_calls, call_id, head["name"]))
            self.num_calls += 1
            self.in_call = True
            if not (yield from arguments.read(schemas[head["name"]])):
                return
            self.in_call = False
            head = yield from scanner.take(patterns.next_call)
        if plan.notation.text_after_calls and (yield from scanner.take(patterns.last_call)):
            yield from scanner.until(None, self._emit_text)

    def _emit_text(self, masked: str) -> None:
        if text := self._unmask(masked):
            self._events.append(Text(text))

    def _emit_reasoning(self, masked: str) -> None:
        self.num_reasoning_tokens = self._num_tokens
        if text := self._unmask(masked):
            self._events.append(Reasoning(text))

    def _emit_json(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], CallArguments):
            last.text += text
        elif text:
            self._events.append(CallArguments(self.num_calls - 1, text))
