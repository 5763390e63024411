"""The step shapes that are captured as CUDA graphs, and those that are only warmed up."""

from collections.abc import Sequence

from tgi_py.kernels.batch import SHORT_ROW, BatchShape
from tgi_py.kernels.runtime import GPU_POLICY
from tgi_py.kernels.triton.tiles import FUSED_TOKENS

DEFAULT_GRAPH_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)
_MAX_DRAFT_GRAPH_TOKENS = 256  # in a graph; a larger step has no use for drafts
# Up to about 128 tokens, padding is free: the step's time goes to reading the weights.
_MIXED_GRAPH_TOKENS = (32, 64, 128, 192, 256, 320, 384, 448, 512, 576, 640, 768, 896, 1024)
# A graph launches programs for as many rows as it can take. Those of absent rows end at once, but
# hundreds of them add up, so steps with few rows have graphs of their own.
_FEW_ROWS = 64
# cuBLAS chooses a kernel by the token count, and CUDA loads each kernel on its first use. So the
# warm-up runs every count that a step can have. To keep those few, a step of more than
# `_EXACT_TOKENS` is padded to a multiple of `_TOKEN_MULTIPLE`.
_EXACT_TOKENS = 512
_TOKEN_MULTIPLE = 64


def graph_shapes(
    batch_sizes: Sequence[int], max_rows: int, max_tokens: int, tokens_per_row: int
) -> list[BatchShape]:
    """The shapes to capture, with and without adapters, in order of preference."""
    sizes = {min(size, max_rows, max_tokens) for size in batch_sizes if size > 0}
    if not sizes:
        return []
    graphs = _decode_shapes(sizes, max_tokens, tokens_per_row)
    if max_tokens > SHORT_ROW:
        graphs += _mixed_shapes(max(sizes), max_tokens)
    return [shape._replace(adapters=adapters) for shape in graphs for adapters in (False, True)]


def _decode_shapes(sizes: set[int], max_tokens: int, tokens_per_row: int) -> list[BatchShape]:
    return sorted(
        BatchShape(size * row_length, size, size, row_length, 0, size * row_length)
        for size in sizes
        for row_length in {1, tokens_per_row}
        if row_length == 1 or size * row_length <= min(max_tokens, _MAX_DRAFT_GRAPH_TOKENS)
    )


def _mixed_shapes(max_rows: int, max_tokens: int) -> list[BatchShape]:
    """Graphs for any mix of prefill and decode rows.

    They leave out the LM head, which would have to run for as many rows as the graph can take.
    """
    graphs = set()
    for row_limit in (min(_FEW_ROWS, max_rows), max_rows):
        for size in _MIXED_GRAPH_TOKENS:
            tokens = min(size, max_tokens)
            rows = min(row_limit, tokens)
            graphs.add(BatchShape(tokens, rows, rows, SHORT_ROW, tokens, 0))
            if size >= GPU_POLICY.min_prefill_tokens + row_limit:
                break
    return sorted(graphs)


def smallest_fit(graphs: Sequence[BatchShape], step: BatchShape) -> BatchShape | None:
    """The first of `graphs` that holds the step. One with images has none."""
    for graph in () if step.images else graphs:
        if (
            graph.tokens >= step.tokens
            and graph.rows >= step.rows
            and graph.short_tokens >= step.short_tokens
            and graph.long_tokens >= step.long_tokens
            and graph.adapters == step.adapters
        ):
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
