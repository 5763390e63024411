"""The self-check on the CUDA stand-in, which fails a read that is too soon or on a wrong device."""

import pytest
import torch

pytest.importorskip("triton")

from tests.models.checked import Checked
from tests.support.cuda import FakeCuda
from tests.support.cuda.ops import QuickOps
from tests.support.random_llama import llama, write_model
from tgi_py.errors import Fault

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda")


def test_it_passes_right_kernels_and_names_a_wrong_one(tmp_path):
    folder = write_model(tmp_path, llama(64, 128, 1, 4, 2, 256))
    with FakeCuda() as cuda:
        ops = QuickOps(cuda)
        checked = Checked(folder, ops, device="cpu", dtype="float32")
        assert checked.run() < 0.5
        ops.add_norm = lambda *arguments: None
        with pytest.raises(Fault, match="The add_norm kernel"):
            checked.run()
