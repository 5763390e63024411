"""The lines of a batch's output, in OpenAI's format."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from tgi_py.errors import RequestError
from tgi_py.front.api.openai.errors import error_body
from tgi_py.library.batch.input_file import InputLine


class BatchResponse(Struct):
    """What HTTP would have answered."""

    status_code: int
    request_id: str
    body: Any


class BatchError(Struct):
    """Why a line has no answer."""

    code: str
    message: str
    line: int


class BatchRecord(Struct):
    """One line of the output."""

    id: str
    custom_id: str | int | None
    response: BatchResponse
    error: BatchError | None


def encode_reply(line: InputLine, reply: Any) -> bytes:
    response = BatchResponse(200, getattr(reply, "id", line.id), reply)
    return _encode(BatchRecord(line.id, line.custom_id, response, None))


def encode_error(line: InputLine, error: RequestError) -> bytes:
    body = error_body(error)
    response = BatchResponse(error.status, line.id, body)
    reason = BatchError(error.error_type, body.error.message, line.number)
    return _encode(BatchRecord(line.id, line.custom_id, response, reason))


def _encode(record: BatchRecord) -> bytes:
    # Escaped to ASCII, since `str.splitlines` would cut a line at U+2028 and its like.
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":")).encode() + b"\n"
