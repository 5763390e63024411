"""Reads the keywords of `LLM(...)`, which are the flags of `tgi-py serve`."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from tgi_py.errors import Fault
from tgi_py.front.startup.configure import Configuration, configure
from tgi_py.settings.flags import FLAGS, FlagReader
from tgi_py.settings.notices import unread_flags
from tgi_py.settings.retired import IGNORED, REFUSED

# A library says nothing unless something is wrong.
_DEFAULTS = {"mode": "openai", "log_level": "warn"}
_FLAGS = {name: flag for flag in FLAGS for name in flag.spellings if name.startswith("--")}
_IGNORED = {f"--{flag.name}": flag.help for flag in IGNORED}
_REFUSED = {f"--{flag.name}": flag.help for flag in REFUSED}


def read_keywords(keywords: Mapping[str, object]) -> Configuration:
    """A keyword that is None counts as left out. Raises `Faults`, with all that is wrong.

    The flags' environment variables are not read: in a job started by torchrun or Slurm, `RANK`
    and `WORLD_SIZE` belong to the caller.
    """
    values: dict[str, Any] = dict(_DEFAULTS)
    faults, notices, given = [], [], []
    keyword_of: dict[str, str] = {}  # by field
    for keyword, value in keywords.items():
        name = f"--{keyword.replace('_', '-')}"
        try:
            if name not in _FLAGS | _IGNORED | _REFUSED:
                raise _unknown(keyword)
            if value is None:
                continue
            if name in _REFUSED:
                problem = f"{keyword} is refused, since {_REFUSED[name]}"
                raise Fault("flag-refused", problem, "leave it out")
            if name in _IGNORED:
                notices.append(f"{keyword} has no effect: {_IGNORED[name]}")
                continue
            flag = _FLAGS[name]
            if (parsed := flag.kind_of(name).convert(keyword, value)) is None:
                continue
            earlier = keyword_of.setdefault(flag.field, keyword)
            if earlier != keyword and values[flag.field] != parsed:
                problem = f"{earlier} and {keyword} are one setting"
                raise Fault("flags-conflict", problem, "give only one")
            values[flag.field] = parsed
            given.append(name)
        except Fault as fault:
            faults.append(fault)
    return configure(values, faults, notices + unread_flags(FlagReader.OFFLINE, given))


def _unknown(keyword: str) -> Fault:
    near = get_close_matches(keyword, [name[2:].replace("-", "_") for name in _FLAGS], 1, 0.7)
    remedy = f"try {near[0]}" if near else "the keywords are the flags of `tgi-py serve --help`"
    return Fault("unknown-flag", f"There is no setting {keyword}", remedy)
