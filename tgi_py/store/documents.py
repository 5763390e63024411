"""JSON files as editors save them."""

import json
from typing import Any

from tgi_py.core.errors import Fault


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte-order mark."""
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        problem = f"at line {error.lineno}, column {error.colno} ({error.msg})"
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"at line {line} (a byte that is not {error.encoding.upper()})"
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
