"""The sampler: it turns a step's logits into tokens without waiting for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tgi_py.protocol.request import TopTokens
from tgi_py.settings import Settings
from tgi_py.shard.grammars.matcher import MaskRequest, fill_masks
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow
from tgi_py.shard.sampling.logprobs import LogprobTensors
from tgi_py.shard.transfer import download, upload, upload_floats

# The key of Kirchenbauer et al.'s watermark, so that existing detectors keep working.
_WATERMARK_KEY = 15485863


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    """A step's tokens and logprobs, one for each output. They are valid after its event."""

    tokens: Tensor
    logprobs: Tensor
    # Output -> (tensors, its index in them), where its request wants top-n or raw logprobs.
    details: dict[int, tuple[LogprobTensors, int]]

    def read(self) -> tuple[list[int], list[float]]:
        """The tokens, and the logprob that each one's request asked for."""
        logprobs = self.logprobs.tolist()
        for output, (tensors, index) in self.details.items():
            if not math.isnan(logprobs[output]):  # a NaN says that nothing could be sampled
                logprobs[output] = tensors.chosen[index].item()
        return self.tokens.tolist(), logprobs

    def top(self, output: int, top_n: int) -> TopTokens:
        tensors, index = self.details[output]
        return tensors.top(index, top_n)


class Sampler:
    """Applies watermarks, biases, penalties and token masks to the logits, then samples."""

    def __init__(self, model_runner: ModelRunner, settings: Settings) -> None:
        self._model_runner = model_runner
        self._ops = model_runner.ops
        self._runtime = model_runner.ops.runtime
        self._settings = settings
        # An asynchronous device starts the next step, and reuses the buffers, before they are read.
        self._copy_outputs = self._runtime.record_event() is not None

    def sample(self, rows: Sequence[ActiveRow], num_outputs: int) -> SamplerOutput:
        """Samples from the model runner's logits, and also leaves the tokens in its buffer."""
        ops, runtime = self._ops, self._runtime
        logits, batch, tokens, logprobs, sample, _ = self._model_runner.output_views(num_outputs)
        rows = [active for active in rows if active.row.num_outputs]
        requested = [(active, active.request.admit.logprob_options) for active in rows]
        raw_outputs = [
            output
            for active, options in requested
            if options.raw_logprobs
            for output in active.outputs
        ]
        processed_outputs = [
            output
            for active, options in requested
            if options.top_n and not options.raw_logprobs
            for output in active.outputs
        ]
        # Indexing copies, so these survive the in-place changes below.
        raw_logits = logits[upload(runtime, raw_outputs)] if raw_outputs else None

        for active in rows:
            self._add_biases(active, logits)
        if any(active.request.has_penalties for active in rows):
            ops.penalize(logits, batch)
        if any(map(_needs_mask, rows)):
            ops.apply_token_mask(logits, self._token_masks(rows, num_outputs))
        sample()

        processed_logits = logits[upload(runtime, processed_outputs)] if processed_outputs else None
        details: dict[int, tuple[LogprobTensors, int]] = {}
        for outputs, selected in ((raw_outputs, raw_logits), (processed_outputs, processed_logits)):
            if selected is not None:
                top_n = max(options.top_n for _, options in requested)
                tensors = LogprobTensors.gather(
                    runtime, selected.log_softmax(-1), tokens[upload(runtime, outputs)], top_n
                )
                details |= {output: (tensors, index) for index, output in enumerate(outputs)}
        if self._copy_outputs:
            tokens, logprobs = download(runtime, tokens), download(runtime, logprobs)
        return SamplerOutput(tokens, logprobs, details)

    def warm_up(self) -> None:
        """Launches each kind of op once, on padding, since a GPU loads a kernel on first use."""
        ops, runtime = self._ops, self._runtime
        logits, batch, tokens, _, sample, _ = self._model_runner.output_views(1)
        logits.zero_()
        first = upload(runtime, [0])
        logits[:, first] += upload_floats(runtime, [0.0])
        ops.penalize(logits, batch)
        ops.apply_token_mask(logits, self._token_masks([], 1))
        sample()
        top_n = self._settings.max_top_n_tokens
        LogprobTensors.gather(runtime, logits[first].log_softmax(-1), tokens[first], top_n)

    def _add_biases(self, active: ActiveRow, logits: Tensor) -> None:
        """Adds a request's watermark and `logit_bias` to its outputs' logits."""
        runtime, sampling = self._runtime, active.request.admit.sampling
        if sampling.watermark:
            previous_tokens = (active.request.tokens[-1], *active.row.drafts)
            for output, token in zip(active.outputs, previous_tokens, strict=True):
                green_list = upload(runtime, self._green_list(token))
                logits[output, green_list] += self._settings.watermark_delta
        if sampling.logit_bias:
            ids, biases = zip(*sampling.logit_bias, strict=True)
            own_logits = logits[active.outputs.start : active.outputs.stop]
            own_logits[:, upload(runtime, ids)] += upload_floats(runtime, biases)

    def _green_list(self, previous_token: int) -> np.ndarray:
        """The tokens that the watermark favours after this one."""
        vocab_size = self._model_runner.model.vocab_size
        generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous_token)
        shuffled = torch.randperm(vocab_size, generator=generator).numpy()
        return shuffled[: int(vocab_size * self._settings.watermark_gamma)]

    def _token_masks(self, rows: Sequence[ActiveRow], num_outputs: int) -> Tensor:
        """A bit for each token, set where it is allowed. An unconstrained output allows all."""
        masks = np.full((num_outputs, -(-self._model_runner.model.vocab_size // 32)), -1, np.int32)
        requests = [
            MaskRequest(active.request.matcher, active.row.drafts, active.first_output)
            for active in rows
            if active.request.matcher
        ]
        fill_masks(requests, masks)
        for active in rows:
            if token_filter := active.request.filter:
                own_masks = masks[active.outputs.start : active.outputs.stop]
                token_filter.restrict(
                    own_masks, active.first_position, active.request.tokens, active.row.drafts
                )
        return upload(self._runtime, masks)


def _needs_mask(active: ActiveRow) -> bool:
    request = active.request
    return bool(
        request.matcher or (request.filter and request.filter.applies_at(active.first_position))
    )
