"""From a step's logits to its tokens, with no wait for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_py.protocol.request import TopTokens
from tgi_py.settings import Settings
from tgi_py.shard.inputs import Row
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import RequestState
from tgi_py.shard.sampling.grammars import fill_masks
from tgi_py.shard.sampling.logprobs import Scores
from tgi_py.shard.transfer import download, upload, upload_floats

# The key of Kirchenbauer et al.'s watermark, so that existing detectors keep working.
_WATERMARK_KEY = 15485863


class Running(NamedTuple):
    """A slot's row in a step."""

    slot: RequestState
    row: Row
    answers: int  # which row of the plan
    first_token: int
    first_output: int

    @property
    def outputs(self) -> range:
        return range(self.first_output, self.first_output + self.row.outputs)


@dataclass(frozen=True, slots=True)
class Samples:
    """Read after an event."""

    tokens: Tensor
    logprobs: Tensor
    scores: dict[int, tuple[Scores, int]]  # by output, where a request asked for more

    def read(self) -> tuple[list[int], list[float]]:
        logprobs = self.logprobs.tolist()
        for output, (scores, row) in self.scores.items():
            logprobs[output] = scores.chosen[row].item()
        return self.tokens.tolist(), logprobs

    def top(self, output: int, top_n: int) -> TopTokens:
        scores, row = self.scores[output]
        return scores.top(row, top_n)


class Sampler:
    def __init__(self, model_runner: ModelRunner, settings: Settings) -> None:
        self._model_runner = model_runner
        self._ops = model_runner.ops
        self._settings = settings
        # With steps in flight, the next one may overwrite the buffers.
        self._in_flight = self._ops.runtime.record_event() is not None

    def sample(self, running: Sequence[Running], count: int) -> Samples:
        """Also leaves the tokens in the stepper's buffer."""
        ops = self._ops
        logits, choices, tokens, logprobs, sample, _ = self._model_runner.views(count)
        running = [entry for entry in running if entry.row.outputs]
        reports = [(entry, entry.slot.admit.logprob_options) for entry in running]
        raw = [o for entry, report in reports if report.raw_logprobs for o in entry.outputs]
        processed = [
            output
            for entry, report in reports
            if report.top_n and not report.raw_logprobs
            for output in entry.outputs
        ]
        before = logits[upload(ops, raw)] if raw else None

        for entry in running:
            self._bias(entry, logits)
        if any(entry.slot.penalized for entry in running):
            ops.penalize(logits, choices)
        if any(entry.slot.matcher for entry in running):
            ops.apply_token_mask(logits, self._masks(running, count))
        sample()

        after = logits[upload(ops, processed)] if processed else None
        scores: dict[int, tuple[Scores, int]] = {}
        for outputs, rows in ((raw, before), (processed, after)):
            if rows is not None:
                top_n = max(report.top_n for _, report in reports)
                found = Scores.of(ops, rows.log_softmax(-1), tokens[upload(ops, outputs)], top_n)
                scores |= {output: (found, row) for row, output in enumerate(outputs)}
        if self._in_flight:
            tokens, logprobs = download(ops, tokens), download(ops, logprobs)
        return Samples(tokens, logprobs, scores)

    def rehearse(self) -> None:
        """Launches each kind of op once, on padding: a GPU loads its code on first use."""
        ops = self._ops
        logits, choices, tokens, _, sample, _ = self._model_runner.views(1)
        logits.zero_()
        first = upload(ops, [0])
        logits[:, first] += upload_floats(ops, [0.0])
        ops.penalize(logits, choices)
        ops.apply_token_mask(logits, self._masks([], 1))
        sample()
        Scores.of(
            ops, logits[first].log_softmax(-1), tokens[first], self._settings.max_top_n_tokens
        )

    def _bias(self, entry: Running, logits: Tensor) -> None:
        ops, sampling = self._ops, entry.slot.admit.sampling
        if sampling.watermark:
            previous = (entry.slot.tokens[-1], *entry.row.drafts)
            for output, token in zip(entry.outputs, previous, strict=True):
                logits[output, upload(ops, self._green_list(token))] += (
                    self._settings.watermark_delta
                )
        if sampling.logit_bias:
            ids, biases = zip(*sampling.logit_bias, strict=True)
            rows = logits[entry.outputs.start : entry.outputs.stop]
            rows[:, upload(ops, ids)] += upload_floats(ops, biases)

    def _green_list(self, previous: int) -> np.ndarray:
        size = self._model_runner.model.vocab_size
        generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous)
        shuffled = torch.randperm(size, generator=generator).numpy()
        return shuffled[: int(size * self._settings.watermark_gamma)]

    def _masks(self, running: Sequence[Running], count: int) -> Tensor:
        masks = np.full((count, -(-self._model_runner.model.vocab_size // 32)), -1, np.int32)
        states = [
            (state, output)
            for entry in running
            if entry.slot.matcher
            for output, state in enumerate(
                entry.slot.matcher.states(entry.row.drafts), entry.first_output
            )
        ]
        fill_masks(states, masks)
        return upload(self._ops, masks)
