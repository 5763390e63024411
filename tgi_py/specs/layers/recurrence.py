"""What the recurrent mixers share: the causal convolution, and the shapes of their state.

A state cannot be rewound, yet the drafts in a short row may be rejected. So a state is kept at the
position where that row began, with a log of the row's tokens, and the next row applies those that
were accepted. `kernels/recurrent.py` states the rules that every back end follows.
"""

from dataclasses import dataclass

from tgi_py.specs.layers.base import LayerSite
from tgi_py.specs.pieces import Parameter

LOG_TOKENS = 8  # the most tokens in a short row
LOG_SCALARS = 16  # floats that end each record of a log: one cache line
SCAN_CHANNELS = 64  # channels of a selective scan that share a log

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ConvLayout:
    """One shard's channels of a causal depthwise convolution."""

    weight: Parameter  # [channels, 1, taps]
    bias: Parameter | None

    @classmethod
    def of(
        cls, site: LayerSite, module: str, channels: int, taps: int, bias: bool, *rows: range
    ) -> "ConvLayout":
        return cls(
            site.parameter(f"{module}.weight", channels, 1, taps, rows=rows),
            site.parameter(f"{module}.bias", channels, rows=rows) if bias else None,
        )

    @property
    def channels(self) -> int:
        return self.weight.local_shape[0]

    @property
    def state_shape(self) -> Shape:
        """A ring of inputs by position: a short row's, and those that its first token reads."""
        return self.weight.shape[-1] - 1 + LOG_TOKENS, self.channels


def linear_attention_shapes(heads: int, key_size: int, value_size: int) -> tuple[Shape, Shape]:
    """Each head's matrix, and its log. A record of the log is key | update | scalars."""
    columns = value_size + -value_size % LOG_SCALARS  # whole vectors, for the CPU
    return (heads, key_size, columns), (heads, LOG_TOKENS, key_size + columns + LOG_SCALARS)


def selective_scan_shapes(channels: int, state_size: int) -> tuple[Shape, Shape]:
    """The matrix and the log of each group of channels. A record is B | update | step | scalars."""
    groups = -(-channels // SCAN_CHANNELS)
    record = state_size + 2 * SCAN_CHANNELS + LOG_SCALARS
    return (groups, state_size, SCAN_CHANNELS), (groups, LOG_TOKENS, record)


def shifted(rows: range, offset: int) -> range:
    return range(rows.start + offset, rows.stop + offset)
