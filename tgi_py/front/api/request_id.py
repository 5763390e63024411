"""The id that ties a request to its log line and its trace: the caller's `X-Request-Id`, or ours.

Each request runs in a task of its own, so the id is kept in a context variable.
"""

import secrets
import string
from contextvars import ContextVar
from urllib.parse import quote

from tgi_py.front.api.limits import MAX_REQUEST_ID_LENGTH

HEADER = "x-request-id"

_current: ContextVar[str | None] = ContextVar("request_id", default=None)


def assign(given: str) -> None:
    """Sets this task's id. Spaces and non-ASCII are escaped, so it cannot forge a log field."""
    escaped = quote(given[:MAX_REQUEST_ID_LENGTH], string.punctuation, errors="surrogateescape")
    _current.set(escaped[:MAX_REQUEST_ID_LENGTH] or secrets.token_hex(16))


def current() -> str | None:
    """None outside HTTP and gRPC, as in the library."""
    return _current.get()
