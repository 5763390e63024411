"""Penalties and sampling, one row of logits at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_py.kernels.batch import Knob


def penalize(logits: Tensor, knobs: Sequence[float], history: Tensor, counted_from: int) -> None:
    seen = history.unique()
    repetition = knobs[Knob.REPETITION]
    logits[seen] = torch.where(
        logits[seen] < 0, logits[seen] * repetition, logits[seen] / repetition
    )
    counted, counts = history[counted_from:].unique(return_counts=True)
    logits[counted] -= counts * knobs[Knob.FREQUENCY] + knobs[Knob.PRESENCE]


def _keep_mass(logits: Tensor, distance: Tensor, mass: float) -> None:
    """Keeps the nearest tokens whose probabilities reach `mass`, and any that tie with them."""
    ordered, order = distance.sort()
    before = int((logits.double().softmax(-1)[order].cumsum(-1) < mass).sum())
    logits[distance > ordered[min(before, len(ordered) - 1)]] = -math.inf


def sample(logits: Tensor, knobs: Sequence[float]) -> tuple[int, float]:
    best = logits.max()
    if not best.isfinite():
        return 0, math.nan
    if knobs[Knob.TEMPERATURE] == 0:
        token = int(logits.argmax())
        return token, float(logits.log_softmax(-1)[token])

    logits.sub_(best).div_(knobs[Knob.TEMPERATURE])
    if 0 < knobs[Knob.TOP_K] < len(logits):
        logits[logits < logits.topk(int(knobs[Knob.TOP_K])).values[-1]] = -math.inf
    if knobs[Knob.TOP_P] < 1:
        _keep_mass(logits, -logits, knobs[Knob.TOP_P])
    if knobs[Knob.TYPICAL_P] < 1:
        surprise = -logits.log_softmax(-1)
        entropy = (surprise * (-surprise).exp()).nansum()
        _keep_mass(logits, (surprise - entropy).abs(), knobs[Knob.TYPICAL_P])

    running = logits.double().softmax(-1).cumsum(-1)
    token = int((running <= knobs[Knob.DRAW] * running[-1]).sum())
    return token, float(logits.log_softmax(-1)[token])
