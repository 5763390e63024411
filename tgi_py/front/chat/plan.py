"""What one turn may contain. The grammar and the parser are both made from it, so they agree."""

from dataclasses import dataclass
from enum import Enum, auto

from tgi_py.front.chat.markers import ControlTokens, Trigger, call_trigger
from tgi_py.front.chat.notation import CallMarkers, Notation, Thinking
from tgi_py.front.schemas import Schema
from tgi_py.protocol.request import Grammar


class Start(Enum):
    """Where in the turn the prompt ends."""

    MAY_THINK = auto()
    IN_REASONING = auto()
    AT_ANSWER = auto()
    IN_TEXT = auto()  # the model continues a message


@dataclass(frozen=True, slots=True)
class CallableTool:
    """A tool that may be called in this turn. `schema` comes from `front.schemas`."""

    name: str
    schema: Schema
    strict: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnPlan:
    """One request's turn, in one model's notation."""

    notation: Notation
    controls: ControlTokens
    start: Start
    thinking: Thinking | None = None  # set if `start` allows reasoning
    tools: tuple[CallableTool, ...] = ()
    must_call: bool = False
    max_calls: int = 1
    answer: Grammar | None = None  # the format of the text

    @property
    def has_free_text(self) -> bool:
        return not (self.must_call or self.answer)

    @property
    def needs_parser(self) -> bool:
        """Whether the output may hold anything but the text of the answer."""
        wraps_text = self.notation.wraps_text and self.start is not Start.IN_TEXT
        return bool(self.tools or self.thinking or wraps_text)

    def call_trigger(self, markers: CallMarkers) -> Trigger:
        """What ends free text and starts a call."""
        mask = self.controls.mask
        return call_trigger(mask(markers.after_text), mask(self.notation.text_close))
