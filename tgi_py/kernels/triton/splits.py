"""Flash decoding: a row's context is split among programs, and a second kernel merges them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.triton.rows import RowGroup
from tgi_py.kernels.triton.runtime import TritonRuntime

_MAX_SPLITS = 64
LOG2_E = tl.constexpr(1.4426950408889634)
# The first maximum score. -inf would give NaN when a query sees no key of its first tile.
LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_starts: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Combines the splits' results for one head of one token, by their log-sum-exp."""
    head, token, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    out_row = tl.load(row_starts + row) + token
    if out_row >= tl.load(row_starts + row + 1):
        return
    split, d = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    partial = ((row * tl.num_programs(1) + token) * tl.num_programs(0) + head) * splits + split
    lse = tl.load(partial_lse + partial, split < splits, other=float("-inf"))
    weights = tl.exp2(lse - tl.max(lse))
    valid = (split < splits)[:, None] & (d < SIZE)[None, :]
    results = tl.load(partials + partial[:, None] * SIZE + d[None, :], valid, other=0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + out_row.to(tl.int64) * out_stride + head * SIZE + d, merged, d < SIZE)


class ContextSplits:
    """The splits of one attention launch, and buffers for their results. Only short rows split.

    `programs` is the number that each row would have with no split.
    """

    def __init__(
        self, runtime: TritonRuntime, rows: RowGroup, programs: int, heads: int, size: int
    ) -> None:
        self.count = runtime.splits(programs * rows.num_rows, _MAX_SPLITS if rows.short else 1)
        self._grid, self._size = (heads, rows.max_tokens, rows.num_rows), size
        self.partials: Tensor | None = None
        self.partial_lse: Tensor | None = None
        if rows.short:
            results = rows.num_rows * rows.max_tokens * heads * self.count if self.count > 1 else 1
            self.partials = torch.empty(results, size, device=runtime.device)
            self.partial_lse = torch.empty(results, device=runtime.device)

    def merge(self, batch: Batch, out: Tensor) -> None:
        """With one split there is nothing to do: attention wrote to `out` itself."""
        if self.count > 1:
            _merge[self._grid](
                self.partials,
                self.partial_lse,
                self.count,
                out,
                out.stride(0),
                batch.row_starts,
                SIZE=self._size,
                BLOCK_S=_MAX_SPLITS,
                BLOCK_D=max(16, triton.next_power_of_2(self._size)),
            )
