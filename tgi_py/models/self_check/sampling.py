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


class _SamplingCase(NamedTuple):
    """One row of the sampling check: its parameters, and the token that it should draw."""

    position: float  # which likely token to draw: 0 is the lowest id, and 1 the highest
    temperature: float
    top_k: int = 0
    truncation: SamplingField | None = None
    min_p: float = 0.0


_CASES = (
    _SamplingCase(0.0, temperature=0.0),
    _SamplingCase(1.0, temperature=1.0),
    _SamplingCase(0.5, temperature=1.25),
    _SamplingCase(0.0, temperature=0.75, top_k=9),
    _SamplingCase(0.8, temperature=0.75, top_k=24, truncation=SamplingField.TOP_P),
    _SamplingCase(1.0, temperature=1.0, truncation=SamplingField.TYPICAL_P),
    _SamplingCase(0.5, temperature=1.0, min_p=0.28),  # midway between two likely tokens
)


def _params_row(overrides: dict[SamplingField, float]) -> list[float]:
    """One row of sampling parameters, neutral except for `overrides`."""
    return [(_NEUTRAL | overrides).get(field, 0.0) for field in SamplingField]


def _sampling_batch(
    harness: Harness, sampling_params: list[list[float]], slots: list[int], vocabulary: int
) -> Pair:
    rows = torch.arange(len(slots), dtype=torch.int32)
    # From a few hundred ids all over the vocabulary, so that most of them recur.
    history = harness.integers(vocabulary, 300)[harness.integers(300, len(slots), _HISTORY + 1)]
    slot_ids = torch.tensor(slots, dtype=torch.int32)
    return harness.pair_fields(
        SamplingBatch(torch.tensor(sampling_params), slot_ids, _HISTORY - rows, 7 * rows, history)
    )


def penalize(harness: Harness, vocabulary: int) -> None:
    all_penalties = _params_row(
        {SamplingField.REPETITION: 1.5, SamplingField.FREQUENCY: 0.25, SamplingField.PRESENCE: 0.5}
    )
    sampling_params = [_params_row({SamplingField.REPETITION: 2.0}), all_penalties, all_penalties]
    logits = harness.pair(harness.noise(3, vocabulary))
    harness.run(
        "penalize", logits, _sampling_batch(harness, sampling_params, [2, 0, -1], vocabulary)
    )
    harness.expect(logits, "the logits")


def apply_token_mask(harness: Harness, vocabulary: int) -> None:
    logits = harness.pair(harness.noise(2, vocabulary))
    allowed = harness.integers(256, 2, 4 * -(-vocabulary // 32)).to(torch.uint8).view(torch.int32)
    harness.run("apply_token_mask", logits, harness.pair(allowed))
    harness.expect(logits, "the logits")


def _unambiguous_mass(logits: Tensor, truncation: SamplingField) -> float:
    """A top-p or typical-p that keeps the same tokens, however a kernel rounds."""
    probs = logits.softmax(0)
    centre = 0.0 if truncation is SamplingField.TOP_P else (probs * logits).nansum()
    distances, nearest = (logits - centre).abs().topk(min(16, len(logits)), largest=False)
    gaps = distances.diff()
    # The kept set ends at a wide gap, and the mass needs every token before it. So rounding may
    # reorder those tokens without changing the set.
    last = len(gaps) // 2 + int(gaps[len(gaps) // 2 :].argmax())
    kept = probs[nearest[: last + 1]]
    return float(kept.sum() - kept.min() / 2)


def _unambiguous_params(logits: Tensor, candidates: Tensor, case: _SamplingCase) -> list[float]:
    """Parameters whose truncation and draw are far from any boundary, so one token is right."""
    sampling_params = _params_row(
        {
            SamplingField.TEMPERATURE: case.temperature,
            SamplingField.TOP_K: case.top_k,
            SamplingField.MIN_P: case.min_p,
        }
    )

    def kept() -> Tensor:
        reference.sample(processed := logits.clone(), sampling_params)
        return processed

    if case.truncation is not None:
        sampling_params[case.truncation] = _unambiguous_mass(kept(), case.truncation)
    probs = kept().double().softmax(0)
    remaining = candidates[probs[candidates] > 0]
    token = int(remaining[round(case.position * (len(remaining) - 1))])
    sampling_params[SamplingField.DRAW] = float(probs[:token].sum() + probs[token] / 2)
    return sampling_params


def sample(harness: Harness, vocabulary: int) -> None:
    # A few likely tokens lie evenly from the first id to the last, so draws fall in every part of
    # the vocabulary. All the others together have a few percent of the mass.
    rows, count = len(_CASES), min(_CANDIDATES, vocabulary)
    values = (harness.noise(rows, vocabulary) / 2 - math.log(vocabulary)).clamp_(max=-4)
    candidates = torch.arange(count) * (vocabulary - 1) // (count - 1)
    values[:, candidates] = torch.linspace(0, -2.5, count)[harness.noise(rows, count).argsort(1)]
    values += 3
    sampling_params = [
        _unambiguous_params(row, candidates, case) for row, case in zip(values, _CASES, strict=True)
    ]
    logits, logprobs = harness.pair(values), harness.pair(torch.ones(rows))
    tokens = harness.pair(torch.full((rows,), -1, dtype=torch.int32))
    batch = _sampling_batch(harness, sampling_params, list(range(rows)), vocabulary)
    harness.run("sample", logits, batch, tokens, logprobs)
    harness.expect(tokens, "the sampled tokens")
    harness.expect(logprobs, "their logprobs")
    harness.expect(logits, "the processed logits")


def write_tokens(harness: Harness, vocabulary: int) -> None:
    batch = _sampling_batch(harness, [_params_row({})] * 3, [2, -1, 0], vocabulary)
    tokens = harness.pair(vocabulary + torch.arange(3, dtype=torch.int32))  # in no history yet
    harness.run("write_tokens", tokens, batch)
    harness.expect(Pair(batch.device.history, batch.host.history), "the history")
