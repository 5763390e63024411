"""Tracing, as the rest of the server uses it.

Until `configure` finds a collector, spans cost nothing and the OpenTelemetry SDK is not imported.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tgi_py.settings import Settings
from tgi_py.telemetry.spans import Attributes, Tracer
from tgi_py.telemetry.spans import Span as Span

NO_SPAN = Span()
_current: ContextVar[Span] = ContextVar("span", default=NO_SPAN)
_tracer: Tracer | None = None


def configure(settings: Settings, process: str = "front") -> None:
    """Starts exporting, if the flag or OpenTelemetry's variables name a collector."""
    global _tracer
    variables = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    has_endpoint = settings.otlp_endpoint or any(map(os.environ.get, variables))
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if _tracer or not has_endpoint or disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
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
    """The innermost `span` block of this task, or `NO_SPAN`."""
    return _current.get()


def start(
    name: str,
    attributes: Attributes | None = None,
    *,
    parent: Span | str | None = None,
    server: bool = False,
) -> Span:
    """Begins a span, which the caller must end.

    `parent` is a span or a `traceparent`: by default the current span, and "" for a new trace.
    `server` marks the span that answers a remote call.
    """
    if _tracer is None:
        return NO_SPAN
    return _tracer.start(name, current() if parent is None else parent, attributes or {}, server)


@contextmanager
def span(
    name: str,
    attributes: Attributes | None = None,
    *,
    parent: Span | str | None = None,
    server: bool = False,
) -> Iterator[Span]:
    """A span around a block. Spans and log lines inside it, and tasks begun there, belong to it."""
    new_span = start(name, attributes, parent=parent, server=server)
    token = _current.set(new_span)
    try:
        yield new_span
    except BaseException as error:
        new_span.end(error)
        raise
    finally:
        new_span.end()
        _current.reset(token)
