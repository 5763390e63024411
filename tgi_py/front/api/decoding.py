"""Decodes a client's JSON into typed structs, with errors that name the offending field."""

import re
from array import array
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.errors import Malformed, invalid
from tgi_py.front.api.limits import MAX_JSON_DEPTH

T = TypeVar("T")

_NESTING = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: +1 and -1
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_LONE_SURROGATE = re.compile(rb'(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}[^\\]*"')


def decode(data: bytes, kind: type[T]) -> T:
    """Parses and validates a JSON body. Raises `InvalidRequest`."""
    too_deep = f"nested more than {MAX_JSON_DEPTH} levels deep"
    try:
        value = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _translate_error(error) from None
    except msgspec.DecodeError as error:
        if _LONE_SURROGATE.search(data[-32:]):  # near the end, msgspec reports it as truncation
            raise Malformed("JSON is malformed: a surrogate lacks its pair") from None
        truncated = "JSON is malformed: it ends too early"
        raise Malformed(str(error).replace("Input data was truncated", truncated)) from None
    except UnicodeDecodeError:
        raise Malformed("JSON is malformed: not UTF-8") from None
    except RecursionError:
        raise Malformed(f"JSON is {too_deep}") from None
    if data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH and _depth(data) > MAX_JSON_DEPTH:
        raise Malformed(f"JSON is {too_deep}")
    return value


def convert(value: Any, kind: type[T]) -> T:
    """Validates values that are already parsed, such as gRPC's, by the same rules as JSON."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _translate_error(error) from None


def decode_object(text: str, field: str) -> dict[str, Any]:
    """Parses a JSON object that the client sent as a string in `field`."""
    try:
        value = decode(text.encode(), object)
    except InvalidRequest as error:
        raise invalid(field, f"must hold a JSON object ({error.message})") from None
    if not isinstance(value, dict):
        raise invalid(field, "must hold a JSON object")
    return value


def _depth(valid_json: bytes) -> int:
    """The deepest nesting of brackets outside strings, found without a loop in Python."""
    unescaped = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    steps = array("b", outside_strings.translate(_NESTING, _NOT_BRACKETS))
    return max(accumulate(steps), default=0)


def _translate_error(error: msgspec.ValidationError) -> InvalidRequest:
    """Turns msgspec's message into an error that names the field."""
    located = _LOCATION.fullmatch(str(error))
    problem, field = located.groups() if located else (str(error), "")
    if missing := _MISSING.fullmatch(problem):
        return invalid(f"{field}.{missing[1]}".lstrip("."), "is required")
    # Truncated, because msgspec may quote the client's value, which can be of any length.
    return invalid(field or "body", f"is not valid: {problem[0].lower()}{problem[1:200]}")
