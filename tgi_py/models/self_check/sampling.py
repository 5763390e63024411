"""Checks of penalties, masks and sampling, on rows as wide as the vocabulary."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.batch import SamplingBatch, SamplingField
from tgi_py.kernels.reference import sampling as reference
from tgi_py.models.self_check.harness import Harness, Pair

_HISTORY = 1100  # tokens; the penalties' kernel takes 512 at a time
_CANDIDATES = 32  # likely tokens in a row
_NEUTRAL = {SamplingField.TOP_P: 1.0, SamplingField.TYPICAL_P: 1.0, SamplingField.REPETITION: 1.0}


class _Draw(NamedTuple):
    """One row to sample."""

    place: float  # of the token to draw among the likely ones: 0 is the lowest id, 1 the highest
    temperature: float
    top_k: int = 0
    cut: SamplingField | None = None


_DRAWS = (
    _Draw(0.0, temperature=0.0),
    _Draw(1.0, temperature=1.0),
    _Draw(0.5, temperature=1.25),
    _Draw(0.0, temperature=0.75, top_k=9),
    _Draw(0.8, temperature=0.75, top_k=24, cut=SamplingField.TOP_P),
    _Draw(1.0, temperature=1.0, cut=SamplingField.TYPICAL_P),
)


def _knobs(changes: dict[SamplingField, float]) -> list[float]:
    return [(_NEUTRAL | changes).get(knob, 0.0) for knob in SamplingField]


def _choices(
    harness: Harness, sampling_params: list[list[float]], slots: list[int], vocabulary: int
) -> Pair:
    rows = torch.arange(len(slots), dtype=torch.int32)
    # From a few hundred ids all over the vocabulary, so that most of them recur.
    history = harness.integers(vocabulary, 300)[harness.integers(300, len(slots), _HISTORY + 1)]
    in_use = torch.tensor(slots, dtype=torch.int32)
    return harness.record(
        SamplingBatch(torch.tensor(sampling_params), in_use, _HISTORY - rows, 7 * rows, history)
    )


def penalize(harness: Harness, vocabulary: int) -> None:
    every = _knobs(
        {SamplingField.REPETITION: 1.5, SamplingField.FREQUENCY: 0.25, SamplingField.PRESENCE: 0.5}
    )
    sampling_params = [_knobs({SamplingField.REPETITION: 2.0}), every, every]
    logits = harness.pair(harness.noise(3, vocabulary))
    harness.run("penalize", logits, _choices(harness, sampling_params, [2, 0, -1], vocabulary))
    harness.expect(logits, "the logits")


def apply_token_mask(harness: Harness, vocabulary: int) -> None:
    logits = harness.pair(harness.noise(2, vocabulary))
    allowed = harness.integers(256, 2, 4 * -(-vocabulary // 32)).to(torch.uint8).view(torch.int32)
    harness.run("apply_token_mask", logits, harness.pair(allowed))
    harness.expect(logits, "the logits")


def _mass_of_clear_cut(logits: Tensor, cut: SamplingField) -> float:
    """A top-p or typical-p that keeps the same tokens, however a kernel rounds."""
    shares = logits.softmax(0)
    centre = 0.0 if cut is SamplingField.TOP_P else (shares * logits).nansum()
    distances, nearest = (logits - centre).abs().topk(min(16, len(logits)), largest=False)
    gaps = distances.diff()
    # It ends at a wide gap, and needs every token before that, so their order does not matter.
    last = len(gaps) // 2 + int(gaps[len(gaps) // 2 :].argmax())
    kept = shares[nearest[: last + 1]]
    return float(kept.sum() - kept.min() / 2)


def _clear_knobs(logits: Tensor, candidates: Tensor, draw: _Draw) -> list[float]:
    """Knobs whose cuts and draw are far from any boundary, so that just one token is right."""
    sampling_params = _knobs(
        {SamplingField.TEMPERATURE: draw.temperature, SamplingField.TOP_K: draw.top_k}
    )

    def kept() -> Tensor:
        reference.sample(processed := logits.clone(), sampling_params)
        return processed

    if draw.cut is not None:
        sampling_params[draw.cut] = _mass_of_clear_cut(kept(), draw.cut)
    shares = kept().double().softmax(0)
    left = candidates[shares[candidates] > 0]
    token = int(left[round(draw.place * (len(left) - 1))])
    sampling_params[SamplingField.DRAW] = float(shares[:token].sum() + shares[token] / 2)
    return sampling_params


def sample(harness: Harness, vocabulary: int) -> None:
    # A few likely tokens lie evenly from the first id to the last, so draws land in every part of
    # the vocabulary. All the others together have a few percent of the mass.
    rows, count = len(_DRAWS), min(_CANDIDATES, vocabulary)
    values = (harness.noise(rows, vocabulary) / 2 - math.log(vocabulary)).clamp_(max=-4)
    candidates = torch.arange(count) * (vocabulary - 1) // (count - 1)
    values[:, candidates] = torch.linspace(0, -2.5, count)[harness.noise(rows, count).argsort(1)]
    values += 3
    sampling_params = [
        _clear_knobs(row, candidates, draw) for row, draw in zip(values, _DRAWS, strict=True)
    ]
    logits, logprobs = harness.pair(values), harness.pair(torch.ones(rows))
    tokens = harness.pair(torch.full((rows,), -1, dtype=torch.int32))
    choices = _choices(harness, sampling_params, list(range(rows)), vocabulary)
    harness.run("sample", logits, choices, tokens, logprobs)
    harness.expect(tokens, "the sampled tokens")
    harness.expect(logprobs, "their logprobs")
    harness.expect(logits, "the processed logits")


def write_tokens(harness: Harness, vocabulary: int) -> None:
    choices = _choices(harness, [_knobs({})] * 3, [2, -1, 0], vocabulary)
    tokens = harness.pair(vocabulary + torch.arange(3, dtype=torch.int32))  # in no history yet
    harness.run("write_tokens", tokens, choices)
    harness.expect(Pair(choices.device.history, choices.host.history), "the history")
