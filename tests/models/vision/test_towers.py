"""Every family's tower and projector against transformers, on tiny random checkpoints."""

import pytest
import torch

from tests.models.compare import FLAGS
from tests.support.loading import load_on, prepare_load
from tests.support.tiny_vision import TINY, oracle_features, random_pixels


def tower_of(folder, kernels="reference", **flags):
    load, _ = prepare_load(folder, **FLAGS | {"kernels": kernels} | flags)
    return load_on(load, None).tower


def assert_matches(rows, expected):
    assert expected.std() > 0.1
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", TINY)
def test_features_are_those_of_transformers(tiny_vision, caplog, name, kernels):
    folder, oracle = tiny_vision(name)
    tower, pixels = tower_of(folder, kernels), random_pixels(name)
    rows = tower.encode(pixels).finish()
    assert_matches(rows, oracle_features(oracle, name, pixels))
    assert rows.shape == (tower.spec.num_rows(pixels.shape, pixels.layout), tower.spec.width)
    assert "no use for" not in caplog.text
