"""Turns the events of an assistant's turn into a response's items, and into its stream events."""

from collections.abc import Mapping

from msgspec.structs import replace

from tgi_py.front.api.history import pack_reasoning
from tgi_py.front.api.openai.reply_types import ChatLogprob
from tgi_py.front.api.responses import reply_types as types
from tgi_py.front.api.responses.reply_types import DeltaEvent, DoneEvent, ItemEvent, PartEvent
from tgi_py.front.api.responses.store import item_id
from tgi_py.front.api.responses.tools import CallTarget, CustomInputDecoder
from tgi_py.front.chat.events import CallStart


class OutputBuilder:
    """The output so far. Its last item is open, and is closed by the start of another.

    Stream events gather in `events`. They are encoded later, so an item in one is never changed.
    """

    def __init__(
        self, response_id: str, targets: Mapping[str, CallTarget], packs_reasoning: bool
    ) -> None:
        self.items: list[types.Item] = []  # the closed ones
        self.events: list[types.ResponseEvent] = []
        self._response_id = response_id
        self._targets = targets
        self._packs_reasoning = packs_reasoning
        self._open: types.Item | None = None
        self._pieces: list[str] = []  # of the open item's text, arguments or input
        self._logprobs: list[ChatLogprob] = []
        self._custom_input = CustomInputDecoder()

    def add_text(self, text: str, logprobs: list[ChatLogprob]) -> None:
        item = self._open
        if not isinstance(item, types.MessageItem):
            item = types.MessageItem("assistant", [], id=self._next_id("msg"), status="in_progress")
            self._start(item, types.OutputText(""))
        self._pieces.append(text)
        self._logprobs += logprobs
        index = len(self.items)
        self.events.append(
            DeltaEvent("response.output_text.delta", item.id, index, text, 0, logprobs)
        )

    def add_reasoning(self, text: str) -> None:
        item = self._open
        if not isinstance(item, types.ReasoningItem):
            item = types.ReasoningItem([], [], id=self._next_id("rs"), status="in_progress")
            self._start(item, types.ReasoningText(""))
        self._pieces.append(text)
        index = len(self.items)
        self.events.append(DeltaEvent("response.reasoning_text.delta", item.id, index, text, 0))

    def start_call(self, call: CallStart) -> None:
        target = self._targets.get(call.name) or CallTarget(call.name, None, is_custom=False)
        kind = types.CustomCallItem if target.is_custom else types.FunctionCallItem
        id = self._next_id("ctc" if target.is_custom else "fc")
        self._start(kind(call.id, target.name, "", target.namespace, id=id, status="in_progress"))
        self._custom_input = CustomInputDecoder()

    def add_arguments(self, text: str) -> None:
        item, index = self._open, len(self.items)
        if isinstance(item, types.FunctionCallItem):
            self._pieces.append(text)
            self.events.append(
                DeltaEvent("response.function_call_arguments.delta", item.id, index, text)
            )
        elif item and (text := self._custom_input.feed(text)):
            self._pieces.append(text)
            self.events.append(
                DeltaEvent("response.custom_tool_call_input.delta", item.id, index, text)
            )

    def close(self, status: types.ItemStatus) -> None:
        """Ends the open item, if there is one."""
        if (item := self._open) is None:
            return
        text, index, logprobs = "".join(self._pieces), len(self.items), self._logprobs
        self._open, self._pieces, self._logprobs = None, [], []
        item = replace(item, status=status)
        self.items.append(item)
        match item:
            case types.MessageItem():
                item.content = [types.OutputText(text, logprobs)]
                done = DoneEvent("response.output_text.done", item.id, index, 0, text, logprobs)
            case types.ReasoningItem():
                item.content = [types.ReasoningText(text)]
                item.encrypted_content = pack_reasoning(text) if self._packs_reasoning else None
                done = DoneEvent("response.reasoning_text.done", item.id, index, 0, text)
            case types.FunctionCallItem():
                done = DoneEvent("response.function_call_arguments.done", item.id, index)
                item.arguments, done.arguments, done.name = text, text, item.name
            case types.CustomCallItem():
                item.input = text
                done = DoneEvent("response.custom_tool_call_input.done", item.id, index, input=text)
        if isinstance(item, types.MessageItem | types.ReasoningItem):
            part = PartEvent("response.content_part.done", item.id, index, 0, item.content[0])
            self.events += (done, part, ItemEvent("response.output_item.done", index, item))
        elif status == "completed":  # Codex runs a call once it is done, even one that is cut short
            self.events += (done, ItemEvent("response.output_item.done", index, item))

    def _next_id(self, prefix: str) -> str:
        return item_id(prefix, self._response_id, len(self.items) + (self._open is not None))

    def _start(
        self, item: types.Item, part: types.OutputText | types.ReasoningText | None = None
    ) -> None:
        self.close("completed")
        self._open, index = item, len(self.items)
        self.events.append(ItemEvent("response.output_item.added", index, item))
        if part:
            self.events.append(PartEvent("response.content_part.added", item.id, index, 0, part))
