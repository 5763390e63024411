"""Logprobs of the prompt's own tokens, computed chunk by chunk during prefill."""

from tgi_py.protocol.step import RowResult
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow
from tgi_py.shard.sampling.logprobs import LogprobTensors
from tgi_py.shard.transfer import upload


def score_prompt_chunk(model_runner: ModelRunner, active: ActiveRow) -> list[LogprobTensors]:
    """Queues the logprob of the prompt token that follows each of a row's tokens.

    It goes in slices of the logits buffer's size, since a whole chunk's could take gigabytes.
    That overwrites the buffer, so the step must have been sampled already.
    """
    row, admit, runtime = active.row, active.request.admit, model_runner.ops.runtime
    slice_size, options = len(model_runner.logits), admit.logprob_options
    end = min(row.start + row.num_tokens, admit.prompt_length - 1)
    slices = []
    for start in range(row.start, end, slice_size):
        num_tokens = min(end - start, slice_size)
        first_token = active.first_token + start - row.start
        logits = model_runner.compute_logits(first_token, num_tokens, row.adapter_slot)
        targets = upload(runtime, admit.tokens[start + 1 : start + 1 + num_tokens])
        slices.append(
            LogprobTensors.gather(
                runtime,
                logits.log_softmax(-1),
                targets,
                options.num_prompt_top,
                options.prompt_ranks,
            )
        )
    return slices


def add_prompt_logprobs(result: RowResult, slices: list[LogprobTensors], top_n: int) -> None:
    """Reads what `score_prompt_chunk` queued into a row's result. Call it after the event."""
    result.prompt_logprobs = [logprob for part in slices for logprob in part.chosen.tolist()]
    ranks = [rank for part in slices if part.ranks is not None for rank in part.ranks.tolist()]
    result.prompt_ranks = ranks or None
    if top_n:
        result.prompt_top = [part.top(i, top_n) for part in slices for i in range(len(part.chosen))]
