"""Logprobs of the prompt's own tokens, computed chunk by chunk during prefill."""

from collections.abc import Iterator

from torch import Tensor

from tgi_py.protocol.step import RowResult
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow
from tgi_py.shard.sampling.logprobs import LogprobTensors
from tgi_py.shard.transfer import upload


def prompt_logits(
    model_runner: ModelRunner, row: BatchRow, first_token: int, prompt_length: int
) -> Iterator[tuple[int, Tensor]]:
    """Queues the logits of a row's tokens that a prompt token follows. Yields them by position.

    It goes in slices of the logits buffer's size, since a whole chunk's could take gigabytes.
    That overwrites the buffer, so the step must have been sampled already.
    """
    slice_size, end = len(model_runner.logits), min(row.start + row.num_tokens, prompt_length - 1)
    for start in range(row.start, end, slice_size):
        first, num_tokens = first_token + start - row.start, min(end - start, slice_size)
        yield start, model_runner.compute_logits(first, num_tokens, row.adapter_slot)


def score_prompt_chunk(model_runner: ModelRunner, active: ActiveRow) -> list[LogprobTensors]:
    """Queues the logprob of the prompt token that follows each of a row's tokens."""
    admit, runtime = active.request.admit, model_runner.ops.runtime
    options = admit.logprob_options
    slices = prompt_logits(model_runner, active.row, active.first_token, admit.prompt_length)
    return [
        LogprobTensors.gather(
            runtime,
            logits.log_softmax(-1),
            upload(runtime, admit.tokens[start + 1 : start + 1 + len(logits)]),
            options.num_prompt_top,
            options.prompt_ranks,
        )
        for start, logits in slices
    ]


def add_prompt_logprobs(result: RowResult, slices: list[LogprobTensors], top_n: int) -> None:
    """Reads what `score_prompt_chunk` queued into a row's result. Call it after the event."""
    result.prompt_logprobs = [logprob for part in slices for logprob in part.chosen.tolist()]
    ranks = [rank for part in slices if part.ranks is not None for rank in part.ranks.tolist()]
    result.prompt_ranks = ranks or None
    if top_n:
        result.prompt_top = [part.top(i, top_n) for part in slices for i in range(len(part.chosen))]
