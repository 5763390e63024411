"""Errors in the format of the Responses API."""

from tgi_py.errors import InvalidRequest, RequestError
from tgi_py.front.api.errors import error_text
from tgi_py.front.api.responses.reply_types import ResponseErrorDetails

NOT_STORED = (
    "names nothing that is stored. Responses are kept in one server's memory, until it needs the "
    "room (--response-store-size) or restarts: send the whole history in `input` instead"
)

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_TYPES = {424: "server_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class PreviousResponseNotFound(InvalidRequest):
    """`previous_response_id` names no stored response."""

    code = "previous_response_not_found"


def error_details(error: RequestError) -> ResponseErrorDetails:
    kind = _TYPES.get(error.status, "invalid_request_error")
    code = getattr(error, "code", None) or _CODES.get(error.status)
    return ResponseErrorDetails(error_text(error), kind, error.field, code)
