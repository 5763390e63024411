"""The entry point of every request that runs the model, whatever its transport."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tgi_py.errors import RequestError
from tgi_py.front.api import budgets
from tgi_py.front.api.budgets import BodyBudget, ConnectionBudget
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import to_request_error
from tgi_py.front.api.pooling.tasks import require_task
from tgi_py.front.api.reporting import report_failure, report_success
from tgi_py.front.api.request_log import RequestLog
from tgi_py.front.engine.engine import Engine
from tgi_py.specs.pooling import TaskKind
from tgi_py.telemetry import tracing


@dataclass(frozen=True, slots=True)
class RequestHandler:
    """Opens a context for each request, and cancels its sequences when the request ends."""

    engine: Engine
    request_log: RequestLog | None = None
    wait: bool = False  # when the engine is full, a request waits instead of getting `Overloaded`
    log_level: int = logging.INFO  # of the line that each request writes
    # Shared by HTTP and gRPC.
    connections: ConnectionBudget = field(default_factory=ConnectionBudget)
    bodies: BodyBudget = field(default_factory=lambda: BodyBudget(budgets.MAX_BODY_BYTES))
    keyless_bodies: BodyBudget = field(
        default_factory=lambda: BodyBudget(budgets.MAX_KEYLESS_BODY_BYTES)
    )

    @contextmanager
    def open(
        self, route: str, traceparent: str, hub_token: str | None, generates: bool = True
    ) -> Iterator[RequestContext]:
        """An unexpected exception in the block is logged, and raised as a `RequestError`."""
        self.engine.metrics.request_count.add()
        with tracing.span(route, parent=traceparent, server=True) as span:
            context = RequestContext(self.engine, hub_token, self.request_log, self.wait)
            try:
                if generates:
                    require_task(self.engine.info.task, TaskKind.GENERATE)
                if not self.wait:
                    self.engine.check_room()
                yield context
            except BaseException as error:
                context.close(error)
                report_failure(context, route, span, error, self.log_level)
                if isinstance(error, Exception) and not isinstance(error, RequestError):
                    raise to_request_error(error) from None
                raise
            context.close()
            report_success(context, route, span, self.log_level)
