"""The recurrent part of `Ops`: its ops, their operands, and the rules by which they keep state.

A state is fp32 tensors [entries, ...], shaped by `specs/layers/recurrence.py`. A row uses the
entry `batch.state_table[slot]`, whose contents only the back end that wrote them can read.

- A row that starts at position 0 ignores what its entry holds. A padding row touches nothing.
- After a long row, the next starts where that one ended.
- After a short row of positions [p, p + n), the next may start anywhere from p to p + n. So its
  drafts can be rejected, and it can run twice, as it does when it is captured.

For that, a convolution keeps its inputs in a ring, by position. A scan keeps its matrix as it was
at some base position, and a log of the updates by the tokens from there on. A row first applies
those that precede it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.batch import Batch

L2_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys


@dataclass(frozen=True, slots=True)
class ScanState:
    """The state of `linear_attention` or `selective_scan`."""

    matrices: Tensor  # [entries, heads, key size, columns]
    logs: Tensor  # [entries, heads, SHORT_ROW, record]


@dataclass(frozen=True, slots=True)
class ConvParams:
    """The constants of a causal depthwise convolution."""

    weight: Tensor  # fp32 [taps, channels]; the last tap multiplies the token's own input
    bias: Tensor | None  # fp32 [channels]
    gated: bool = False  # the input is B|C|x and the result C * conv(B * x), not silu(conv(x))


@dataclass(frozen=True, slots=True)
class LinearAttentionParams:
    """The constants of a gated delta rule, or of Mamba-2, on this shard.

    Consecutive heads share a query and key head.
    """

    heads: int
    key_heads: int  # divides `heads`
    key_size: int
    value_size: int
    rate: Tensor  # fp32 [heads], negative: a token multiplies the matrix by exp(rate * step)
    step_bias: Tensor  # fp32 [heads]
    skip: Tensor | None = None  # fp32 [heads]: Mamba-2's D
    min_step: float = 0.0
    max_step: float = math.inf


@dataclass(frozen=True, slots=True)
class SelectiveScanParams:
    """The constants of Mamba's scan on this shard."""

    rate: Tensor  # fp32 [state size, channels], negative
    skip: Tensor  # fp32 [channels]


class RecurrentOps(ABC):
    """The ops that carry a state from token to token. A padding token's output is undefined."""

    @abstractmethod
    def causal_conv(
        self, x: Tensor, conv: ConvParams, ring: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """Convolves each channel with its last few inputs, which are 0 before position 0."""

    @abstractmethod
    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor | None,
        params: LinearAttentionParams,
        state: ScanState,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """For each token and head: S = decay * S + outer(k, update); out = q @ S + skip * v.

        step = softplus(dt + step_bias), clamped, and decay = exp(rate * step).
        Without `beta` it is Mamba-2: update = step * v.
        With it, the delta rule: update = sigmoid(beta) * (v - decay * k @ S), where k is scaled to
        length 1, and q to 1 / sqrt(key size).
        """

    @abstractmethod
    def selective_scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        params: SelectiveScanParams,
        state: ScanState,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """For each token: S = exp(rate * step) * S + outer(b, step * x); out = c @ S + skip * x.

        step = softplus(dt), for each channel.
        """
