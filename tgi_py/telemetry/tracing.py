"""Spans. Until `configure` finds a collector they cost nothing, and no SDK is imported."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from tgi_py.settings import Settings

# Values are strings, numbers, booleans or lists of them; None is left out. Never a prompt.
Attributes = Mapping[str, Any]


class Span:
    """A span that records nothing. `telemetry.otlp` has the kind that does."""

    recording = False  # if not, do not spend time on attributes
    traceparent = ""  # W3C's header, for a child in another process

    def set(self, attributes: Attributes) -> None:
        pass

    def end(self, error: BaseException | None = None, *, at_ns: int | None = None) -> None:
        """Only the first call counts. Of an error, only its kind is kept: text may be a user's."""


class Tracer(Protocol):
    def start(
        self, name: str, parent: Span | str, attributes: Attributes, at_ns: int | None, server: bool
    ) -> Span: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


NO_SPAN = Span()
_current: ContextVar[Span] = ContextVar("span", default=NO_SPAN)
_tracer: Tracer | None = None


def configure(settings: Settings, process: str = "front") -> None:
    """Starts exporting, if the flag or OpenTelemetry's variables name a collector."""
    global _tracer
    variables = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    wanted = settings.otlp_endpoint or any(map(os.environ.get, variables))
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if _tracer or not wanted or disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return
    from tgi_py.telemetry.otlp import OtlpTracer

    _tracer = OtlpTracer(settings, process)


def flush() -> None:
    """Sends the spans that have ended, and goes on recording."""
    if _tracer:
        _tracer.flush()


def shutdown() -> None:
    """Sends the spans that are left. Call it before the process exits."""
    global _tracer
    tracer, _tracer = _tracer, None
    if tracer:
        tracer.close()


def current() -> Span:
    return _current.get()


def start(
    name: str,
    attributes: Attributes | None = None,
    *,
    parent: Span | str | None = None,
    at_ns: int | None = None,
    server: bool = False,
) -> Span:
    """Begins a span, which the caller must end.

    `parent` is a span or a `traceparent`: by default the current span, and "" for a new trace.
    `at_ns` is a past `time.time_ns()`. `server` marks the span that answers a remote call.
    """
    if _tracer is None:
        return NO_SPAN
    above = current() if parent is None else parent
    return _tracer.start(name, above, attributes or {}, at_ns, server)


@contextmanager
def span(
    name: str,
    attributes: Attributes | None = None,
    *,
    parent: Span | str | None = None,
    server: bool = False,
) -> Iterator[Span]:
    """A span around a block. Spans and log lines inside it, and tasks begun there, belong to it."""
    started = start(name, attributes, parent=parent, server=server)
    token = _current.set(started)
    try:
        yield started
    except BaseException as error:
        started.end(error)
        raise
    finally:
        started.end()
        _current.reset(token)
