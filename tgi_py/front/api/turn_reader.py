"""Turns the tokens of one choice into the chat layer's events, with `End` as the last."""

from tgi_py.front.chat.events import End, Event, HeldToken, Logprobs, Text
from tgi_py.front.chat.parser import TurnParser
from tgi_py.front.engine.generation import Generation
from tgi_py.front.text.stops import StopMatcher
from tgi_py.protocol.request import FinishReason, OutputToken


class TurnReader:
    """Reads a turn that is all text. The engine has matched its stop strings."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._wants_logprobs = generation.request.logprob_options.raw_logprobs

    def read(self, tokens: list[OutputToken]) -> list[Event]:
        events: list[Event] = []
        for token in tokens:
            if self._wants_logprobs:
                events.append(Logprobs(token))
            if token.delta:
                events.append(Text(token.delta))
            elif not token.finish:
                events.append(HeldToken())
        if finish := tokens[-1].finish:
            end = self._end(finish, self._generation.stop_string)
            end.flushed_text = bool(tokens[-1].delta)
            events.append(end)
        return events

    def _end(self, finish: FinishReason, stop_string: str | None) -> End:
        generation = self._generation
        return End(
            "length"
            if finish is FinishReason.LENGTH
            else "stop_sequence"
            if stop_string
            else "stop",
            len(generation.request.prompt),
            generation.cached_tokens,
            generation.generated,
            reasoning_tokens=0,
            stop_sequence=stop_string,
        )


class ParsingTurnReader(TurnReader):
    """Reads a turn that may have reasoning and calls. Only its text can hold a stop string."""

    def __init__(self, generation: Generation, parser: TurnParser, stops: tuple[str, ...]) -> None:
        super().__init__(generation)
        self._parser = parser
        self._stops = stops
        self._stop_matcher = StopMatcher(stops, generation.request.keep_stop)
        self._num_tokens = 0

    def read(self, tokens: list[OutputToken]) -> list[Event]:
        events: list[Event] = []
        for token in tokens:
            self._num_tokens += 1
            if self._wants_logprobs:
                events.append(Logprobs(token))
            parsed = self._parser.push(token)
            events += self._cut_at_stop(parsed, token) if self._stops else parsed
            if stop_string := self._stop_matcher.matched:
                self._generation.stop_after(self._num_tokens)
                return [*events, self._end(FinishReason.STOP, stop_string)]
            if token.finish:
                return [*events, self._end(token.finish, None)]
        return events

    def _cut_at_stop(self, parsed: list[Event], token: OutputToken) -> list[Event]:
        matcher, parser = self._stop_matcher, self._parser
        may_stop = self._num_tokens > self._generation.request.sampling.min_tokens
        # As in the engine, a stop string may name a special token, which is not part of the text.
        # It must name the whole of a marker, or "|" would end gpt-oss's answer at its header.
        named = [stop for stop in self._stops if token.special and stop in token.text]
        if named and parser.is_marker(token):
            named = [stop for stop in named if stop == token.text]
        is_named = named and may_stop and parser.in_text and not token.finish
        events: list[Event] = []
        for event in parsed:
            # Any other event ends the text, so what was held back of that comes first.
            is_text = isinstance(event, Text)
            if text := matcher.feed(
                event.text if isinstance(event, Text) else "", not is_text, may_stop
            ):
                events.append(Text(text))
            if matcher.matched:
                return events
            if not is_text:
                events.append(event)
        if (token.finish or is_named) and (text := matcher.feed("", last=True)):
            events.append(Text(text))
        if is_named:
            matcher.matched = named[0]
        return events

    def _end(self, finish: FinishReason, stop_string: str | None) -> End:
        end, parser = super()._end(finish, stop_string), self._parser
        end.reasoning_tokens = parser.num_reasoning_tokens
        if parser.in_call and not stop_string:  # a stop token can cut a call short too
            end.reason = "length"
        elif parser.num_calls and end.reason == "stop":
            end.reason = "tool_calls"
        return end
