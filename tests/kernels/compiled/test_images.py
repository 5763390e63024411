"""Vision towers, and a prompt's images in the decoder, on the code that a GPU would run.

The oracle is transformers in fp32. The yardstick is what the same 16-bit type costs plain torch.
"""

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.conformance.back_ends import Compiled
from tests.models.compare import FLAGS, start
from tests.models.vision.prompts import distance, image_prompt, text
from tests.support.loading import load_on, prepare_load
from tests.support.runner import SchedulerLoop
from tests.support.tiny_vision import make_tiny_vision, oracle_features, random_pixels
from tgi_py.kernels.reference.ops import ReferenceOps

BF16, FP16 = torch.bfloat16, torch.float16
# Between them: every kind of position, attention within windows, pooling, and every stage.
TOWERS = [
    (90, BF16, "idefics3"),
    (90, BF16, "qwen2_5_vl"),
    (90, BF16, "qwen3_vl"),
    (90, BF16, "gemma4_clipped"),
    (80, FP16, "gemma3"),
    (80, FP16, "llava_next"),
    (80, FP16, "mistral3"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype", "name"), TOWERS, ids=[each[2] for each in TOWERS])
def test_features_are_those_of_transformers(tmp_path, capability, dtype, name):
    folder, oracle = make_tiny_vision(tmp_path, name, dtype)
    load, _ = prepare_load(folder, **FLAGS | {"dtype": None})
    pixels, back_end = random_pixels(name), Compiled(capability, dtype)
    expected = oracle_features(oracle, name, pixels)

    def error(ops):
        rows = load_on(load, ops).tower.encode(pixels).finish()
        return (rows - expected).norm() / expected.norm()

    ours, explained = error(back_end(None)), error(ReferenceOps("cpu", dtype))
    print(f"{name}: off by {ours:.4f}, and torch by {explained:.4f}")
    assert "_bidirectional_attend" in {kernel.name for kernel in back_end.device.launched}
    assert ours < 2 * explained < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])  # M-RoPE and deepstack; seeing ahead
def test_logprobs_are_those_of_transformers(tmp_path, name):
    folder, oracle = make_tiny_vision(tmp_path, name, FP16)

    def error(ops):
        driver = start(folder, ops=ops, dtype=None, max_total_tokens=64)
        prompt = image_prompt(driver.model.vision, text(3), random_pixels(name), text(4))
        loop = SchedulerLoop(driver)
        out = loop.add(prompt.request(new_tokens=2))
        loop.finish()
        return distance(oracle, name, prompt, out)

    ours, explained = error(Compiled(90, FP16)(None)), error(ReferenceOps("cpu", FP16))
    print(f"{name}: off by {ours:.4f}, and torch by {explained:.4f}")
    assert ours < 3 * explained < 0.2
