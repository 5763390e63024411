"""Turns a caller's JSON into typed structs, or into an error that names the field."""

import re
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.errors import Malformed, invalid
from tgi_py.front.api.limits import JSON_DEPTH

T = TypeVar("T")

_NESTING = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: +1 and -1
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_LONE_SURROGATE = re.compile(rb'(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}[^\\]*"')


def decode(data: bytes, kind: type[T]) -> T:
    too_deep = f"nested more than {JSON_DEPTH} levels deep"
    try:
        value = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _explain(error) from None
    except msgspec.DecodeError as error:
        if _LONE_SURROGATE.search(data[-32:]):  # so near the end, msgspec calls it truncated
            raise Malformed("JSON is malformed: a surrogate lacks its pair") from None
        truncated = "JSON is malformed: it ends too early"
        raise Malformed(str(error).replace("Input data was truncated", truncated)) from None
    except UnicodeDecodeError:
        raise Malformed("JSON is malformed: not UTF-8") from None
    except RecursionError:
        raise Malformed(f"JSON is {too_deep}") from None
    if data.count(b"[") + data.count(b"{") > JSON_DEPTH and _depth(data) > JSON_DEPTH:
        raise Malformed(f"JSON is {too_deep}")
    return value


def convert(value: Any, kind: type[T]) -> T:
    """Holds plain values from another transport to the same rules as JSON."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _explain(error) from None


def decode_object(text: str, field: str) -> dict[str, Any]:
    """A JSON object that arrived inside a string."""
    try:
        value = decode(text.encode(), object)
    except InvalidRequest as error:
        raise invalid(field, f"must hold a JSON object ({error.message})") from None
    if not isinstance(value, dict):
        raise invalid(field, "must hold a JSON object")
    return value


def _depth(valid_json: bytes) -> int:
    unescaped = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    steps = array("b", outside_strings.translate(_NESTING, _NOT_BRACKETS))
    return max(accumulate(steps), default=0)


def _explain(error: msgspec.ValidationError) -> InvalidRequest:
    located = _LOCATION.fullmatch(str(error))
    problem, field = located.groups() if located else (str(error), "")
    if missing := _MISSING.fullmatch(problem):
        return invalid(f"{field}.{missing[1]}".lstrip("."), "is required")
    # The problem may quote the caller's value.
    return invalid(field or "body", f"is not valid: {problem[0].lower()}{problem[1:200]}")
