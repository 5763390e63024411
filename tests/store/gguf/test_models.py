"""GGUF files that the `gguf` package wrote, against transformers on the values that they hold."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.models.compare import FLAGS, MOVED, TOLERANCE, distance, error_of, prompt
from tests.models.test_lora import assert_matches
from tests.models.test_shards import split  # noqa: F401
from tests.store.starting import assert_same, start, warnings
from tests.support.adapters import choose, generate, make_adapter
from tests.support.gguf_files import convert, save_distinct, with_values_of, write
from tests.support.runner import Driver
from tgi_py.errors import Fault

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# By architecture: one of each way in which the converter changes a model.
MODELS = {
    "llama": ("mixtral", {"num_attention_heads": 8, "hidden_size": 128, "head_dim": 16}),
    "qwen3moe": ("qwen3_moe", {}),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    ),
    "phi3": ("phi3", {}),
    "qwen35": ("qwen3_5_text", {
        "head_dim": 32, "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }),
}  # fmt: skip
EXTRA_KEYS = {"qwen35": {"qwen35.ssm.inner_size": 96, "qwen35.rope.dimension_count": 8}}
TYPES = {
    "attn_v": Type.Q8_0, "attn_k": Type.BF16, "ffn_up": Type.Q5_1, "ffn_down": Type.MXFP4,
    "output": Type.F16, "ssm_out": Type.Q4_1, "token_embd": Type.Q5_0,
}  # fmt: skip


def mixed(name):
    return next((kind for part, kind in TYPES.items() if part in name), Type.Q4_0)


@pytest.fixture(scope="module")
def made(tmp_path_factory, llama):
    """made(architecture) gives its folder, its quantised file, and that file's oracle."""
    cache = {}

    def make(architecture):
        if architecture not in cache:
            folder, (family, changes) = tmp_path_factory.mktemp(architecture), MODELS[architecture]
            model = save_distinct(folder, family, **changes)
            metadata, tensors = convert(folder, architecture)
            metadata |= EXTRA_KEYS.get(architecture, {})
            exact = write(folder / "F32.gguf", metadata, tensors)
            rounded = write(folder / "mixed.gguf", metadata, tensors, mixed)
            cache[architecture] = folder, rounded, with_values_of(model, exact, rounded)
        return cache[architecture]

    return make


@pytest.mark.parametrize("architecture", MODELS)
def test_every_tensor_is_the_gguf_packages_under_its_original_name(made, tmp_path, architecture):
    _, file, oracle = made(architecture)
    oracle.save_pretrained(tmp_path)
    saved, tensors = load_file(tmp_path / "model.safetensors"), start(file).tensors
    expected = {name.replace("language_model.", ""): tensor for name, tensor in saved.items()}
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        if tensor.ndim == 1 and ("norm" in name or "A_log" in name):  # by fp32 arithmetic
            assert torch.allclose(tensor, expected[name], rtol=0, atol=3e-7), name
        else:
            assert torch.equal(tensor.float(), expected[name]), name


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("architecture", MODELS)
def test_logprobs_are_those_of_transformers(made, split, caplog, architecture, shards):  # noqa: F811
    _, file, oracle = made(architecture)
    if shards > 1:
        split(shards)
    assert error_of(file, oracle, (15,), 2) < TOLERANCE
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("architecture", "modules"),
    [("llama", ["q_proj", "k_proj", "o_proj"]), ("qwen35", ["in_proj_qkv", "out_proj", "up_proj"])],
)
def test_an_adapter_of_the_original_model_fits(made, tmp_path, architecture, modules):
    _, file, base = made(architecture)
    adapter = tmp_path / "adapter"
    oracle = make_adapter(adapter, base, strength=0.6, target_modules=modules, use_dora=True)
    flags = FLAGS | {"kernels": "reference", "allow_adapters_from": (str(adapter),)}
    assert_matches(Driver(file, device="cpu", **flags), choose(adapter), oracle, base)


def test_a_default_adapter_may_bring_its_own_tables_but_is_not_merged(made, tmp_path):
    _, file, base = made("phi3")
    oracle = make_adapter(tmp_path, base, modules_to_save=["embed_tokens", "lm_head"])
    flags = FLAGS | {"kernels": "reference", "adapter_id": str(tmp_path), "adapter_source": "local"}
    driver, ids = Driver(file, device="cpu", **flags), prompt(20)
    assert distance(oracle, [ids], generate(driver, [None], [ids])) < TOLERANCE
    with pytest.raises(Fault, match="cannot be merged into gguf weights"):
        Driver(file, device="cpu", merge_adapter_weights=True, **flags)


def test_rope_factors_are_read_from_their_tensors(tmp_path):
    scaled = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "original_max_position_embeddings": 32, **scaled}
    model = save_distinct(tmp_path, "llama", rope_parameters=rope)
    metadata, tensors = convert(tmp_path, "llama")
    assert error_of(write(tmp_path / "a.gguf", metadata, tensors), model, (15,), 1) > MOVED
    plain = model.config.rope_parameters["rope_theta"] ** -np.linspace(0, 1, 8, endpoint=False)
    divisors = plain / model.model.rotary_emb.inv_freq.numpy()
    tensors["rope_freqs.weight"] = divisors.astype(np.float32)
    assert error_of(write(tmp_path / "b.gguf", metadata, tensors), model, (15,), 1) < TOLERANCE


def test_multi_token_prediction_layers_are_skipped(llama, tmp_path, caplog):
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    names = "blk.2.attn_norm.weight", "blk.2.nextn.enorm.weight"
    tensors = llama.tensors | dict.fromkeys(names, np.ones(64, np.float32))
    model = start(write(tmp_path / "a.gguf", llama.metadata | keys, tensors))
    assert_same(model.tensors, llama.folder)
    assert not warnings(caplog)


def test_fused_projections_are_taken_apart(made, tmp_path):
    folder, _, _ = made("llama")
    metadata, tensors = convert(folder, "llama")
    expected = start(write(tmp_path / "a.gguf", metadata, tensors, lambda _: Type.Q8_0)).tensors
    for fused, parts, axis in (
        ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
    ):
        apart = [tensors.pop(f"blk.1.{part}.weight") for part in parts]
        tensors[f"blk.1.{fused}.weight"] = np.concatenate(apart, axis)
    found = start(write(tmp_path / "b.gguf", metadata, tensors, lambda _: Type.Q8_0)).tensors
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in found)
