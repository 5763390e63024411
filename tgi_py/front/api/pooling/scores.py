"""Turns a classifier's logits into the scores of a reply."""

import numpy as np
from numpy.typing import NDArray

from tgi_py.specs.pooling import Task


def to_scores(logits: NDArray[np.float32], task: Task, function: str | None) -> NDArray[np.float64]:
    """`function` is `sigmoid`, `softmax` or `none`; unset, it is the one that the model needs."""
    wide = logits.astype(np.float64)
    if function == "none":
        return wide
    if function == "sigmoid" or (
        not function and (task.independent_labels or task.dimensions == 1)
    ):
        return np.exp(-np.logaddexp(0, -wide))
    scores: NDArray[np.float64] = np.exp(wide - np.logaddexp.reduce(wide, -1, keepdims=True))
    return scores
