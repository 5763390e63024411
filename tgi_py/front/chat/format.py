"""One model's chat format: it turns a conversation into a prompt, and plans the model's turn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from tgi_py.errors import InvalidRequest
from tgi_py.front.chat.content import joined
from tgi_py.front.chat.conversation import ROLES, Conversation, ToolSpec
from tgi_py.front.chat.derive import find_notation
from tgi_py.front.chat.grammar import turn_grammar
from tgi_py.front.chat.history import fit_to_template, to_template_message
from tgi_py.front.chat.images import images_in, with_markers
from tgi_py.front.chat.known import THINK_TAGS
from tgi_py.front.chat.markers import ControlTokens
from tgi_py.front.chat.parser import TurnPatterns
from tgi_py.front.chat.plan import CallableTool, Start, TurnPlan
from tgi_py.front.chat.probes import EFFORTS, THINKING_SWITCHES, Prober
from tgi_py.front.chat.quoting import BREAK, Quoter
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.chat.tool_prompt import tool_definition, with_tool_prompt
from tgi_py.front.media.processors.base import ImageProcessor, ProcessedImage
from tgi_py.front.media.source import ImageSource
from tgi_py.front.schemas import tool_schema
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.turn_grammar import ThinkingBudget

MAX_TOOL_CALLS = 8  # in one turn
_MAX_CACHED_TURNS = 64
_MAX_GENERATION_PROMPT = 200  # characters that a template writes after the last message


@dataclass(frozen=True, slots=True)
class Prompt:
    """A rendered chat, or a plain prompt with images.

    Its `pieces` are tokenised apart: no token may span two of them.
    """

    pieces: list[str]
    start: Start
    sources: tuple[ImageSource, ...] = ()  # of its images. The text has a placeholder for each,
    images: tuple[ProcessedImage, ...] = ()  # until these are loaded and it has their tokens
    add_special_tokens: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True, slots=True)
class PreparedTurn:
    """A turn's plan, as a grammar for the shard and as patterns for the parser."""

    plan: TurnPlan
    grammar: Grammar | None
    patterns: TurnPatterns


class ChatFormat:
    """A chat template, with its notation and what it takes. Its methods may run on any thread."""

    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, processor: ImageProcessor | None = None
    ) -> None:
        """Renders a few dozen small chats. A missing or broken template fails only in `render`."""
        self.template = template
        self._tokenizer = tokenizer
        self._image_marker = processor.marker if processor else ""
        placeholder = processor.placeholder if processor else ""
        prober = Prober(template, image_placeholder=placeholder)
        self.traits = self._traits_without_tools = prober.traits
        if template.has_tool_variant:
            self._traits_without_tools = Prober(template, False, placeholder).traits
        eos_tokens = list(filter(None, map(tokenizer.token_text, tokenizer.eos_token_ids)))
        self.notation = find_notation(template, prober, tokenizer.added_tokens, eos_tokens)
        self.controls = ControlTokens(tokenizer, self.notation)
        self._quoter = Quoter(self.controls, processor.reserved if processor else ())
        # An agent sends the same tools with every request, and they take milliseconds to prepare.
        self._prepare_cached = lru_cache(_MAX_CACHED_TURNS)(self._prepare)

    def render(self, conversation: Conversation) -> Prompt:
        """Raises `InvalidRequest`."""
        self._check_roles(conversation)
        tools, notation = callable_tools(conversation), self.notation
        traits = self.traits if tools else self._traits_without_tools
        continues = _continues(conversation)
        quoted = list(map(self._quoter.message, conversation.messages))
        sources = tuple(images_in(quoted))
        if sources and not traits.writes_images:
            quoted = [with_markers(message, self._image_marker) for message in quoted]
        messages = fit_to_template(quoted, traits, notation)
        definitions = self._quoter.value(list(map(tool_definition, tools)))
        if tools:
            unlisted = () if traits.lists_tools else definitions
            messages = with_tool_prompt(messages, conversation, unlisted, notation)
        text = self.template.render(
            [to_template_message(message, traits, notation) for message in messages],
            tools=definitions if traits.lists_tools else None,
            variables=self._variables(conversation),
            add_generation_prompt=conversation.add_generation_prompt is not False,
            continue_final_message=continues,
            arguments_as_text=traits.arguments_as_text,
        )
        last = joined(messages[-1].content)
        start = self._start_in(last) if continues else self._start_after(text, last)
        return Prompt(text.split(BREAK), start, sources)

    def prepare(
        self, conversation: Conversation, prompt: Prompt, answer: Grammar | None
    ) -> PreparedTurn:
        """The turn after `prompt`, whose text must fit `answer`. Raises `InvalidRequest`."""
        tools, budget = callable_tools(conversation), conversation.reasoning.budget
        if _wants_thinking(conversation) is False and not self.traits.has_thinking_switch:
            budget = 0 if self.notation.thinking else None  # the only way left to switch it off
        return self._prepare_cached(
            prompt.start,
            msgspec.json.encode(tools),
            conversation.tool_choice == "required",
            MAX_TOOL_CALLS if conversation.parallel_calls else 1,
            answer,
            budget,
        )

    def _prepare(
        self,
        start: Start,
        tools_json: bytes,
        must_call: bool,
        max_calls: int,
        answer: Grammar | None,
        num_thinking_tokens: int | None,
    ) -> PreparedTurn:
        tools = tuple(
            CallableTool(
                tool.name, tool_schema(tool.name, tool.parameters, strict=tool.strict), tool.strict
            )
            for tool in msgspec.json.decode(tools_json, type=list[ToolSpec])
        )
        thinking = self.notation.thinking
        if tools and not (thinking or must_call or answer):
            thinking = THINK_TAGS  # many fine-tunes think, with a template that does not say so
        if start is Start.MAY_THINK and not thinking:
            start = Start.AT_ANSWER
        plan = TurnPlan(
            notation=self.notation,
            controls=self.controls,
            start=start,
            thinking=thinking if start in (Start.MAY_THINK, Start.IN_REASONING) else None,
            tools=tools,
            must_call=must_call,
            max_calls=max_calls,
            answer=answer,
        )
        budget = None
        if plan.thinking and num_thinking_tokens is not None:
            closing = tuple(self._tokenizer.encode_continuation(plan.thinking.close.rstrip()))
            budget = ThinkingBudget(num_thinking_tokens, closing, start is Start.IN_REASONING)
        return PreparedTurn(plan, turn_grammar(plan, budget), TurnPatterns(plan))

    def _check_roles(self, conversation: Conversation) -> None:
        """A template would drop a message whose role it does not know, or print it as it is."""
        source = self.template.source
        for index, message in enumerate(conversation.messages):
            role = message.role
            if role not in ROLES and not _has_role(source, role):
                field = f"{conversation.field_names.messages}[{index}].role"
                raise InvalidRequest(
                    f"`{field}` must be system, developer, user, assistant or tool. "
                    f"Given: {role[:64]!r}",
                    field=field,
                )

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """The template's variables. The caller's own win over those that its options imply."""
        options, given = conversation.reasoning, conversation.template_kwargs
        variables: dict[str, Any] = {}
        if (wants_thinking := _wants_thinking(conversation)) is not None:
            variables = dict.fromkeys(THINKING_SWITCHES, wants_thinking)
        if options.effort and (effort := _nearest_effort(options.effort, self.traits.efforts)):
            variables["reasoning_effort"] = effort
        if options.budget is not None:
            variables["thinking_budget"] = options.budget
        return variables | given

    def _start_after(self, prompt: str, last_content: str) -> Start:
        """Whether the generation prompt opens reasoning, or closes it. No message's text counts."""
        thinking = self.notation.thinking
        if not thinking:
            return Start.MAY_THINK
        opener, closer, ending = thinking.open.strip(), thinking.close.strip(), prompt.rstrip()
        last_words = last_content.strip()[-32:]
        _, found, added = prompt[-_MAX_GENERATION_PROMPT:].rpartition(last_words or "\0")
        added = added if found else ""
        if ending.endswith(opener) and not last_words.endswith(ending[-32:]):
            return Start.IN_REASONING
        if opener in added.rpartition(closer)[2]:
            return Start.IN_REASONING
        # Where text is wrapped, the closer may be no more than the header of every message.
        is_closed = ending.endswith(closer) or closer in added
        if is_closed and (opener in added or not self.notation.wraps_text):
            return Start.AT_ANSWER
        return Start.MAY_THINK

    def _start_in(self, continued: str) -> Start:
        thinking = self.notation.thinking
        is_open = (
            thinking
            and continued.lstrip().startswith(thinking.open.strip())
            and thinking.close.strip() not in continued
        )
        return Start.IN_REASONING if is_open else Start.IN_TEXT


def callable_tools(conversation: Conversation) -> Sequence[ToolSpec]:
    """The tools that the model sees, and may call."""
    if conversation.tool_choice == "none":
        return ()
    allowed = conversation.allowed_tools
    return [tool for tool in conversation.tools if allowed is None or tool.name in allowed]


def _has_role(template_source: str, role: str) -> bool:
    """Whether a template compares a role with this one."""
    if role not in template_source:  # so that a caller's huge role is not compiled and cached
        return False
    pattern = rf"role\W*(==|in\b[^%]*?)\s*['\"]{re.escape(role)}['\"]"
    return bool(re.search(pattern, template_source))


def _continues(conversation: Conversation) -> bool:
    """Whether the model continues the final message, rather than starting its own."""
    last, asked = conversation.messages[-1], conversation.continue_final_message
    if asked and conversation.add_generation_prompt:
        raise InvalidRequest(
            "`continue_final_message` and `add_generation_prompt` cannot both be true",
            field="continue_final_message",
        )
    if asked and last.calls:
        raise InvalidRequest(
            "`continue_final_message` cannot continue a message that has tool calls",
            field="continue_final_message",
        )
    if asked is None and conversation.add_generation_prompt is None:
        return last.role == "assistant" and not last.calls
    return bool(asked)


def _wants_thinking(conversation: Conversation) -> bool | None:
    """None leaves it to the template."""
    for switch in THINKING_SWITCHES:
        if isinstance(given := conversation.template_kwargs.get(switch), bool):
            return given
    options = conversation.reasoning
    if options.enabled is None and options.effort:
        return options.effort != "none"
    return options.enabled


def _nearest_effort(effort: str, accepted: Sequence[str]) -> str | None:
    """The closest effort that the template takes, and the higher of two that are as close."""
    if effort not in EFFORTS or effort in accepted:
        return effort
    candidates = [each for each in reversed(accepted) if each != "none"]
    return min(
        candidates, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=None
    )
