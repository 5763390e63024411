"""Whole encoders on the code that Triton compiles for an H100, against transformers."""

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.compiled.test_self_check import MARGIN, PROCESSORS, back_end
from tests.kernels.conformance.back_ends import Compiled
from tests.models.checked import Checked
from tests.support.ptx import install
from tests.support.runner import Driver
from tests.support.tiny_encoders import SEQUENCE, make_model, pool, prompts, run_oracle

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_a_tiny_classifier(tmp_path, family):
    folder, oracle = make_model(tmp_path, family, SEQUENCE, num_labels=5)
    compiled, texts = Compiled(90, torch.float16), prompts(1, 140, 9)
    results = pool(Driver(folder, ops=compiled(None)), texts)
    assert any("bidirectional" in kernel.name for kernel in compiled.device.launched)
    expected = [run_oracle(oracle, ids) for ids in texts]
    torch.testing.assert_close(results, expected, atol=2e-2, rtol=0)


def test_trained_minilm_gives_sentence_transformers_vectors(minilm):
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(minilm), device="cpu")
    texts = ["Why is the sky blue?", "Air scatters blue light more than red."]
    driver = Driver(minilm, ops=Compiled(90, torch.float16)(None))
    vectors = torch.stack(pool(driver, oracle.tokenizer(texts).input_ids))
    expected = oracle.encode(texts, convert_to_tensor=True)
    assert torch.cosine_similarity(vectors, expected).min() > 0.9999


def test_the_self_check_passes_an_encoder(tmp_path):
    install(90)
    folder, _ = make_model(tmp_path, "modernbert", SEQUENCE)
    checked = Checked(folder, back_end(90), PROCESSORS, lora=False)
    assert {"bidirectional_attend", "rope", "pool"} <= {call.op for call in checked.calls}
    assert 0 < checked.run() < MARGIN
