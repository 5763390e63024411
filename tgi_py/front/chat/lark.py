"""Builds a grammar in llguidance's Lark dialect, from masked markers and free text."""

from collections.abc import Iterable
from itertools import groupby

from tgi_py.front.chat.markers import MASKED_TOKEN, ControlTokens, Trigger, pattern

ANY_TEXT = "/(?s:.*)/"


class LarkBuilder:
    """A growing list of rules. The methods return expressions, to be used in other rules."""

    def __init__(self, controls: ControlTokens) -> None:
        self.controls = controls
        # Without this, llguidance allows only the tokenizer's own split of a forced text.
        self._lines = ['%llguidance {"no_forcing": true}']
        self._names: dict[tuple[str, str, str], str] = {}
        self._num_names = 0

    def text(self, start: str) -> str:
        """The whole grammar, with `start` as its first rule."""
        return "\n".join([*self._lines, f"start: {start}"])

    def new_name(self, prefix: str = "r") -> str:
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str, options: str = "", prefix: str = "r") -> str:
        """The name of a rule with this body, which is defined only once."""
        key = (prefix, options, body)
        if key not in self._names:
            name = self._names[key] = self.new_name(prefix)
            self.define(f"{name}[{options}]" if options else name, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        """One lexeme, in which `&` and `~` can be used."""
        return self.rule(body, prefix="T")

    def marker(self, masked: str, name: str = "", *, exact_end: bool = False) -> str:
        """A marker's lexemes and control tokens. The arguments are those of `pattern`."""
        pieces = MASKED_TOKEN.split(masked)
        return " ".join(
            self._token(piece)
            if index % 2
            else f"/{pattern(piece, name, exact_end=exact_end and index == len(pieces) - 1)}/"
            for index, piece in enumerate(pieces)
            if piece
        )

    def free_text(self, without: str = "", special: bool = True) -> str:
        """Any text, with any control tokens except those in the masked text `without`."""
        return f"{self._until_last_token(without, special)} {self.terminal('/(?s:.+)/')}?"

    def until(
        self, trigger: Trigger, name: str = "", without: str = "", special: bool = True
    ) -> str:
        """Free text, up to and including the first occurrence of the trigger's core."""
        if trigger.is_token:
            return f"{self.free_text(without + trigger.core, special)} {self._token(trigger.core)}"
        lazy = self.rule(f"{ANY_TEXT} /{pattern(trigger.core, name)}/", "lazy")
        return f"{self._until_last_token(without, special)} {lazy}"

    def _until_last_token(self, without: str, special: bool) -> str:
        controls = self.controls
        excluded = {controls.id_by_mask[mask] for mask in MASKED_TOKEN.findall(without)}
        excluded |= controls.eos_ids if special else controls.eos_ids | controls.special_ids
        key = ("tokens", str(special), "".join(sorted(set(MASKED_TOKEN.findall(without)))))
        if key not in self._names:
            ranges = _ranges(set(controls.id_by_text.values()) - excluded)
            text = self.terminal("/(?s:.+)/")
            self._names[key] = self.rule(f"({text}? <[{ranges}]>)*") if ranges else ""
        return self._names[key]

    def _token(self, mask: str) -> str:
        return f"<[{self.controls.id_by_mask[mask]}]>"


def _ranges(ids: Iterable[int]) -> str:
    """Token ids as `1-3,7-7`."""
    runs = groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    return ",".join(f"{run[0][1]}-{run[-1][1]}" for run in (list(group) for _, group in runs))
