"""Reads the requests of a batch file, one line at a time."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from msgspec import Meta, Struct

from tgi_py.errors import Fault, RequestError
from tgi_py.front.api.decoding import decode
from tgi_py.front.api.errors import Malformed, NotFound, TooLarge, invalid
from tgi_py.front.api.openai.endpoints import BY_PATH, Endpoint
from tgi_py.settings import Settings

ID_PREFIX = "batch_req_"


class _Named(Struct):
    """The part of a line that is read first, so that an error in the rest can name its request."""

    custom_id: Annotated[str, Meta(min_length=1)] | int


class _Request(Struct):
    """The rest of a line."""

    url: str
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"


@dataclass(frozen=True, slots=True)
class InputLine:
    """One line of the input: a request, or the error that says why it is none."""

    number: int
    id: str  # a digest of the model and the request, so a later run can tell whether it changed
    custom_id: str | int | None
    request: tuple[Endpoint, bytes] | RequestError


def read_input(path: Path, settings: Settings) -> Iterator[InputLine]:
    """Skips blank lines. Raises `Fault` if the file cannot be read."""
    try:
        if path.exists() and not path.is_file():  # a pipe could not be read a second time
            raise _unreadable(path, "it is not a regular file")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(_bounded_lines(file, settings.payload_limit), 1):
                if text.strip():
                    yield _parse(number, text.encode(errors="surrogateescape"), settings)
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def _bounded_lines(file: TextIO, limit: int) -> Iterator[str]:
    """Each line, cut just past `limit`, so that a huge one is never held whole."""
    while line := file.readline(limit + 1):
        yield line.removesuffix("\n")
        while line and not line.endswith("\n"):
            line = file.readline(limit + 1)


def _parse(number: int, data: bytes, settings: Settings) -> InputLine:
    custom_id = None
    try:
        if len(data) > settings.payload_limit:
            limit = settings.payload_limit
            raise TooLarge(f"A line must have at most {limit} bytes (--payload-limit)")
        if b"\0" in data:
            raise Malformed("JSON is malformed: it has NUL bytes; save the file as UTF-8")
        custom_id = decode(data, _Named).custom_id
        line = decode(data, _Request)
        if line.url not in BY_PATH:
            raise NotFound(f"`url` must be one of {', '.join(BY_PATH)}", field="url")
        if line.body.get("stream"):
            raise invalid("stream", "cannot be used in a batch")
    except RequestError as error:
        return InputLine(number, _digest(number, data.hex()), custom_id, error)
    request = BY_PATH[line.url], json.dumps(line.body).encode()
    model = settings.model_id, settings.revision, settings.adapter_id
    return InputLine(number, _digest(model, custom_id, line.url, line.body), custom_id, request)


def _digest(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _unreadable(path: Path, reason: str | None) -> Fault:
    return Fault(
        "batch-input",
        f"{path} cannot be read ({reason})",
        "name a JSONL file with one request on each line",
    )
