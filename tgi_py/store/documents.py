"""Reads JSON and text files in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""

import json
from typing import Any

from tgi_py.errors import Fault


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """Parses a JSON object, or raises a `Fault` that names the file `where` and the line."""
    try:
        document = json.loads(data)  # given bytes, it detects the encoding
        if isinstance(document, dict):
            return document
        problem = "at line 1 (it should be an object in braces)"
    except (ValueError, RecursionError) as error:
        problem = _describe(error)
    remedy = "fix it there and save it as UTF-8, or get the file again"
    raise Fault("bad-json", f"{where} is not valid JSON {problem}", remedy)


def plain_json(data: bytes, where: str) -> bytes:
    """Checks a JSON document, and returns it as UTF-8 with no byte-order mark."""
    parse_json(data, where)
    return data.decode(json.detect_encoding(data), "surrogatepass").encode(errors="replace")


def plain_text(data: bytes, where: str) -> bytes:
    """Returns a chat template or a list of merges as UTF-8 with no byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeDecodeError as error:
        problem = f"{where} cannot be read {_describe(error)}"
    raise Fault("tokenizer-unreadable", problem, "save it as UTF-8, or get the file again")


def _describe(error: Exception) -> str:
    """The line and the reason, for the end of a message."""
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"at line {line} (a byte that is not {error.encoding.upper()})"
    if not isinstance(error, json.JSONDecodeError):
        return "(it is nested too deeply, or a number is too long)"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    if not before and not after:
        return "(it is empty)"
    # Before Python 3.13, `json` reports a trailing comma at the bracket, on a later line.
    if before.endswith(",") and after.startswith(("}", "]")):
        error = json.JSONDecodeError("a comma after the last item", error.doc, len(before) - 1)
    reason = "JSON allows no comments" if after.startswith(("//", "/*", "#")) else error.msg
    return f"at line {error.lineno}, column {error.colno} ({reason})"
