"""Decodes a client's JSON into typed structs, with errors that name the offending field."""

import re
from array import array
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from tgi_py.errors import InvalidRequest
from tgi_py.front.api import notices
from tgi_py.front.api.errors import Malformed, invalid
from tgi_py.front.api.limits import MAX_JSON_DEPTH

T = TypeVar("T")

_type_info = cache(inspect.type_info)
_decode_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# These serve a provider's records, billing and caches. Agents send them on every run, and ignoring
# them changes no answer, so they are not worth a warning.
_BOOKKEEPING_FIELDS = {
    "cache_control", "client_metadata", "metadata", "prompt_cache_key", "prompt_cache_retention",
    "safety_identifier", "service_tier", "user",
}  # fmt: skip
_NESTING = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: +1 and -1
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_NOT_A_CHOICE = re.compile(r"Invalid enum value (.*)", re.DOTALL)
_PATH_STEP = re.compile(r"\[.*?\]|\w+")  # an index, or a field's name
_LONE_SURROGATE = re.compile(rb'(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}[^\\]*"')


def decode(data: bytes, kind: type[T]) -> T:
    """Parses and validates a JSON body. Raises `InvalidRequest`."""
    too_deep = f"nested more than {MAX_JSON_DEPTH} levels deep"
    try:
        value = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _translate_error(error, kind) from None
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


def decode_body(data: bytes, kind: type[T]) -> T:
    """As `decode`, and logs the names of the top-level fields that the struct `kind` lacks."""
    body = decode(data, kind)
    if not notices.unknown_field.is_exhausted:
        _log_unknown_fields(data, kind)
    return body


def convert(value: Any, kind: type[T]) -> T:
    """Validates values that are already parsed, such as gRPC's, by the same rules as JSON."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _translate_error(error, kind) from None


def decode_object(text: str, field: str) -> dict[str, Any]:
    """Parses a JSON object that the client sent as a string in `field`."""
    try:
        value = decode(text.encode(), object)
    except InvalidRequest as error:
        raise invalid(field, f"must hold a JSON object ({error.message})") from None
    if not isinstance(value, dict):
        raise invalid(field, "must hold a JSON object")
    return value


def _log_unknown_fields(valid_json: bytes, kind: Any) -> None:
    try:
        fields = _decode_top_level(valid_json)
    except ValueError:  # bad UTF-8 in a name, which decoding the struct skipped unread
        return
    unknown = fields.keys() - kind.__struct_encode_fields__ - _BOOKKEEPING_FIELDS
    for name in sorted(unknown)[: notices.MAX_LOGGED_NAMES]:
        if bytes(fields[name]) != b"null":
            notices.unknown_field(name)


def _depth(valid_json: bytes) -> int:
    """The deepest nesting of brackets outside strings, found without a loop in Python."""
    unescaped = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    steps = array("b", outside_strings.translate(_NESTING, _NOT_BRACKETS))
    return max(accumulate(steps), default=0)


def _translate_error(error: msgspec.ValidationError, kind: type) -> InvalidRequest:
    """Turns msgspec's message into an error that names the field."""
    located = _LOCATION.fullmatch(str(error))
    problem, field = located.groups() if located else (str(error), "")
    if missing := _MISSING.fullmatch(problem):
        return invalid(f"{field}.{missing[1]}".lstrip("."), "is required")
    if (given := _NOT_A_CHOICE.fullmatch(problem)) and (choices := _choices_at(kind, field)):
        return invalid(field, f"must be one of {', '.join(choices)}. Given: {given[1][:200]}")
    # Truncated, because msgspec may quote the client's value, which can be of any length.
    return invalid(field or "body", f"is not valid: {problem[0].lower()}{problem[1:200]}")


def _choices_at(kind: type, field: str) -> list[str]:
    """The values that a `Literal` allows, given its path in `kind`, such as `messages[0].role`."""

    def find(node: inspect.Type, steps: list[str]) -> Iterator[str]:
        match node:
            case inspect.Metadata():
                yield from find(node.type, steps)
            case inspect.UnionType():
                for member in node.types:
                    yield from find(member, steps)
            case inspect.LiteralType() if not steps:
                yield from map(str, node.values)
            case inspect.ListType() if steps:
                yield from find(node.item_type, steps[1:])
            case inspect.StructType() if steps:
                for each in node.fields:
                    if each.encode_name == steps[0]:
                        yield from find(each.type, steps[1:])

    return list(find(_type_info(kind), _PATH_STEP.findall(field)))
