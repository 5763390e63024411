"""Reads JSON request bodies, and writes JSON responses and errors."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from tgi_py.errors import Overloaded, RequestError, Unavailable
from tgi_py.front.api import limits
from tgi_py.front.api.anthropic import errors as anthropic_errors
from tgi_py.front.api.budgets import BodyBudget
from tgi_py.front.api.decoding import decode_body
from tgi_py.front.api.errors import (
    Malformed,
    TooLarge,
    TooSlow,
    Unauthorized,
    WrongMediaType,
    client_message,
)
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http.large_json import encode_in_slices
from tgi_py.front.api.keys import Caller
from tgi_py.front.api.openai import errors as openai_errors
from tgi_py.front.api.responses.errors import error_details
from tgi_py.front.api.responses.reply_types import ResponseError
from tgi_py.front.api.types import ErrorResponse
from tgi_py.front.engine.engine import Engine
from tgi_py.system.offload import check_keyless_allowance, keyless, offload

T = TypeVar("T")

REQUEST_HANDLER = web.AppKey("request_handler", RequestHandler)
ANTHROPIC_VERSION = "anthropic-version"  # the header that all of Anthropic's clients send
_MAX_INLINE_ITEMS = 10_000  # about a millisecond of encoding


def engine_of(request: web.Request) -> Engine:
    return request.app[REQUEST_HANDLER].engine


def caller_of(request: web.Request) -> Caller:
    settings, headers = engine_of(request).settings, request.headers
    return Caller(settings, headers.get(hdrs.AUTHORIZATION, ""), headers.get("x-api-key", ""))


async def read_json(request: web.Request, kind: type[T]) -> T:
    """Reads and validates the body, within the size and time limits. Raises `RequestError`."""
    return decode_body(await read_body(request), kind)


async def read_body(request: web.Request) -> bytes:
    """The unparsed body, for a route that takes several kinds. It may be read more than once."""
    # Browsers send form and text bodies without a preflight, so accepting them would bypass CORS.
    if hdrs.CONTENT_TYPE in request.headers and not request.content_type.endswith("json"):
        raise WrongMediaType("Send the body with `Content-Type: application/json`")
    limit = request.client_max_size
    too_large = f"The body must have at most {limit} bytes (--payload-limit)"
    if keyless.get():
        check_keyless_allowance()
        if limit == limits.MAX_KEYLESS_BYTES:
            too_large = f"Without the API key, the body must have at most {limit} bytes"
    if (request.content_length or 0) > limit:
        raise TooLarge(too_large)
    budget, is_length_known = body_budget_of(request), hdrs.CONTENT_ENCODING not in request.headers
    if request.can_read_body:
        budget.hold(request.protocol, (is_length_known and request.content_length) or limit)
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(too_large) from None
    except TimeoutError:
        raise TooSlow(f"The body must arrive within {limits.BODY_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise Malformed("The body is not in the encoding that its headers name") from None
    budget.hold(request.protocol, len(data))
    # Only images may go beyond the plain limit. Parsing takes its time for each value.
    max_values = engine_of(request).settings.payload_limit
    if len(data) > max_values and sum(map(data.count, (b",", b"[", b"{"))) > max_values:
        raise TooLarge(f"The body must have at most {max_values} values (--payload-limit)")
    return data.removeprefix(BOM_UTF8)  # as in a file that Windows saved, sent by `curl -d @`


def body_budget_of(request: web.Request) -> BodyBudget:
    """What the request's body counts against, under its connection's name, until it ends."""
    handler = request.app[REQUEST_HANDLER]
    return handler.keyless_bodies if keyless.get() else handler.bodies


def json_response(
    value: object, headers: Mapping[str, str] | None = None, status: int = 200
) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def large_json_response(
    value: object, num_items: int, headers: Mapping[str, str] | None = None
) -> web.Response:
    """For a value with long lists, which hold `num_items` in all."""
    if num_items <= _MAX_INLINE_ITEMS:
        return json_response(value, headers)
    body = await offload(lambda: encode_in_slices(value), size=num_items // 4)
    return web.Response(body=body, headers=headers, content_type="application/json")


def error_body(error: RequestError) -> ErrorResponse:
    """An error in TGI's format."""
    return ErrorResponse(client_message(error), error.error_type)


def error_response(request: web.BaseRequest, error: RequestError) -> web.Response:
    """The HTTP response for an error, in the format that the client's SDK can read."""
    body, status = _error_for_client(request, error)
    response = json_response(body, status=status)
    if isinstance(error, Overloaded | Unavailable):
        response.headers[hdrs.RETRY_AFTER] = "1"
    elif isinstance(error, Unauthorized):
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    elif isinstance(error, TooSlow):
        response.force_close()
    return response


def _error_for_client(request: web.BaseRequest, error: RequestError) -> tuple[object, int]:
    """The body and the status. The Responses and Messages APIs have 400 where TGI has 422."""
    status = 400 if error.status == 422 else error.status
    if request.path.startswith("/v1/messages") or ANTHROPIC_VERSION in request.headers:
        return anthropic_errors.error_body(error), status
    if request.path.startswith("/v1/responses"):
        return ResponseError(error_details(error)), status
    # On the same routes, OpenAI's SDK shows only `error.message`, and Hugging Face's clients
    # crash unless `error` is a string.
    agent = request.headers.get(hdrs.USER_AGENT, "")
    is_openai_sdk = "X-Stainless-Lang" in request.headers or "OpenAI/" in agent
    return (openai_errors.error_body if is_openai_sdk else error_body)(error), error.status
