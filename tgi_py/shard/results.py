"""Turns what a launched step left on the device into the `RowResult`s that the front gets."""

from dataclasses import dataclass

from torch import Tensor

from tgi_py.kernels.runtime import Event
from tgi_py.protocol.step import RowResult
from tgi_py.shard.request_state import ActiveRow
from tgi_py.shard.sampling.logprobs import LogprobTensors
from tgi_py.shard.sampling.prompt_logprobs import add_prompt_logprobs
from tgi_py.shard.sampling.sampler import SamplerOutput


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    """A step that has been queued on the device, and whose outputs may not be there yet."""

    num_plan_rows: int
    rows: list[ActiveRow]  # in batch order, and without the rows of finished requests
    sampled: SamplerOutput | None
    prompt_logprobs: dict[int, list[LogprobTensors]]  # by index in the plan
    pooled: dict[int, Tensor]  # likewise
    event: Event | None  # None where the device is synchronous
    started_at: float

    def commit(self) -> tuple[list[RowResult], int]:
        """Waits for the device, and appends each row's tokens to its request.

        Returns a result for every row of the plan, in its order, and the number of drafts run.
        """
        if self.event:
            self.event.synchronize()
        sampled = self.sampled
        tokens, logprobs = sampled.read() if sampled else ([], [])
        results = [RowResult()] * self.num_plan_rows
        num_draft_tokens = 0
        for request, row, plan_index, _, first in self.rows:
            end = first + row.num_outputs
            result = request.commit(row, tokens[first:end], logprobs[first:end])
            results[plan_index] = result
            num_draft_tokens += len(row.drafts)
            top_n = request.admit.logprob_options.top_n
            if top_n and sampled and result.tokens:
                result.top = [sampled.top(first + i, top_n) for i in range(len(result.tokens))]
            if slices := self.prompt_logprobs.get(plan_index):
                add_prompt_logprobs(result, slices, request.admit.logprob_options.num_prompt_top)
            if plan_index in self.pooled:
                result.pooled = self.pooled[plan_index].numpy().tobytes()
        return results, num_draft_tokens
