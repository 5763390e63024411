"""The step shapes that are captured as CUDA graphs, and those that are only warmed up."""

from collections.abc import Sequence

from tgi_py.kernels.batch import SHORT_ROW, BatchShape
from tgi_py.kernels.triton.tiles import FUSED_TOKENS

DEFAULT_GRAPH_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)
_MAX_DRAFT_GRAPH_TOKENS = 256  # in a graph; a larger step has no use for drafts
# cuBLAS chooses a kernel by the token count, and CUDA loads each kernel on its first use. So the
# warm-up runs every count that a step can have. To keep those few, a step of more than
# `_EXACT_TOKENS` is padded to a multiple of `_TOKEN_MULTIPLE`.
_EXACT_TOKENS = 512
_TOKEN_MULTIPLE = 64


def graph_shapes(
    batch_sizes: Sequence[int], max_rows: int, max_tokens: int, tokens_per_row: int
) -> list[BatchShape]:
    """The decode shapes to capture, with and without drafts and adapters, smallest first."""
    sizes = {min(size, max_rows, max_tokens) for size in batch_sizes if size > 0}
    return sorted(
        BatchShape(size * row_length, size, size, row_length, 0, size * row_length, adapters)
        for size in sizes
        for row_length in {1, tokens_per_row}
        for adapters in (False, True)
        if row_length == 1 or size * row_length <= min(max_tokens, _MAX_DRAFT_GRAPH_TOKENS)
    )


def smallest_fit(graphs: Sequence[BatchShape], step: BatchShape) -> BatchShape | None:
    """The first of `graphs` that holds the step. One with a prefill row or images has none."""
    for graph in () if step.long_tokens or step.images else graphs:
        fits = graph.rows >= step.rows and graph.short_tokens >= step.short_tokens
        if fits and graph.adapters == step.adapters:
            return graph
    return None


def padded_tokens(tokens: int, max_tokens: int) -> int:
    """The size at which an eager step runs, where no step has more than `max_tokens`."""
    if tokens <= _EXACT_TOKENS or tokens >= max_tokens:
        return tokens
    return min(tokens + -tokens % _TOKEN_MULTIPLE, max_tokens)


def eager_shapes(max_tokens: int) -> list[BatchShape]:
    """Warm-up steps of one row, doubling in length: no Triton kernel is chosen more finely."""
    counts = {min(1 << power, max_tokens) for power in range(max_tokens.bit_length() + 1)}
    return [
        BatchShape(count, 1, 1, count, 0, count, adapters)
        if count <= SHORT_ROW
        else BatchShape(count, 1, 0, 0, count, min(count, FUSED_TOKENS + 1), adapters)
        for count in sorted(counts)
        for adapters in (False, True)
    ]
