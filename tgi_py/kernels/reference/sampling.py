"""Penalties and sampling, one row of logits at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_py.kernels.batch import SamplingField


def penalize(
    logits: Tensor, sampling_params: Sequence[float], history: Tensor, penalty_start: int
) -> None:
    seen = history.unique()
    repetition = sampling_params[SamplingField.REPETITION]
    logits[seen] = torch.where(
        logits[seen] < 0, logits[seen] * repetition, logits[seen] / repetition
    )
    counted, counts = history[penalty_start:].unique(return_counts=True)
    logits[counted] -= (
        counts * sampling_params[SamplingField.FREQUENCY] + sampling_params[SamplingField.PRESENCE]
    )


def _keep_mass(logits: Tensor, distance: Tensor, mass: float) -> None:
    """Keeps the nearest tokens whose probabilities reach `mass`, and any that tie with them."""
    ordered, order = distance.sort()
    before = int((logits.double().softmax(-1)[order].cumsum(-1) < mass).sum())
    logits[distance > ordered[min(before, len(ordered) - 1)]] = -math.inf


def sample(logits: Tensor, sampling_params: Sequence[float]) -> tuple[int, float]:
    best = logits.max()
    if not best.isfinite():
        return 0, math.nan
    if sampling_params[SamplingField.TEMPERATURE] == 0:
        token = int(logits.argmax())
        return token, float(logits.log_softmax(-1)[token])

    logits.sub_(best).div_(sampling_params[SamplingField.TEMPERATURE])
    if 0 < sampling_params[SamplingField.TOP_K] < len(logits):
        logits[
            logits < logits.topk(int(sampling_params[SamplingField.TOP_K])).values[-1]
        ] = -math.inf
    if sampling_params[SamplingField.TOP_P] < 1:
        _keep_mass(logits, -logits, sampling_params[SamplingField.TOP_P])
    if sampling_params[SamplingField.TYPICAL_P] < 1:
        surprise = -logits.log_softmax(-1)
        entropy = (surprise * (-surprise).exp()).nansum()
        _keep_mass(logits, (surprise - entropy).abs(), sampling_params[SamplingField.TYPICAL_P])

    running = logits.double().softmax(-1).cumsum(-1)
    token = int((running <= sampling_params[SamplingField.DRAW] * running[-1]).sum())
    return token, float(logits.log_softmax(-1)[token])
