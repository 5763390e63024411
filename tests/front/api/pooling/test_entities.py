import numpy as np

from tgi_py.front.api.pooling.entities import find_entities

LABELS = ["O", "B-PER", "I-PER", "I-LOC", "DATE-TIME"]


def test_neighbours_of_one_type_are_grouped_until_a_b_label():
    text, labels = "a b c d e f g", [1, 2, 1, 3, 0, 4, 4]
    scores = np.eye(5)[labels] * np.array([0.8, 0.6, 1, 1, 1, 1, 1])[:, None]
    offsets = [(start, start + 1) for start in range(0, 14, 2)]
    found = find_entities(text, offsets, scores, LABELS, groups_tokens=True)
    assert [(each.entity_group, each.word, each.score) for each in found] == [
        ("PER", "a b", 0.7),
        ("PER", "c", 1),
        ("LOC", "d", 1),
        ("O", "e", 1),
        ("DATE-TIME", "f g", 1),
    ]
