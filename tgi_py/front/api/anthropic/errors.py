"""Errors in the format of the Messages API."""

from tgi_py.errors import InvalidRequest, RequestError
from tgi_py.front.api import request_id
from tgi_py.front.api.anthropic.reply_types import (
    AnthropicError,
    AnthropicErrorDetails,
    UnsupportedFields,
)
from tgi_py.front.api.errors import error_text

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ThreadUnsupported(InvalidRequest):
    """The request wants the server to hold its history, and the next would bring only new turns."""

    code = "thread_unsupported_request"


def error_body(error: RequestError) -> AnthropicError:
    message = error_text(error)
    if getattr(error, "code", None) == "context_length_exceeded":
        # Claude Code compacts its history when it reads these words.
        message = f"prompt is too long: {message}"
    details = AnthropicErrorDetails(_TYPES.get(error.status, "invalid_request_error"), message)
    if isinstance(error, ThreadUnsupported):
        details.details = UnsupportedFields(error.code, ["thread"])
    return AnthropicError(details, request_id.current())
