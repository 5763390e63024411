"""The grammar of a whole turn: free reasoning, free text or a format, and constrained calls."""

from collections.abc import Callable
from functools import partial

from tgi_py.errors import InvalidRequest
from tgi_py.front.chat.argument_rules import ArgumentRules
from tgi_py.front.chat.lark import LarkBuilder
from tgi_py.front.chat.markers import MASKED_TOKEN, Trigger, closing_trigger, escape, pattern
from tgi_py.front.chat.notation import NAME, CallMarkers
from tgi_py.front.chat.plan import CallableTool, Start, TurnPlan
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.turn_grammar import (
    ANSWER,
    CALL_OPENED,
    REASONING_CLOSED,
    REASONING_OPENED,
    ThinkingBudget,
    TurnGrammar,
)

_GAP = r"/\n{1,2}/?"  # between reasoning and an answer in a format


def turn_grammar(plan: TurnPlan, budget: ThinkingBudget | None) -> Grammar | None:
    """None if the turn is free. Raises `InvalidRequest` for a strict tool."""
    if not (plan.tools or budget or (plan.answer and plan.needs_parser)):
        return plan.answer
    may_answer = plan.answer and not plan.must_call
    return TurnGrammar(
        with_calls=_TurnRules(plan).with_calls() if plan.tools or not plan.answer else "",
        with_answer=_TurnRules(plan).with_answer() if may_answer else "",
        answer=plan.answer if may_answer else None,
        budget=budget,
    ).to_grammar()


class _TurnRules:
    """Builds one of a turn's grammars."""

    def __init__(self, plan: TurnPlan) -> None:
        self._plan = plan
        self._lark = LarkBuilder(plan.controls)
        self._mask = plan.controls.mask
        self._arguments: dict[str, str] = {}

    def with_answer(self) -> str:
        """Reasoning, and then text in the request's format."""
        closer = self._lark.marker(self._mask(self._plan.notation.text_close).strip())
        body = f"{self._text_open()} @{ANSWER} {f'({closer})?' if closer else ''}"
        return self._lark.text(f"{self._reasoning(_GAP)} {body}")

    def with_calls(self) -> str:
        """Reasoning, and then calls, free text, or both."""
        plan, lark = self._plan, self._lark
        self._arguments = {tool.name: self._argument_rule(tool) for tool in plan.tools}
        all_markers = plan.notation.calls if plan.tools else ()
        options = []
        if not plan.has_free_text or (plan.notation.wraps_text and plan.start is not Start.IN_TEXT):
            for markers in all_markers:
                options.append(self._calls(markers, partial(self._first_head, markers)))
        if plan.has_free_text:
            options.append(f"{self._text_open()} {self._text_and_calls(all_markers)}")
        return lark.text(f"{self._reasoning()} ({' | '.join(options)})")

    def _first_head(self, markers: CallMarkers, name: str) -> str:
        """The head of a call that has no text before it. It rules out an answer in a format."""
        lark, head = self._lark, self._mask(" " + markers.first.lstrip())
        if self._plan.must_call or not self._plan.answer:
            return lark.marker(head, name)
        # In JSON the key decides, since the token with the colon may go on into the arguments.
        start = head.rstrip().removesuffix('":')
        if start == head.rstrip() or start.endswith(NAME):
            start = head
        opened = lark.rule(lark.marker(start, name), f'capture="{CALL_OPENED}"')
        return f"{opened} {lark.marker(head[len(start) :])}"

    def _text_and_calls(self, all_markers: tuple[CallMarkers, ...]) -> str:
        """Free text, alone or before any kind of call."""
        plan, lark = self._plan, self._lark
        triggers = list(map(plan.call_trigger, all_markers))
        # Text may not have the opener of reasoning either, or the turn would have two readings.
        reserved = "".join(trigger.core for trigger in triggers if trigger.is_token)
        if plan.thinking and (token := MASKED_TOKEN.search(self._mask(plan.thinking.open))):
            reserved += "" if plan.notation.wraps_text else token[0]
        options = [lark.free_text(reserved)]
        for markers, trigger in zip(all_markers, triggers, strict=True):
            head = partial(self._head_after_text, trigger, reserved)
            text_follows = plan.notation.text_after_calls and trigger.is_token
            options.append(self._calls(markers, head, options[0] if text_follows else ""))
        # Text may have what comes before a name, such as `{"name": "`, and then no tool's name.
        starts = dict.fromkeys(filter(None, map(_before_name, triggers)))
        false_starts = " | ".join(self._until(start, reserved) for start in starts)
        return f"{f'({false_starts})*' if starts else ''} ({' | '.join(options)})"

    def _head_after_text(self, trigger: Trigger, reserved: str, name: str) -> str:
        lark = self._lark
        if start := _before_name(trigger):
            named = lark.rule(f"/{pattern(trigger.core.removeprefix(start), name)}/", "lazy")
            text = f"{self._until(start, reserved)} {named}"
        else:
            text = lark.rule(lark.until(trigger, name, reserved))
        return f"{text} {lark.marker(trigger.rest, name)}"

    def _until(self, plain: str, reserved: str) -> str:
        return self._lark.rule(self._lark.until(Trigger("", plain, ""), without=reserved))

    def _reasoning(self, gap: str = "") -> str:
        plan, lark = self._plan, self._lark
        if not plan.thinking:
            return ""
        trigger = closing_trigger(self._mask(plan.thinking.close))
        closed = lark.rule(lark.until(trigger), f'capture="{REASONING_CLOSED}"')
        rest = f"{closed} {lark.marker(trigger.rest.rstrip())} {gap}"
        if plan.start is Start.IN_REASONING:
            return rest
        opener = " " + self._mask(plan.thinking.open).strip()
        if MASKED_TOKEN.search(opener):
            body = lark.marker(opener)
        else:  # lazy, so that it wins over free text
            body = lark.rule(f"/{pattern(opener)}/", "lazy")
        opened = lark.rule(body, f'capture="{REASONING_OPENED}"')
        return f"({opened} {rest})?"

    def _text_open(self) -> str:
        plan = self._plan
        if not plan.notation.wraps_text or plan.start is Start.IN_TEXT:
            return ""
        openers = (self._mask(opener) for opener in plan.notation.text_opens)
        return f"({' | '.join(self._lark.marker(opener, exact_end=True) for opener in openers)})"

    def _calls(self, markers: CallMarkers, head: Callable[[str], str], ending: str = "") -> str:
        """One call or more. `head` gives the first one's head, from a pattern for its name."""
        further = ""
        if markers.next and self._plan.max_calls > 1:
            further = f"{self._call(self._head(markers.next))}{{0,{self._plan.max_calls - 1}}}"
        last = self._mask(markers.last)
        closer = self._lark.marker(last.rstrip() if ending else last)
        return f"{self._call(head)} {further} {closer} {ending}"

    def _call(self, head: Callable[[str], str]) -> str:
        options = (f"{head(escape(name))} {rule}" for name, rule in self._arguments.items())
        return self._lark.rule("\n | ".join(options))

    def _head(self, marker: str) -> Callable[[str], str]:
        masked = self._mask(marker)
        return lambda name: self._lark.marker(masked, name)

    def _argument_rule(self, tool: CallableTool) -> str:
        rules = ArgumentRules(self._lark, self._plan.notation.arguments, tool.schema, tool.strict)
        if tool.strict and rules.unenforced:
            raise InvalidRequest(
                f"`tools` has the strict tool {tool.name!r}, whose `{rules.unenforced[0]}` cannot "
                "be enforced in this model's notation for arguments",
                field="tools",
            )
        return self._lark.rule(rules.start)


def _before_name(trigger: Trigger) -> str:
    """The part of a trigger before the tool's name, if free text can be cut there.

    One search for it serves every tool. A search for each tool's whole trigger is so slow that
    llguidance gives up, in the middle of an answer, at a few dozen tools.
    """
    start, found, _ = trigger.core.partition(NAME)
    start = start.rstrip()
    overlaps_itself = any(start.endswith(start[:length]) for length in range(1, len(start)))
    return start if found and not overlaps_itself else ""
