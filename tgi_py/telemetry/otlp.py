"""Spans that go to an OpenTelemetry collector, from a thread of their own."""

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
from tgi_py.telemetry.tracing import Attributes, Span

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1.0  # the most that a silent collector can add to a shutdown
_HTTP_PORT = 4318
_HTTP_PATH = "/v1/traces"


class OtlpSpan(Span):
    def __init__(self, inner: trace.Span) -> None:
        self.inner = inner
        self.recording = inner.is_recording()
        ids = inner.get_span_context()
        self.traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"

    def set(self, attributes: Attributes) -> None:
        if self.inner.is_recording():
            self.inner.set_attributes(_known(attributes))

    def end(self, error: BaseException | None = None, *, at_ns: int | None = None) -> None:
        if not self.inner.is_recording():
            return
        if error is not None:
            kind = error.code if isinstance(error, Fault) else getattr(error, "error_type", None)
            self.inner.set_attribute("error.type", kind or type(error).__name__)
            self.inner.set_status(trace.StatusCode.ERROR)
        self.inner.end(at_ns)


class OtlpTracer:
    def __init__(self, settings: Settings, process: str) -> None:
        resource: Attributes = {
            "service.name": settings.otlp_service_name,
            "service.version": __version__,
            "process.pid": os.getpid(),
            "tgi.process": process,
        }
        self._provider = TracerProvider(resource=Resource.create(resource), shutdown_on_exit=False)
        self._exporter = _Watched(_exporter(settings.otlp_endpoint))
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("tgi_py", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def start(
        self, name: str, parent: Span | str, attributes: Attributes, at_ns: int | None, server: bool
    ) -> Span:
        context = Context()
        if isinstance(parent, OtlpSpan):
            context = trace.set_span_in_context(parent.inner, context)
        elif isinstance(parent, str):
            context = self._propagator.extract({"traceparent": parent}, context)
        kind = trace.SpanKind.SERVER if server else trace.SpanKind.INTERNAL
        return OtlpSpan(
            self._tracer.start_span(name, context, kind, _known(attributes), start_time=at_ns)
        )

    def flush(self) -> None:
        self._briefly(self._provider.force_flush)

    def close(self) -> None:
        self._briefly(self._provider.shutdown)

    def _briefly(self, export: Callable[[], object]) -> None:
        # The SDK would wait out all of the exporter's retries.
        flush = threading.Thread(target=export, daemon=True)
        flush.start()
        flush.join(0 if self._exporter.failing else FLUSH_SECONDS)


class _Watched(SpanExporter):
    """Says once that the collector is gone, where the SDK would say it at every retry."""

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


def _exporter(flag: str | None) -> SpanExporter:
    """The exporters read the other OTEL_* variables themselves, and the endpoint's if no flag."""
    address = flag or _variable("ENDPOINT")
    url = urlsplit(address if "://" in address else f"http://{address}")
    looks_http = url.path.endswith(_HTTP_PATH) or url.netloc.endswith(f":{_HTTP_PORT}")
    protocol = _variable("PROTOCOL") or ("http/protobuf" if looks_http else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as Grpc

        return Grpc(flag and url.geturl())
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as Http

        if flag or not os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            return Http(url.geturl().rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH)
        return Http()
    raise Fault(
        "otlp-protocol",
        f"Spans cannot be sent as {protocol!r}",
        "set OTEL_EXPORTER_OTLP_PROTOCOL to grpc or http/protobuf",
    )


def _variable(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general


def _known(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}
