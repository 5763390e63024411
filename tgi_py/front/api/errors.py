"""The errors that only the API layer raises, and the message that a client sees for any error."""

import logging

from tgi_py.errors import InvalidRequest, RequestError

log = logging.getLogger(__name__)

_TGI_PREFIX = "Input validation error: "


class Malformed(InvalidRequest):
    """The request cannot be parsed."""

    status = 400
    error_type = "malformed_request"


class Unauthorized(RequestError):
    """The API key or admin key is missing or wrong."""

    status = 401
    error_type = "unauthorized"


class NotFound(RequestError):
    """There is no such route, model or file."""

    status = 404
    error_type = "not_found"


class ModelNotFound(NotFound):
    """`model` names neither the model nor an adapter, under --strict-model-name."""

    code = "model_not_found"


class WrongMethod(RequestError):
    """The route does not take this HTTP method."""

    status = 405
    error_type = "method_not_allowed"


class TooSlow(RequestError):
    """The client took too long to send its request, or to read the response."""

    status = 408
    error_type = "request_timeout"


class TooLarge(RequestError):
    """The body exceeds --payload-limit."""

    status = 413
    error_type = "payload_too_large"


class WrongMediaType(RequestError):
    """The body is not declared as JSON."""

    status = 415
    error_type = "unsupported_media_type"


class ToolError(InvalidRequest):
    """`tools` or `tool_choice` cannot be used as given."""

    error_type = "tool_error"


class ContextLengthExceeded(InvalidRequest):
    """A chat does not fit in the model's context. Agents shorten their history on this code."""

    code = "context_length_exceeded"


class SuffixError(InvalidRequest):
    """A completion has a `suffix`: fill-in-the-middle is not supported."""

    error_type = "suffix not supported"


class BatchTooLarge(InvalidRequest):
    """One request has too many prompts or sequences."""

    error_type = "batch size exceeded"


class Unsupported(InvalidRequest):
    """The route is for a task that this server does not perform."""

    error_type = "unsupported"


class Internal(RequestError):
    """An unexpected exception in the server."""

    status = 500
    error_type = "incomplete_generation"


def invalid(
    field: str, problem: str, kind: type[InvalidRequest] = InvalidRequest
) -> InvalidRequest:
    """An error about one field of the request. `problem` continues the sentence after its name."""
    return kind(f"`{field}` {problem}", field=field)


def required(value: str | None, field: str) -> str:
    """Returns `value`, or refuses the request if it is missing or empty."""
    if not value:
        raise invalid(field, "is required")
    return value


def to_request_error(error: Exception) -> RequestError:
    """The error to send to the client. An unexpected one is logged, and its details withheld."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return Internal("The server failed on this request; its log has the cause")


def client_message(error: RequestError) -> str:
    """The error's text for the client. Validation errors get TGI's prefix, which scripts match."""
    return (_TGI_PREFIX if error.error_type == "validation" else "") + error_text(error)


def error_text(error: RequestError) -> str:
    """The error's text, without TGI's prefix."""
    # A message may quote a caller's text, and a lone surrogate cannot be sent.
    return error.message.removeprefix(_TGI_PREFIX).encode(errors="backslashreplace").decode()
