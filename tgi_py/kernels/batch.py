"""The rows of one step, as kernels see them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

# A row of at most this many tokens is short: a decode token and its drafts, or the tail of
# a prefill. Kernels treat short rows as decode, and the others as prefill.
SHORT_ROW = 8


class BatchShape(NamedTuple):
    """The sizes of a step: all that its launches may depend on, and so the key of its capture."""

    tokens: int
    rows: int
    # These come first. A graph for prefill takes any mix of rows, and there it is `rows`.
    short_rows: int
    short_tokens: int  # no short row has more
    long_tokens: int  # no other row has more; 0 without any
    outputs: int  # tokens whose logits are computed
    adapters: bool = False  # whether any row has an adapter
    images: bool = False  # whether any row has a part of an image, or tokens that see ahead


@dataclass(frozen=True, slots=True)
class ImageRows:
    """The vision tower's output for a step's tokens. A text token's features are all 0."""

    features: Tensor  # [tokens, hidden for the embedding, and again for each deepstack layer]
    is_text: Tensor  # fp32 [tokens, 1]: 1, or 0 for an image's token
    # [tokens] as `Batch.slots`; for an image's token, a row of `history` that has only the pad id.
    token_slots: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """A step's inputs: contiguous int32 device tensors, at the same addresses in every step.

    Rows are ragged and lie end to end. Padding comes after them: a padding token has
    slot -1, position 0 and adapter -1; a padding row has no tokens, slot 0 and length 0.
    """

    shape: BatchShape
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    adapters: Tensor  # [tokens] adapter slot, or -1; the same throughout a row
    row_starts: Tensor  # [rows + 1] each row's first token
    row_slots: Tensor  # [rows]
    row_lengths: Tensor  # [rows] the context, this step's tokens included
    block_table: Tensor  # [all slots, max blocks]; stale beyond a slot's length
    history: Tensor  # [all slots, max tokens + 1] token ids by position
    state_table: Tensor | None = None  # [all slots] the index of each slot's recurrent state
    # By window, the block table of the layers that have it. It is also stale for blocks that lie
    # wholly before the window of a row's first token: those were freed, and must not be read.
    window_tables: Mapping[int | None, Tensor] = field(default_factory=dict)
    # M-RoPE: [tokens, 3], each token's (time, row, column) less its position.
    rope_offsets: Tensor | None = None
    # The next two are only in steps whose shape has `images`.
    images: ImageRows | None = None
    # [tokens] the last position that a token attends to, in the layers that see ahead. Within a
    # row it never decreases, and it lies between the token's own position and the row's last.
    last_visible: Tensor | None = None
    # Where a back end keeps what it derives from the rows, for the later layers. It must last for
    # one forward pass only, since the next step has other rows in the same tensors.
    memo: dict[Hashable, Any] | None = None

    def attends_until(self, sees_ahead: bool) -> Tensor:
        """[tokens] the last position that each token attends to, in a layer of either kind."""
        return self.last_visible if sees_ahead and self.last_visible is not None else self.positions

    def for_window(self, window: int | None) -> "Batch":
        """This batch with the block table of a window's layers, if they have one of their own."""
        table = self.window_tables.get(window)
        return self if table is None else replace(self, block_table=table)


class SamplingField(IntEnum):
    """Columns of `SamplingBatch.sampling_params`."""

    TEMPERATURE = 0  # 0 is greedy, and then the next five do not count
    TOP_K = 1  # 0 is off
    TOP_P = 2
    MIN_P = 3  # 0 is off
    TYPICAL_P = 4
    DRAW = 5  # the row's random number, uniform in [0, 1)
    REPETITION = 6  # the three penalties
    FREQUENCY = 7
    PRESENCE = 8


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The sampling inputs for each row of logits. A padding row is greedy, with slot -1."""

    sampling_params: Tensor  # [outputs, len(SamplingField)] fp32
    slots: Tensor  # [outputs] int32
    lengths: Tensor  # [outputs] int32: the chosen token follows history[slot, :length]
    penalty_start: Tensor  # [outputs] int32: frequency and presence count from this position
    history: Tensor  # as in `Batch`
