"""Whole models on the Triton kernels: on a GPU if there is one, else under the interpreter."""

import pytest
import torch

from tests.models.compare import TOLERANCE, distance, error_of, prompt
from tests.models.conftest import tiny  # noqa: F401
from tests.models.rows.table import ROWS
from tests.support.random_llama import TOY, words, write_model
from tests.support.runner import Driver
from tests.support.server import serve

pytest.importorskip("triton")

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] if GPU else []

# Between them: windows, caps, ALiBi, LayerNorm, biases, and routed and shared experts.
ALWAYS = ("gemma2", "bloom", "qwen2_moe")
LENGTHS, NEW_TOKENS = ((37, 3), 4) if GPU else ((14,), 2)


def slow_unless(always, names):
    return [pytest.param(n, marks=[] if n in always else [pytest.mark.slow]) for n in names]


def test_served_over_http_it_gives_the_references_tokens(tmp_path):
    folder, ids = write_model(tmp_path, TOY, torch.float32), list(range(5, 16))
    driver = Driver(folder, device="cpu", kernels="reference", dtype="float32")
    [expected] = driver.generate([ids], 4)
    flags = ("--kernels", "triton", "--dtype", "float32", "--disable-grammar-support")
    with serve(folder, *flags, "--max-batch-size", 4, "--num-shard", 1) as server:
        body = {"inputs": words(ids), "parameters": {"max_new_tokens": 4, "details": True}}
        tokens = server.post("/generate", body).json["details"]["tokens"]
        assert "with the triton kernels" in server.log
    assert [token["id"] for token in tokens] == expected.tokens
    assert [token["logprob"] for token in tokens] == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("row", slow_unless(ALWAYS, ROWS))
def test_each_family_gives_the_logprobs_of_transformers(tiny, row):  # noqa: F811
    family, changes, _ = ROWS[row]
    assert error_of(*tiny(family, **changes), LENGTHS, NEW_TOKENS, kernels="triton") < TOLERANCE


@pytest.mark.parametrize(
    "scheme", slow_unless(["int4"], ["int4", "int8", "eetq", "bitsandbytes-nf4", "fp8"])
)
def test_quantised_it_gives_the_references_logprobs(tmp_path, scheme):
    folder = write_model(tmp_path, TOY | {"num_hidden_layers": 1})
    flags = {"quantize": scheme, "dtype": "float32", "max_batch_size": 2}
    ours, expected = (
        Driver(folder, kernels=kernels, **flags).generate([[7, 8, 9]], 2)[0]
        for kernels in ("triton", "reference")
    )
    assert ours.tokens == expected.tokens
    assert ours.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)


@pytest.mark.slow
def test_rows_with_different_adapters_get_the_logprobs_of_peft(tiny, tmp_path):  # noqa: F811
    from tests.support.adapters import choose, generate, make_adapter

    folder, base = tiny("llama")
    oracles = [make_adapter(tmp_path / str(rank), base, rank, r=rank) for rank in (4, 24)]
    choices, prompts = [choose(tmp_path / "4"), choose(tmp_path / "24"), None], [prompt(5)] * 3
    flags = {"dtype": "float32", "max_batch_size": 4, "allow_adapters_from": (str(tmp_path),)}
    outs = generate(Driver(folder, kernels="triton", **flags), choices, prompts)
    for oracle, ids, out in zip([*oracles, base], prompts, outs, strict=True):
        assert distance(oracle, [ids], [out]) < TOLERANCE
