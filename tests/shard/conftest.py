"""A tiny Llama in a worker, and the same model in transformers."""

import pytest

from tests.support.runner import Driver
from tests.support.tiny import load_oracle


@pytest.fixture(scope="package")
def driver(tiny_llama):
    return Driver(tiny_llama, device="cpu", dtype="float32")


@pytest.fixture(scope="package")
def oracle(tiny_llama):
    return load_oracle(tiny_llama)
