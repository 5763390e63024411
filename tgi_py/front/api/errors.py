"""The refusals that only the API makes, and the wording of every refusal."""

import logging

from tgi_py.errors import InvalidRequest, RequestError

log = logging.getLogger(__name__)


class Malformed(InvalidRequest):
    status = 400
    error_type = "malformed_request"


class Unauthorized(RequestError):
    status = 401
    error_type = "unauthorized"


class NotFound(RequestError):
    status = 404
    error_type = "not_found"


class WrongMethod(RequestError):
    status = 405
    error_type = "method_not_allowed"


class TooSlow(RequestError):
    status = 408
    error_type = "request_timeout"


class TooLarge(RequestError):
    status = 413
    error_type = "payload_too_large"


class WrongMediaType(RequestError):
    status = 415
    error_type = "unsupported_media_type"


class ToolError(InvalidRequest):
    error_type = "tool_error"


class SuffixError(InvalidRequest):
    error_type = "suffix not supported"


class BatchTooLarge(InvalidRequest):
    error_type = "batch size exceeded"


class Unsupported(InvalidRequest):
    error_type = "unsupported"


class Internal(RequestError):
    status = 500
    error_type = "incomplete_generation"


def invalid(
    field: str, problem: str, kind: type[InvalidRequest] = InvalidRequest
) -> InvalidRequest:
    return kind(f"`{field}` {problem}", field=field)


def for_caller(error: Exception) -> RequestError:
    """What the caller is told. A fault of ours is logged, and its details stay in the log."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed unexpectedly", exc_info=error)
    return Internal("The server failed on this request; its log has the cause")


def wording(error: RequestError) -> str:
    """Scripts written for TGI match on this prefix."""
    prefix = "Input validation error: " if error.error_type == "validation" else ""
    # A message may quote a caller's text, and a lone surrogate cannot be sent.
    return prefix + error.message.removeprefix(prefix).encode(errors="backslashreplace").decode()
