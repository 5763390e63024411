"""The command line: its help, and what it says about a word that it does not know."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NoReturn

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.settings.flags import GROUPS, Flag
from tgi_py.settings.retired import NOTICED, REFUSED
from tgi_py.settings.values import ValueType

_WIDEST_VALUE = 28  # a longer list of choices moves into the flag's description


class Parser(argparse.ArgumentParser):
    """Raises `Fault` where argparse would print its usage and exit."""

    def __init__(self, prog: str, usage: str, description: str, epilog: str | None = None) -> None:
        usage = f"{prog} {usage}"
        super().__init__(prog, usage, description, epilog, allow_abbrev=False)
        self.formatter_class = _Formatter

    def add_flags(self, shown: Collection[str]) -> None:
        """Takes every flag of `serve`, and has help list the groups in `shown`.

        Values are kept as lists of text, each under the spelling that gave it.
        """
        for title, flags in GROUPS.items():
            group = self.add_argument_group(title)
            for flag in flags:
                _add(group, flag, _describe(flag) if title in shown else argparse.SUPPRESS)
        for flag in (*NOTICED, *REFUSED):
            _add(self, flag, argparse.SUPPRESS)
        self.epilog = "Each flag can also be set by its variable: --max-best-of by MAX_BEST_OF."

    def add_value(self, name: str, kind: ValueType, default: Any, help: str) -> None:
        """A flag of one command alone, which has no variable."""
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        help += "" if default is None else f" [{shown}]"
        parse = partial(kind.read, name)
        self.add_argument(name, type=parse, default=default, metavar=kind.metavar, help=help)

    def read(self, words: Sequence[str], ignored: Collection[str] = ()) -> dict[str, Any]:
        found, rest = self.parse_known_args(words)
        for word in (word for word in rest if word not in ignored):
            if word.startswith("-"):
                name = word.partition("=")[0]  # the value may be a secret
                remedy = suggest(name.replace("_", "-"), self._option_string_actions, self.prog)
                raise Fault("unknown-flag", f"{self.prog} has no flag {name}", remedy)
            remedy = f"put its flag before it; see `{self.prog} --help`"
            raise Fault("bad-flag", f"{self.prog} did not expect the word {word!r}", remedy)
        return vars(found)

    def error(self, message: str) -> NoReturn:
        raise Fault("bad-flag", message[0].upper() + message[1:], f"see `{self.prog} --help`")


def suggest(word: str, known: Iterable[str], prog: str) -> str:
    near = get_close_matches(word, list(known), 1, 0.7)
    return f"try {near[0]}" if near else f"see `{prog} --help`"


def default_of(flag: Flag) -> str:
    """What holds if a flag is left out, in words; "" for a switch or a flag that is just off."""
    value = getattr(Settings(), flag.field, None)
    if flag.auto or value is None or value is False or value == ():
        return flag.auto
    return "true" if value is True else f"{value:g}" if isinstance(value, float) else str(value)


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36)


def _describe(flag: Flag) -> str:
    choices = flag.kind.metavar.replace("|", ", ") if len(flag.kind.metavar) > _WIDEST_VALUE else ""
    default = default_of(flag)
    return flag.help + (choices and f": {choices}") + (default and f" [{default}]")


def _add(group: Any, flag: Flag, help: str) -> None:
    kind = flag.kind
    options: dict[str, Any] = {"action": "append_const", "const": "true"}
    if kind.nargs != 0:
        shown = kind.metavar if len(kind.metavar) <= _WIDEST_VALUE else "NAME"
        options = {"action": "append", "nargs": kind.nargs, "metavar": shown}
        options["const"] = "true" if kind.nargs else None
    name, *others = flag.spellings
    short = [other for other in others if not other.startswith("--")]
    group.add_argument(*short, name, dest=name, help=help, **options)
    for old in (other for other in others if other not in short):
        group.add_argument(old, dest=old, help=argparse.SUPPRESS, **options)
