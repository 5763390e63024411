"""JSON and text files as editors save them."""

import json
from typing import Any

from tgi_py.errors import Fault


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte-order mark."""
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        problem = _bad_syntax(error)
    except UnicodeDecodeError as error:
        problem = _bad_byte(error)
    except (RecursionError, ValueError):
        problem = "(it is nested too deeply, or a number is too long)"
    else:
        if isinstance(document, dict):
            return document
        problem = "at line 1 (it should be an object in braces)"
    raise Fault(
        "bad-json",
        f"{where} is not valid JSON {problem}",
        "mend it there and save it as UTF-8, or get the file again",
    )


def plain_json(data: bytes, where: str) -> bytes:
    """The same document, checked, as UTF-8 with no byte-order mark."""
    parse_json(data, where)
    return data.decode(json.detect_encoding(data), "surrogatepass").encode(errors="replace")


def plain_text(data: bytes, where: str) -> bytes:
    """A chat template or a list of merges, as UTF-8 with no byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeDecodeError as error:
        raise Fault(
            "tokenizer-unreadable",
            f"{where} cannot be read {_bad_byte(error)}",
            "save it as UTF-8, or get the file again",
        ) from None


def _bad_byte(error: UnicodeDecodeError) -> str:
    line = error.object.count(b"\n", 0, error.start) + 1
    return f"at line {line} (a byte that is not {error.encoding.upper()})"


def _bad_syntax(error: json.JSONDecodeError) -> str:
    """Python's words miss the usual slips, and put a spare comma on the line after it."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    if not before and not after:
        return "(it is empty)"
    if before.endswith(",") and after.startswith(("}", "]")):
        error = json.JSONDecodeError("a comma after the last item", error.doc, len(before) - 1)
    reason = "JSON allows no comments" if after.startswith(("//", "/*", "#")) else error.msg
    return f"at line {error.lineno}, column {error.colno} ({reason})"
