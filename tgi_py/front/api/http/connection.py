"""The HTTP connection handler, which deals with failures before a request reaches a route."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from tgi_py.errors import RequestError, Unavailable
from tgi_py.front.api import limits
from tgi_py.front.api.budgets import ConnectionBudget
from tgi_py.front.api.errors import Malformed, TooSlow, to_request_error
from tgi_py.front.api.http.messages import error_body, error_response


class Connection(web.RequestHandler):
    """An aiohttp connection with a timeout on headers, and JSON errors for malformed HTTP."""

    def __init__(self, server: web.Server, budget: ConnectionBudget) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=limits.IDLE_SECONDS,
            access_log=None,  # type: ignore[arg-type]
        )
        self._budget = budget
        self._awaits_headers = True
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return self._awaits_headers

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self._budget.add(self, transport):
            self._start_deadline()
        else:
            self._refuse(Unavailable(f"All {self._budget.limit} connections are in use"))

    def data_received(self, data: bytes) -> None:
        if self._awaits_headers and self._deadline is None:
            self._start_deadline()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.request_began()
        self._budget.remove(self)
        super().connection_lost(exc)

    def request_began(self) -> None:
        """Stops the header timeout."""
        self._awaits_headers = False
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def request_ended(self) -> None:
        """Lets the next byte received start the header timeout again."""
        self._budget.mark_used(self)
        self._awaits_headers = True

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Replaces aiohttp's, which logs and echoes the bad line. That line may hold a key."""
        error: RequestError = Malformed("The request is not valid HTTP, or a header is too long")
        if status != 400:
            error = to_request_error(exc if isinstance(exc, Exception) else TimeoutError())
        if request.writer.output_size:
            raise ConnectionError("the reply has begun")
        response = error_response(request, error)
        response.force_close()
        return response

    def log_exception(self, *args: Any, **kw: Any) -> None:
        # A broken body has already been answered. aiohttp raises again as it discards the rest.
        if not isinstance(kw.get("exc_info"), web.RequestPayloadError | HttpProcessingError):
            super().log_exception(*args, **kw)

    def _start_deadline(self) -> None:
        self._deadline = asyncio.get_running_loop().call_later(
            limits.HEADER_SECONDS, self._send_timeout
        )

    def _send_timeout(self) -> None:
        self._refuse(TooSlow(f"The headers must arrive within {limits.HEADER_SECONDS} s"))

    def _refuse(self, error: RequestError) -> None:
        status, body = HTTPStatus(error.status), msgspec.json.encode(error_body(error))
        if self.transport:
            self.transport.write(
                b"HTTP/1.1 %d %b\r\nConnection: close\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                % (status, status.phrase.encode(), len(body), body)
            )
        self.force_close()
