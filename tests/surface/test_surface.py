"""Holds the flags, routes, fields, metrics, gRPC schema and Python names to released.txt."""

import pytest

from tests.surface import surface


@pytest.fixture(scope="module")
def current(smollm):
    return surface.current(smollm)


def test_nothing_that_was_released_is_lost(current):
    assert sorted(surface.recorded() - current) == []


def test_everything_public_is_recorded(current):
    new = sorted(current - surface.recorded())
    assert new == [], "record these with `python -m tests.surface.surface`"
