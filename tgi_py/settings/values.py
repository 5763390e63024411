"""The types of value that a flag takes. A parser's `ValueError` says what was expected."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from ipaddress import ip_network
from numbers import Real
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tgi_py.errors import Fault

LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "off": logging.CRITICAL,
}


class ValueType(NamedTuple):
    """Parses and checks the values of one type of flag."""

    parse: Callable[[str], Any]  # it gives None for a text that means "as if left out"
    metavar: str  # stands for the value in help
    nargs: int | str | None = None  # as in argparse
    repeats: bool = False  # it parses to a tuple, and repeating the flag extends that

    def read(self, name: str, text: str) -> Any:
        """Parses the text given for the flag or variable `name`. Raises `Fault`."""
        try:
            return self.parse(text)
        except ValueError as error:
            raise Fault("bad-flag", f"{name} cannot be {text!r}", str(error)) from None

    def convert(self, name: str, value: object) -> Any:
        """As `read`, for a Python value. The same parser checks it, so the rules are the same."""
        if self.repeats and isinstance(value, list | tuple):
            return self.read(name, ",".join(_as_text(name, item) for item in value))
        if self.metavar == "JSON" and isinstance(value, dict):
            return self.read(name, json.dumps(value, default=repr))
        return self.read(name, _as_text(name, value))


def _as_text(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | Real):
        return str(value)
    raise Fault(
        "bad-flag",
        f"{name} cannot be a {type(value).__name__}",
        "give it a string, a number, a boolean or a path",
    )


def _text(text: str) -> str:
    if not text.strip():
        raise ValueError("give it a value, or leave it out")
    return text


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("use true or false")
    return text.lower() in ("true", "1", "yes", "on")


def text(metavar: str) -> ValueType:
    return ValueType(_text, metavar)


def list_of(kind: ValueType) -> ValueType:
    """A list, given with commas or by repeating the flag."""

    def parse(text: str) -> tuple[Any, ...]:
        return tuple(kind.parse(part.strip()) for part in text.split(",") if part.strip())

    return ValueType(parse, f"{kind.metavar},...", repeats=True)


def integer(minimum: int, maximum: int = 2**31 - 1, metavar: str = "N") -> ValueType:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not minimum <= int(text) <= maximum:
            raise ValueError(f"use a whole number from {minimum} to {maximum}")
        return int(text)

    return ValueType(parse, metavar)


def number(metavar: str, expected: str, is_valid: Callable[[float], bool]) -> ValueType:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_valid(value)):
            raise ValueError(f"use {expected}")
        return value

    return ValueType(parse, metavar)


def choice(
    *names: str, aliases: Mapping[str, str] = {}, refused: Mapping[str, str] = {}
) -> ValueType:
    """One of `names`, in any letter case.

    `aliases` maps other spellings to names. `refused` maps the prefix of an unsupported value to
    the reason that the error gives.
    """

    def parse(text: str) -> str:
        word = aliases.get(text.lower(), text.lower())
        if word in names:
            return word
        reasons = [f"{reason}; " for start, reason in refused.items() if word.startswith(start)]
        hint = [f" (did you mean {match}?)" for match in get_close_matches(word, names, 1)]
        raise ValueError(f"{''.join(reasons)}use one of {', '.join(names)}{''.join(hint)}")

    return ValueType(parse, "|".join(names))


def or_auto(kind: ValueType, *words: str) -> ValueType:
    """`kind`, or `auto` or one of `words`, which are the same as leaving the flag out."""
    return kind._replace(
        parse=lambda text: None if text.lower() in ("auto", *words) else kind.parse(text)
    )


def switch_to(value: object) -> ValueType:
    """A switch that stands for one value of another flag."""
    return ValueType(lambda text: value if _boolean(text) else None, "", nargs=0)


def with_suffixes(kind: ValueType) -> ValueType:
    """A whole number as vLLM reads one: `32k` is 32,000, and `32K` is 32,768."""
    factors = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}

    def parse(text: str) -> Any:
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text)
        return kind.parse(str(round(float(match[1]) * factors[match[2]])) if match else text)

    return kind._replace(parse=parse)


def _json_list(text: str) -> tuple[str, ...]:
    """A list in JSON, as vLLM takes its origins, or with commas."""
    try:
        items = json.loads(text) if text.startswith("[") else text.split(",")
    except ValueError:
        raise ValueError('use a list such as ["https://app.example"]') from None
    return tuple(_text(str(item)).strip() for item in items)


def _json_object(text: str) -> str:
    try:
        if isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise ValueError('use a JSON object, such as {"max_pixels": 1003520}')


def _image_count(text: str) -> int | None:
    """The limit on images in vLLM's limits for each kind of media: JSON, or `image=2,video=0`."""
    count = re.search(r'image"?\s*[=:]\s*(?:\{[^}]*?"count"\s*:\s*)?(\d{1,9})', text)
    if not count and not re.search("video|audio", text):
        raise ValueError('use limits such as {"image": 4}')
    return int(count[1]) if count else None


def _network_place(text: str) -> str:
    try:
        ip_network(text, strict=False)
    except ValueError:
        if not re.fullmatch(r"([\w-]+\.)*[A-Za-z][\w-]*\.?", text, re.ASCII):
            raise ValueError(
                "use public, none, a network such as 10.0.0.0/8, or a host's name with no port"
            ) from None
    return text


def _log_level(text: str) -> str:
    """Also accepts TGI's filters, such as `info,text_generation_router=debug`: `info` is used."""
    bare = [part.strip() for part in text.split(",") if "=" not in part]
    return str(choice(*LOG_LEVELS).parse(bare[0] if bare else "info"))


def _batch_sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(list_of(integer(0, 4096)).parse(text)) - {0}))


def _bucket(text: str) -> str:
    if not text.startswith("s3://") or not urlsplit(text).netloc:
        raise ValueError("use s3://bucket or s3://bucket/prefix")
    return text


def _folder(text: str) -> str:
    """Refuses a URL, which would be read as a relative path and create a folder named `s3:`."""
    if "://" in text:
        raise ValueError("name a folder on this machine")
    return _text(text)


def _address(text: str) -> str:
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("use an address such as http://localhost:4317")
    return text


SWITCH = ValueType(_boolean, "", nargs=0)
BOOLEAN = ValueType(_boolean, "true|false", nargs="?")
COUNT = integer(1)
BYTES = integer(1, 2**63 - 1, "BYTES")
PORT = integer(0, 65535, "PORT")
FRACTION = number("FRACTION", "a number above 0 and at most 1", lambda value: 0 < value <= 1)
LOG_LEVEL = ValueType(_log_level, "debug|info|warn|error|off")
BATCH_SIZES = ValueType(_batch_sizes, "N,...", repeats=True)
JSON_LIST = ValueType(_json_list, "LIST", repeats=True)
JSON_OBJECT = ValueType(_json_object, "JSON")
IMAGE_COUNT = ValueType(_image_count, "JSON")
NETWORK_PLACES = list_of(ValueType(_network_place, "PLACE"))
FOLDER = ValueType(_folder, "FOLDER")
BUCKET = ValueType(_bucket, "s3://BUCKET")
ADDRESS = ValueType(_address, "URL")
