"""Setup shared by the kernels' tests."""

import pytest


def pytest_configure(config):
    """Without a GPU, `make test-gpu` would select no test and not say why."""
    if config.option.markexpr == "gpu":
        import torch

        from tgi_py.system.devices import find_gpus

        if not torch.cuda.is_available():
            raise pytest.UsageError(str(find_gpus().obstacle or "torch cannot use this host's GPU"))
