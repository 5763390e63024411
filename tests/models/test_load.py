"""How the loader treats a checkpoint."""

import re

import pytest
import torch

from tests.models.compare import TOLERANCE, error_of, resaved
from tests.support.runner import Driver
from tgi_py.errors import FileChanged
from tgi_py.weights.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("stored", "flag"),
    [(torch.float32, None), (torch.float16, None), (torch.float32, "bfloat16")],
)
def test_weights_keep_their_type_unless_asked(tiny, tmp_path, stored, flag):
    folder, _ = tiny("llama")
    resaved(folder, tmp_path, tensors=lambda old: {name: t.to(stored) for name, t in old.items()})
    model = Driver(tmp_path, kernels="reference", dtype=flag).model
    dtypes = {linear.matrix.weight.dtype for linear in model.linears}
    assert dtypes == {getattr(torch, flag) if flag else stored}


def test_tensors_are_read_in_the_order_in_which_they_download(tiny, monkeypatch):
    """Files list layer 10 before layer 2."""
    read, layers = Checkpoint.read, []

    def watched(checkpoint, name, *slices, **options):
        layers.extend(re.findall(r"layers\.(\d+)", name))
        return read(checkpoint, name, *slices, **options)

    monkeypatch.setattr(Checkpoint, "read", watched)
    Driver(tiny("llama", num_hidden_layers=11)[0], kernels="reference")
    assert layers == sorted(layers) and len(set(layers)) == 11


def test_a_file_that_was_fetched_anew_is_loaded_again(tiny, monkeypatch):
    faults = [FileChanged("model.safetensors changed", "start again")]

    def finish(checkpoint):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(Checkpoint, "finish", finish)
    assert error_of(*tiny("llama")) < TOLERANCE and not faults
