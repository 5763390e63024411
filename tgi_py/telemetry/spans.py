"""The interfaces of a span and a tracer, which need no OpenTelemetry SDK."""

from collections.abc import Mapping
from typing import Any, Protocol

# Values are strings, numbers, booleans or lists of them; None is left out. Never a prompt.
Attributes = Mapping[str, Any]


class Span:
    """A tracing span. This base class records nothing; `otlp.OtlpSpan` is the one that does."""

    recording = False  # if false, callers can skip computing attributes
    traceparent = ""  # the W3C header, for a child span in another process

    def set(self, attributes: Attributes) -> None:
        pass

    def end(self, error: BaseException | None = None) -> None:
        """Ends the span; later calls do nothing.

        Only an error's type is recorded, since its message may quote a user's text.
        """


class Tracer(Protocol):
    """Creates spans and exports them. The functions of `tracing` document the methods."""

    def start(
        self, name: str, parent: Span | str, attributes: Attributes, server: bool
    ) -> Span: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...
