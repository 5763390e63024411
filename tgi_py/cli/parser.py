"""The argument parser, with its help text and its suggestions for mistyped flags."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NoReturn

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.settings.flags import GROUPS, Flag
from tgi_py.settings.retired import IGNORED, REFUSED
from tgi_py.settings.values import ValueType

_MAX_METAVAR_LENGTH = 28  # a longer list of choices moves into the flag's description


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `Fault` instead of printing its usage and exiting."""

    def __init__(self, prog: str, usage: str, description: str, epilog: str | None = None) -> None:
        usage = f"{prog} {usage}"
        super().__init__(prog, usage, description, epilog, allow_abbrev=False)
        self.formatter_class = _Formatter

    def add_flags(self, shown: Collection[str]) -> None:
        """Accepts every flag of `serve`, but lists only the groups in `shown` in --help.

        Values stay unparsed, as a list of strings under each spelling, for `launch.read_launch`.
        """
        for title, flags in GROUPS.items():
            group = self.add_argument_group(title)
            for flag in flags:
                _add(group, flag, _describe(flag) if title in shown else argparse.SUPPRESS)
        for flag in (*IGNORED, *REFUSED):
            _add(self, flag, argparse.SUPPRESS)
        self.epilog = "Each flag can also be set by its variable: --max-best-of by MAX_BEST_OF."

    def add_value(self, name: str, kind: ValueType, default: Any, help: str) -> None:
        """Adds a flag that belongs to one command, and has no environment variable."""
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        help += "" if default is None else f" [{shown}]"
        parse = partial(kind.read, name)
        self.add_argument(name, type=parse, default=default, metavar=kind.metavar, help=help)

    def read(self, args: Sequence[str], ignored: Collection[str] = ()) -> dict[str, Any]:
        """Parses `args`. Any unknown one that is not in `ignored` raises `Fault`."""
        parsed, rest = self.parse_known_args(args)
        for arg in (arg for arg in rest if arg not in ignored):
            if arg.startswith("-"):
                name = arg.partition("=")[0]  # the value may be a secret
                remedy = suggest(name.replace("_", "-"), self._option_string_actions, self.prog)
                raise Fault("unknown-flag", f"{self.prog} has no flag {name}", remedy)
            remedy = f"put its flag before it; see `{self.prog} --help`"
            raise Fault("bad-flag", f"{self.prog} did not expect the word {arg!r}", remedy)
        return vars(parsed)

    def error(self, message: str) -> NoReturn:
        raise Fault("bad-flag", message[0].upper() + message[1:], f"see `{self.prog} --help`")


def suggest(arg: str, known: Iterable[str], prog: str) -> str:
    """The remedy for a mistyped name: the closest known one, or else --help."""
    matches = get_close_matches(arg, list(known), 1, 0.7)
    return f"try {matches[0]}" if matches else f"see `{prog} --help`"


def default_of(flag: Flag) -> str:
    """A flag's default, as help shows it. It is "" for a flag that is off or unset by default."""
    value = getattr(Settings(), flag.field, None)
    if flag.auto or value is None or value is False or value == ():
        return flag.auto
    return "true" if value is True else f"{value:g}" if isinstance(value, float) else str(value)


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """A help formatter with a wider column for flag names."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36)


def _describe(flag: Flag) -> str:
    choices = (
        flag.kind.metavar.replace("|", ", ") if len(flag.kind.metavar) > _MAX_METAVAR_LENGTH else ""
    )
    default = default_of(flag)
    return flag.help + (choices and f": {choices}") + (default and f" [{default}]")


def _add(group: Any, flag: Flag, help: str) -> None:
    name, *others = flag.spellings
    short = [other for other in others if not other.startswith("--")]
    group.add_argument(*short, name, dest=name, help=help, **_options(flag.kind))
    for alias in (other for other in others if other not in short):
        options = _options(flag.kind_of(alias))
        group.add_argument(alias, dest=alias, help=argparse.SUPPRESS, **options)


def _options(kind: ValueType) -> dict[str, Any]:
    """The arguments with which argparse gathers a flag's values into one list of strings."""
    if kind.nargs == 0:
        return {"action": "append_const", "const": "true"}
    shown = kind.metavar if len(kind.metavar) <= _MAX_METAVAR_LENGTH else "NAME"
    if kind.nargs == "+":
        return {"action": "extend", "nargs": "+", "metavar": shown.removesuffix(",...")}
    const = "true" if kind.nargs else None
    return {"action": "append", "nargs": kind.nargs, "metavar": shown, "const": const}
