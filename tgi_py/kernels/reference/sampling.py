"""Penalties and sampling, one row of logits at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_py.kernels.batch import SamplingField


def penalize(logits: Tensor, params: Sequence[float], history: Tensor, penalty_start: int) -> None:
    seen = history.unique()
    repetition = params[SamplingField.REPETITION]
    logits[seen] = torch.where(
        logits[seen] < 0, logits[seen] * repetition, logits[seen] / repetition
    )
    counted, counts = history[penalty_start:].unique(return_counts=True)
    logits[counted] -= counts * params[SamplingField.FREQUENCY] + params[SamplingField.PRESENCE]


def _keep_mass(logits: Tensor, distance: Tensor, mass: float) -> None:
    """Keeps the tokens of least `distance` whose probabilities reach `mass`, and their ties."""
    ordered, order = distance.sort()
    num_before = int((logits.double().softmax(-1)[order].cumsum(-1) < mass).sum())
    logits[distance > ordered[min(num_before, len(ordered) - 1)]] = -math.inf


def sample(logits: Tensor, params: Sequence[float]) -> tuple[int, float]:
    """Returns a token and its logprob, as `Ops.sample` describes. It changes `logits`."""
    max_logit = logits.max()
    if not max_logit.isfinite():
        return 0, math.nan
    if params[SamplingField.TEMPERATURE] == 0:
        token = int(logits.argmax())
        return token, float(logits.log_softmax(-1)[token])

    logits.sub_(max_logit).div_(params[SamplingField.TEMPERATURE])
    if 0 < params[SamplingField.TOP_K] < len(logits):
        logits[logits < logits.topk(int(params[SamplingField.TOP_K])).values[-1]] = -math.inf
    if params[SamplingField.TOP_P] < 1:
        _keep_mass(logits, -logits, params[SamplingField.TOP_P])
    if params[SamplingField.MIN_P] > 0:
        logits[logits < math.log(params[SamplingField.MIN_P])] = -math.inf
    if params[SamplingField.TYPICAL_P] < 1:
        surprisal = -logits.log_softmax(-1)
        entropy = (surprisal * (-surprisal).exp()).nansum()
        _keep_mass(logits, (surprisal - entropy).abs(), params[SamplingField.TYPICAL_P])

    cumulative = logits.double().softmax(-1).cumsum(-1)
    token = int((cumulative <= params[SamplingField.DRAW] * cumulative[-1]).sum())
    return token, float(logits.log_softmax(-1)[token])
