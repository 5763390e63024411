"""Groups a token classifier's labels into entities, by transformers' `simple` strategy."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from tgi_py.front.api.pooling.types import Entity


def find_entities(
    text: str,
    offsets: Sequence[tuple[int, int]],
    scores: NDArray[np.float64],
    labels: Sequence[str],
    groups_tokens: bool,
) -> list[Entity]:
    """Neighbouring tokens of one type are one entity, until a `B-` label begins the next.

    `scores` is [tokens, labels]. Without `groups_tokens`, each token is one, with its whole label.
    """
    best_labels, best_scores = scores.argmax(-1).tolist(), scores.max(-1).tolist()
    runs: list[tuple[str, list[int]]] = []
    for token, label in enumerate(labels[index] for index in best_labels):
        name = label[2:] if groups_tokens and label.startswith(("B-", "I-")) else label
        if groups_tokens and runs and runs[-1][0] == name and not label.startswith("B-"):
            runs[-1][1].append(token)
        else:
            runs.append((name, [token]))
    entities = []
    for name, tokens in runs:
        start, end = offsets[tokens[0]][0], offsets[tokens[-1]][1]
        score = fmean(best_scores[token] for token in tokens)
        entities.append(Entity(name, score, text[start:end], start, end))
    return entities
