"""Which steps are replayed as graphs, and which are run before serving."""

from collections.abc import Sequence

from tgi_py.kernels.batch import SHORT_ROW, BatchShape
from tgi_py.kernels.triton.tiles import FUSED_TOKENS

DEFAULT_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)
_MOST_DRAFT_TOKENS = 256  # in a graph; a larger step has no use for drafts
# cuBLAS chooses a kernel by the token count, and CUDA loads each kernel on its first use. So the
# warm-up runs every count that a step can have. To keep those few, a step of more than
# `_EXACT_TOKENS` is padded to a multiple of `_TOKEN_MULTIPLE`.
_EXACT_TOKENS = 512
_TOKEN_MULTIPLE = 64


def graph_shapes(
    buckets: Sequence[int], rows: int, tokens: int, row_tokens: int
) -> list[BatchShape]:
    """Steps of short rows alone, the smallest first."""
    sizes = {min(size, rows, tokens) for size in buckets if size > 0}
    return sorted(
        BatchShape(size * each, size, size, each, 0, size * each, adapters)
        for size in sizes
        for each in {1, row_tokens}
        for adapters in (False, True)
        if each == 1 or size * each <= min(tokens, _MOST_DRAFT_TOKENS)
    )


def smallest_fit(graphs: Sequence[BatchShape], step: BatchShape) -> BatchShape | None:
    for graph in () if step.long_tokens else graphs:
        fits = graph.rows >= step.rows and graph.short_tokens >= step.short_tokens
        if fits and graph.adapters == step.adapters:
            return graph
    return None


def padded_tokens(tokens: int, most: int) -> int:
    """The size at which an eager step runs, where no step has more than `most` tokens."""
    if tokens <= _EXACT_TOKENS or tokens >= most:
        return tokens
    return min(tokens + -tokens % _TOKEN_MULTIPLE, most)


def eager_shapes(tokens: int) -> list[BatchShape]:
    """One row at every doubling of its length: no Triton kernel is chosen on a finer scale."""
    counts = {min(1 << power, tokens) for power in range(tokens.bit_length() + 1)}
    return [
        BatchShape(count, 1, 1, count, 0, count, adapters)
        if count <= SHORT_ROW
        else BatchShape(count, 1, 0, 0, count, min(count, FUSED_TOKENS + 1), adapters)
        for count in sorted(counts)
        for adapters in (False, True)
    ]
