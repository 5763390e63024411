"""Every test here runs on each back end: Triton on a GPU if there is one, else interpreted.

With `--compiled` they run on Triton's output for sm_80 and sm_90 instead, executed on the CPU.
"""

from functools import partial

import pytest

from tests.kernels.conformance.back_ends import back_ends, compare


def pytest_generate_tests(metafunc):
    if "make_ops" in metafunc.fixturenames:
        interpreted = getattr(metafunc.module, "INTERPRETED", True)
        metafunc.parametrize("make_ops", list(back_ends(metafunc.config, interpreted)))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """The interpreter takes seconds for a case of attention: `make test` has one of each test."""
    seen = set()
    for item in items:
        is_attention = item.path.name in ("test_attention.py", "test_latent.py", "test_encoder.py")
        if is_attention and "[triton-fp16" in item.name and not item.get_closest_marker("gpu"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


@pytest.fixture
def conforms(make_ops):
    return partial(compare, make_ops)
