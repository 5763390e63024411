"""Where a tokenizer puts its special tokens around a text or a pair, and how the texts are cut.

`tokenizers` does both, but only by a setting of the whole tokenizer, which threads share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import tokenizers


@dataclass(frozen=True, slots=True)
class _Part:
    """A run of special tokens, or the place of the text with the index `text`."""

    text: int | None
    ids: tuple[int, ...]
    token_type: int


@dataclass(frozen=True, slots=True)
class InputLayout:
    """An input's parts in order, such as `[CLS] A [SEP] B [SEP]`."""

    parts: tuple[_Part, ...]

    @classmethod
    def of(cls, example: tokenizers.Encoding) -> Self:
        """The layout that an encoded text or pair shows."""
        tokens = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
        return cls(
            tuple(
                _Part(text, tuple(token[2] for token in run) if text is None else (), token_type)
                for (text, token_type), run in groupby(tokens, lambda token: token[:2])
            )
        )

    @classmethod
    def plain(cls, num_texts: int) -> Self:
        """The texts alone, with no special tokens."""
        return cls(tuple(_Part(index, (), index) for index in range(num_texts)))

    @property
    def num_special(self) -> int:
        return sum(len(part.ids) for part in self.parts)

    @property
    def prefix(self) -> list[int]:
        return list(self.parts[0].ids)

    @property
    def suffix(self) -> list[int]:
        return list(self.parts[-1].ids)

    def surrounds(self, ids: list[int]) -> bool:
        """Whether it has special tokens, and `ids` are one text between them."""
        inner = ids[len(self.prefix) : len(ids) - len(self.suffix)]
        return self.num_special > 0 and self.fill([inner])[0] == ids

    def fill(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """An input's token ids and token types."""
        ids: list[int] = []
        types: list[int] = []
        for part in self.parts:
            run = part.ids if part.text is None else texts[part.text]
            ids += run
            types += [part.token_type] * len(run)
        return ids, types


def longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens one text or two keep, when the longer is cut first, as in transformers."""
    if sum(lengths) <= room:
        return list(lengths)
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
