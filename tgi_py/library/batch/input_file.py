"""Reads the requests of a batch file, one line at a time."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO

from msgspec import Meta, Struct

from tgi_py.errors import Fault, RequestError
from tgi_py.front.api.decoding import decode
from tgi_py.front.api.errors import Malformed, NotFound, TooLarge, invalid
from tgi_py.front.api.openai import endpoints as openai
from tgi_py.front.api.pooling import endpoints as pooling
from tgi_py.library.jobs import AnyEndpoint
from tgi_py.settings import Settings

ID_PREFIX = "batch_req_"
BY_PATH: dict[str, AnyEndpoint] = {**openai.BY_PATH, **pooling.BY_PATH}


class _Named(Struct):
    """The part of a line that is read first, so that an error in the rest can name its request."""

    custom_id: Annotated[str, Meta(min_length=1)] | int


class _Call(Struct):
    """The rest of a line."""

    url: str
    body: dict[str, Any]
    method: str = "POST"


@dataclass(frozen=True, slots=True)
class InputLine:
    """One line of the input: a request, or the error that says why it is none."""

    number: int
    id: str  # a digest of the model and the request, so a later run can tell whether it changed
    custom_id: str | int | None
    request: tuple[AnyEndpoint, bytes] | RequestError


def read_input(path: Path, settings: Settings) -> Iterator[InputLine]:
    """Skips blank lines. Raises `Fault` if the file cannot be read."""
    try:
        if path.exists() and not path.is_file():  # a pipe could not be read a second time
            raise _unreadable(path, "it is not a regular file")
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(_bounded_lines(file, _line_limit(settings)), 1):
                if text.strip():
                    yield _parse(number, text.encode(errors="surrogateescape"), settings)
    except OSError as error:
        raise _unreadable(path, error.strerror) from None


def _line_limit(settings: Settings) -> int:
    """It admits images, since the file is read before it is known whether the model sees."""
    return settings.image_payload_limit


def _bounded_lines(file: TextIO, limit: int) -> Iterator[str]:
    """Each line, cut just past `limit`, so that a huge one is never held whole."""
    while line := file.readline(limit + 1):
        # Files that were joined with `cat` have a byte order mark where each began.
        yield line.removeprefix("\ufeff").removesuffix("\n")
        while line and not line.endswith("\n"):
            line = file.readline(limit + 1)


def _parse(number: int, data: bytes, settings: Settings) -> InputLine:
    custom_id = None
    try:
        if len(data) > (limit := _line_limit(settings)):
            raise TooLarge(f"A line must have at most {limit} bytes (--payload-limit)")
        _check_form(data)
        custom_id = decode(data, _Named).custom_id
        line = decode(data, _Call)
        if line.method.upper() != "POST":
            raise invalid("method", "must be POST")
        if line.url not in BY_PATH:
            raise NotFound(f"`url` must be one of {', '.join(BY_PATH)}", field="url")
        if line.body.get("stream"):
            raise invalid("stream", "cannot be used in a batch")
    except RequestError as error:
        return InputLine(number, _digest(number, data.hex()), custom_id, error)
    request = BY_PATH[line.url], json.dumps(line.body).encode()
    digest = _digest(_model_identity(settings), custom_id, line.url, line.body)
    return InputLine(number, digest, custom_id, request)


def _check_form(data: bytes) -> None:
    """Names the mistakes that concern the whole file, which a JSON error would not explain."""
    if b"\0" in data or data.decode(errors="ignore").encode() != data:
        raise Malformed("JSON is malformed: save the file as UTF-8")
    if not data.lstrip().startswith(b"{") or not data.rstrip().endswith(b"}"):
        raise Malformed("JSON is malformed: each line must hold one whole JSON object")


def _model_identity(settings: Settings) -> tuple[object, ...]:
    """The flags that change an answer. A run never adds to answers that were made with others."""
    return (
        settings.model_id,
        settings.revision or "main",
        settings.adapter_id,
        settings.mode,
        settings.generation_config,
        settings.chat_template,
        settings.dtype,
        settings.quantize,
        settings.kv_cache_dtype,
        settings.rope_scaling,
        settings.rope_factor,
        *filter(None, (settings.embedding_dim, settings.auto_truncate)),
    )


def _digest(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _unreadable(path: Path, reason: str | None) -> Fault:
    return Fault(
        "batch-input",
        f"{path} cannot be read ({reason})",
        "name a JSONL file with one request on each line",
    )
