"""Exports spans to an OpenTelemetry collector, from a background thread."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tgi_py import __version__
from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.telemetry.spans import Attributes, Span

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_SECONDS = 1.0  # the most that an unresponsive collector can delay a shutdown
_HTTP_PORT = 4318
_HTTP_PATH = "/v1/traces"


class OtlpSpan(Span):
    """A span that records, by wrapping one of the OpenTelemetry SDK."""

    def __init__(self, inner: trace.Span) -> None:
        self.inner = inner
        self.recording = inner.is_recording()
        context = inner.get_span_context()
        self.traceparent = (
            f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
        )

    def set(self, attributes: Attributes) -> None:
        if self.inner.is_recording():
            self.inner.set_attributes(_without_none(attributes))

    def end(self, error: BaseException | None = None) -> None:
        if not self.inner.is_recording():
            return
        if error is not None:
            kind = error.code if isinstance(error, Fault) else getattr(error, "error_type", None)
            self.inner.set_attribute("error.type", kind or type(error).__name__)
            self.inner.set_status(trace.StatusCode.ERROR)
        self.inner.end()


class OtlpTracer:
    """The `Tracer` that exports batches of spans over OTLP."""

    def __init__(self, settings: Settings, process: str) -> None:
        resource: Attributes = {
            "service.name": settings.otlp_service_name,
            "service.version": __version__,
            "process.pid": os.getpid(),
            "tgi.process": process,
        }
        self._provider = TracerProvider(resource=Resource.create(resource), shutdown_on_exit=False)
        self._exporter = _WarnOnceExporter(_exporter(settings.otlp_endpoint))
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("tgi_py", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, parent: Span | str, attributes: Attributes, server: bool) -> Span:
        context = Context()
        if isinstance(parent, OtlpSpan):
            context = trace.set_span_in_context(parent.inner, context)
        elif isinstance(parent, str):
            context = self._propagator.extract({"traceparent": parent}, context)
        kind = trace.SpanKind.SERVER if server else trace.SpanKind.INTERNAL
        return OtlpSpan(self._tracer.start_span(name, context, kind, _without_none(attributes)))

    def flush(self) -> None:
        self._run_with_timeout(self._provider.force_flush)

    def close(self) -> None:
        self._run_with_timeout(self._provider.shutdown)

    def _run_with_timeout(self, export: Callable[[], object]) -> None:
        # On a thread that can be abandoned, since the SDK waits for all of the exporter's retries.
        flush = threading.Thread(target=export, daemon=True)
        flush.start()
        flush.join(0 if self._exporter.failing else _FLUSH_TIMEOUT_SECONDS)


class _WarnOnceExporter(SpanExporter):
    """Wraps an exporter to log once that the collector is down, where the SDK logs each retry."""

    def __init__(self, inner: SpanExporter) -> None:
        self._inner = inner
        self.failing = False
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._inner.export(spans)
        failed = result is not SpanExportResult.SUCCESS
        if failed and not self.failing:
            log.warning("The OTLP collector takes no spans: they are dropped until it does")
        self.failing = failed
        return result

    def shutdown(self) -> None:
        self._inner.shutdown()


def _exporter(endpoint_flag: str | None) -> SpanExporter:
    """The gRPC or HTTP exporter, by OTEL_EXPORTER_OTLP_PROTOCOL or the form of the endpoint.

    It reads the other OTEL_* variables itself, and also the endpoint if there is no flag.
    """
    address = endpoint_flag or _otlp_variable("ENDPOINT")
    url = urlsplit(address if "://" in address else f"http://{address}")
    looks_http = url.path.endswith(_HTTP_PATH) or url.netloc.endswith(f":{_HTTP_PORT}")
    protocol = _otlp_variable("PROTOCOL") or ("http/protobuf" if looks_http else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as Grpc

        return Grpc(endpoint_flag and url.geturl())
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as Http

        if endpoint_flag or not os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            return Http(url.geturl().rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH)
        return Http()
    raise Fault(
        "otlp-protocol",
        f"Spans cannot be sent as {protocol!r}",
        "set OTEL_EXPORTER_OTLP_PROTOCOL to grpc or http/protobuf",
    )


def _otlp_variable(name: str) -> str:
    """An OTLP exporter's variable; the one for traces overrides the general one."""
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general


def _without_none(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}
