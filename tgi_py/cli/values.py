"""The kinds of value that a flag takes. A parser's `ValueError` says what was expected."""

import math
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tgi_py.errors import Fault
from tgi_py.telemetry.logs import LEVELS


class Kind(NamedTuple):
    parse: Callable[[str], Any]
    shown: str  # in help
    nargs: int | str | None = None  # as argparse has it
    repeats: bool = False  # its values, each a tuple, add up

    def read(self, name: str, text: str) -> Any:
        """The value that the flag or variable `name` was given. Raises `Fault`."""
        try:
            return self.parse(text)
        except ValueError as error:
            raise Fault("bad-flag", f"{name} cannot be {text!r}", str(error)) from None


def _text(text: str) -> str:
    if not text.strip():
        raise ValueError("give it a value, or leave it out")
    return text


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("use true or false")
    return text.lower() in ("true", "1", "yes", "on")


def text(shown: str) -> Kind:
    return Kind(_text, shown)


def several(kind: Kind) -> Kind:
    """Given with commas, or by repeating the flag."""

    def parse(text: str) -> tuple[Any, ...]:
        return tuple(kind.parse(part.strip()) for part in text.split(",") if part.strip())

    return Kind(parse, f"{kind.shown},...", repeats=True)


def whole(least: int, most: int = 2**31 - 1, shown: str = "N") -> Kind:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"use a whole number from {least} to {most}")
        return int(text)

    return Kind(parse, shown)


def number(shown: str, wanted: str, holds: Callable[[float], bool]) -> Kind:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and holds(value)):
            raise ValueError(f"use {wanted}")
        return value

    return Kind(parse, shown)


def choice(*names: str, spellings: Mapping[str, str] = {}, refused: Mapping[str, str] = {}) -> Kind:
    """`spellings` are other words for a name. `refused` gives the reason for a word's start."""

    def parse(text: str) -> str:
        word = spellings.get(text.lower(), text.lower())
        if word in names:
            return word
        why = [f"{reason}; " for start, reason in refused.items() if word.startswith(start)]
        hint = [f" (did you mean {near}?)" for near in get_close_matches(word, names, 1)]
        raise ValueError(f"{''.join(why)}use one of {', '.join(names)}{''.join(hint)}")

    return Kind(parse, "|".join(names))


def _log_level(text: str) -> str:
    """TGI takes a filter such as `info,text_generation_router=debug`: its bare level counts."""
    bare = [part.strip() for part in text.split(",") if "=" not in part]
    return str(choice(*LEVELS).parse(bare[0] if bare else "info"))


def _batch_sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(several(whole(0, 4096)).parse(text)) - {0}))


def _bucket(text: str) -> str:
    if not text.startswith("s3://") or not urlsplit(text).netloc:
        raise ValueError("use s3://bucket or s3://bucket/prefix")
    return text


def _folder(text: str) -> str:
    """An address would be taken for a relative path, and make a folder named `s3:`."""
    if "://" in text:
        raise ValueError("name a folder on this machine")
    return _text(text)


def _address(text: str) -> str:
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("use an address such as http://localhost:4317")
    return text


SWITCH = Kind(_boolean, "", nargs=0)
BOOLEAN = Kind(_boolean, "true|false", nargs="?")
COUNT = whole(1)
BYTES = whole(1, 2**63 - 1, "BYTES")
PORT = whole(0, 65535, "PORT")
FRACTION = number("FRACTION", "a number above 0 and at most 1", lambda value: 0 < value <= 1)
LOG_LEVEL = Kind(_log_level, "debug|info|warn|error|off")
BATCH_SIZES = Kind(_batch_sizes, "N,...", repeats=True)
FOLDER = Kind(_folder, "FOLDER")
BUCKET = Kind(_bucket, "s3://BUCKET")
ADDRESS = Kind(_address, "URL")
