"""Prints docs/configuration.md: `python -m tgi_py.cli.reference > docs/configuration.md`."""

from collections.abc import Iterable, Sequence

from tgi_py.cli.parser import default_of
from tgi_py.settings.flags import GROUPS, Flag
from tgi_py.settings.modes import MODES
from tgi_py.settings.retired import IGNORED, IGNORED_VARIABLES, REFUSED

_INTRODUCTION = """\
<!-- Generated: python -m tgi_py.cli.reference > docs/configuration.md -->
# Configuration

`tgi-py serve`, `text-generation-launcher` and `lorax-launcher` take the flags on this page, as do
`tgi-py batch`, `download`, `doctor`, `convert` and `shard`, and the [library](library.md).
vLLM's spellings of these flags work too, and are listed with them.

`--mode` decides the defaults below that name a mode, and [some conventions](api.md#modes):

| Started with | Mode |
|---|---|
| `tgi-py serve MODEL`, `--model MODEL`, `tgi-py batch`, `LLM(...)` | `openai` |
| `tgi-py serve --model-id MODEL`, `text-generation-launcher` | `tgi` |
| `lorax-launcher` | `lorax` |

- Each flag has a variable, such as `MAX_BEST_OF` for `--max-best-of`. The flag wins.
- An empty variable counts as unset. A switch's variable takes `true` or `false`.
- A list is given with commas, or by repeating the flag.
- A `HOSTNAME` variable that is no IP address is ignored, since Docker sets one.
- A flag that does nothing with the command, device or model in use gets a notice.
- A wrong flag exits with status 2, and a failure to start or to keep serving with 1.

The variables for the Hub and S3 are in [weights.md](weights.md), OpenTelemetry's in
[observability.md](observability.md), and SageMaker's conventions in [deploying.md](deploying.md).
"""


def reference() -> str:
    columns = ("Flag", "Default", "Meaning")
    sections = [_section(title, columns, map(_row, flags)) for title, flags in GROUPS.items()]
    ignored = [(f"--{flag.name}", flag.help) for flag in IGNORED] + [*IGNORED_VARIABLES.items()]
    refused = [(f"--{flag.name}", flag.help) for flag in REFUSED]
    for title, reasons in (
        ("Accepted with a notice, and no effect", ignored),
        ("Refused", refused),
    ):
        sections.append(_section(title, ("Flag or variable", "Why"), _by_reason(reasons)))
    return "\n".join([_INTRODUCTION, *sections])


def _row(flag: Flag) -> tuple[str, str, str]:
    default, meaning, shown = default_of(flag), f"{flag.help}.", flag.kind.metavar
    for name, mode in MODES.items():
        if flag.field in mode.defaults:
            default += f"; {name}: {mode.defaults[flag.field]}"
    if "|" in shown:
        meaning, shown = f"{meaning} One of {_code(shown.split('|'))}.", ""
    if aliases := [*flag.variants, *flag.also]:
        meaning += f" Also {_code(aliases)}."
    if not flag.own_variable:
        meaning += f" `{flag.field.upper()}` is not read."
    return _code([f"--{flag.name} {shown}".strip()]), default, meaning


def _by_reason(reasons: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Table rows, with the flags that have the same reason in one row."""
    return [
        (_code(name for name, reason_of_name in reasons if reason_of_name == reason), reason)
        for reason in dict.fromkeys(reason for _, reason in reasons)
    ]


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _section(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (columns, ["---"] * len(columns), *rows)]
    return f"## {title}\n\n{''.join(lines)}"


if __name__ == "__main__":
    print(reference(), end="")
