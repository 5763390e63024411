"""Runs a drafter's forward passes between the target's steps, and samples its drafts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, BatchShape
from tgi_py.kernels.runtime import Replay
from tgi_py.shard.inputs import BatchRow, shape_of
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import RequestState
from tgi_py.shard.speculation.proposer import MAX_DRAFTING_TOKENS
from tgi_py.shard.transfer import download, upload, upload_floats

_MAX_LAZY_CAPTURES = 128


class Draft(NamedTuple):
    """A drafted token, with its probability under the drafter."""

    token: int
    confidence: float


class DraftRunner:
    """Borrows the target's input buffers, which are idle between its steps.

    `forward(shape)` reads them, and fills `logits`. With a `lookahead` of 1, a row's token at
    position i is the sequence's token i + 1, as an MTP head takes it.
    """

    def __init__(
        self,
        target: ModelRunner,
        forward: Callable[[BatchShape], None],
        logits: Tensor,
        max_tokens: int,
        lookahead: int = 0,
    ) -> None:
        self._target, self._ops, self._runtime = target, target.ops, target.ops.runtime
        self._forward, self._logits = forward, logits
        self._max_tokens, self._lookahead = max_tokens, lookahead
        self._graphs: dict[BatchShape | None, Replay] = {}
        self._lazy_captures = lru_cache(_MAX_LAZY_CAPTURES)(self._capture_if_cheap)

    def run(self, rows: Mapping[RequestState, BatchRow]) -> dict[RequestState, Draft]:
        """Runs one pass, and waits for the draft of each row that has an output.

        A draft is sampled as the real token will be, with the same random number. So the two are
        equal wherever the models agree, at any temperature.
        """
        ordered = sorted(rows.items(), key=lambda entry: entry[1].num_tokens > SHORT_ROW)
        ends = {request: row.start + row.num_tokens for request, row in ordered if row.num_outputs}
        batch_rows = [row for _, row in ordered]
        self._target.inputs.fill(
            batch_rows,
            [request.sampling_params(end + self._lookahead) for request, end in ends.items()],
            [max(request.penalty_start - self._lookahead, 0) for request in ends],
        )
        shape = shape_of(batch_rows)
        (self._graphs.get(self._runtime.bucket(shape)) or self._lazy_captures(shape))()
        if not ends:
            return {}
        for output, request in enumerate(ends):
            self._add_bias(request, output)
        drafts = self._sample(len(ends), any(request.has_penalties for request in ends))
        return dict(zip(ends, drafts, strict=True))

    def warm_up(self, shapes: Sequence[BatchShape]) -> None:
        """Runs those of the target's warm-up shapes that fit, and captures the decode ones."""
        self._graphs.clear()
        self._lazy_captures.cache_clear()
        self._target.inputs.fill([])
        for shape in shapes:
            if shape.adapters or shape.images or shape.tokens > self._max_tokens:
                continue
            if shape.long_tokens or self._runtime.bucket(shape) != shape:
                self._forward(shape)
            elif shape.rows <= MAX_DRAFTING_TOKENS and shape not in self._graphs:
                self._graphs[shape] = self._runtime.capture(partial(self._forward, shape))
        if shapes:
            self._sample(1, penalize=True)

    def _capture_if_cheap(self, shape: BatchShape) -> Replay:
        tokens = min(self._runtime.padded_tokens(shape.tokens), self._max_tokens)
        return self._runtime.capture_if_cheap(partial(self._forward, shape._replace(tokens=tokens)))

    def _add_bias(self, request: RequestState, output: int) -> None:
        width, runtime = self._logits.shape[1], self._runtime
        if biased := [entry for entry in request.admit.sampling.logit_bias if entry[0] < width]:
            ids, biases = zip(*biased, strict=True)
            self._logits[output, upload(runtime, ids)] += upload_floats(runtime, biases)

    def _sample(self, num_outputs: int, penalize: bool) -> list[Draft]:
        ops, logits = self._ops, self._logits[:num_outputs]
        _, batch, tokens, logprobs, *_ = self._target.output_views(num_outputs)
        if penalize:
            ops.penalize(logits, replace(batch, history=batch.history[:, self._lookahead :]))
        ops.sample(logits, batch, tokens, logprobs)
        if not self._runtime.policy.host_visible:
            tokens, logprobs = download(self._runtime, tokens), download(self._runtime, logprobs)
        if event := self._runtime.record_event():
            event.synchronize()
        # A NaN says that the drafter's logits were not finite.
        confidences = (0.0 if math.isnan(value) else math.exp(value) for value in logprobs.tolist())
        return list(map(Draft, tokens.tolist(), confidences))
