"""The tokens that a request rules out by `allowed_token_ids`, `bad_words` and `min_tokens`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Self

import numpy as np

from tgi_py.protocol.step import Admit


class TokenFilter:
    """Clears bits in a request's token masks, after its grammar has filled them.

    A mask depends only on its position and on the tokens before it, so the filter needs no
    rollback for a rejected draft, and none of its state must survive a preemption.
    """

    @classmethod
    def of(cls, admit: Admit, end_token_ids: Collection[int]) -> Self | None:
        """None if the request rules nothing out."""
        sampling = admit.sampling
        is_needed = sampling.allowed_token_ids or sampling.bad_words or sampling.min_tokens
        return cls(admit, end_token_ids) if is_needed else None

    def __init__(self, admit: Admit, end_token_ids: Collection[int]) -> None:
        sampling = admit.sampling
        self._prompt_length = admit.prompt_length
        self._min_length = admit.prompt_length + sampling.min_tokens
        self._end_token_ids = end_token_ids
        self._allowed_ids = sampling.allowed_token_ids
        self._allowed_mask: np.ndarray | None = None  # made with the first mask, at its width
        # A bad word's last token is banned after its other tokens.
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in sampling.bad_words:
            self._banned_after[tuple(prefix)].append(last)
        self._prefix_lengths = {len(prefix) for prefix in self._banned_after}
        self._max_prefix_length = max(self._prefix_lengths, default=0)
        self.needs_last_token = self._max_prefix_length > 0
        self.allowed_nothing = False  # whether one of its masks has been empty

    def applies_at(self, position: int) -> bool:
        return bool(self._allowed_ids or self._banned_after) or position < self._min_length

    def restrict(
        self, masks: np.ndarray, position: int, tokens: list[int], drafts: Sequence[int]
    ) -> None:
        """masks: int32 [1 + drafts, words], for the token at `position` and one after each draft.

        `tokens` is the sequence before `position`. It may lag, unless `needs_last_token` is set.
        """
        masks = masks.view(np.uint32)
        if self._allowed_ids:
            if self._allowed_mask is None:
                self._allowed_mask = _bitmask(self._allowed_ids, masks.shape[1])
            masks &= self._allowed_mask
        recent = tokens[max(self._prompt_length, position - self._max_prefix_length) :]
        for index, mask in enumerate(masks):
            before = (*recent, *drafts[:index])
            for length in (length for length in self._prefix_lengths if length <= len(before)):
                _clear(mask, self._banned_after.get(before[len(before) - length :], ()))
            self.allowed_nothing |= not mask.any()
            if position + index < self._min_length:
                without_end = mask.copy()
                _clear(without_end, self._end_token_ids)
                if without_end.any():  # a grammar that is complete ends the output all the same
                    mask[:] = without_end


def _bitmask(token_ids: Sequence[int], num_words: int) -> np.ndarray:
    bits = np.zeros(32 * num_words, np.uint8)
    bits[list(token_ids)] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _clear(mask: np.ndarray, token_ids: Iterable[int]) -> None:
    for token in token_ids:
        if token // 32 < len(mask):  # a tokenizer may have an end token that the model lacks
            mask[token // 32] &= 0xFFFFFFFF ^ 1 << token % 32
