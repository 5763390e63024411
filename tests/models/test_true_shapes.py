"""Large models as people start them, on meta tensors: what is allocated against the estimate."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.loading import prepare_load
from tests.support.random_llama import MetaCheckpoint, loading_on_meta
from tgi_py import specs
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.models.load import load_decoder, load_model
from tgi_py.protocol.load import LoadRequest
from tgi_py.settings import Settings
from tgi_py.system.devices import Gpu
from tgi_py.weights.linear import WeightReader

A100 = Gpu("NVIDIA A100", 80 << 30, (8, 0))


def sizes(hidden, inner, layers, heads, kv_heads, vocab=32000):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


# name: (family, sizes, flags, GB of weights on rank 0)
COMMANDS = {
    "Mistral-7B": (
        "mistral",
        sizes(4096, 14336, 32, 32, 8),
        {"quantize": "bitsandbytes-nf4"},
        4.45,
    ),
    "CodeLlama-13B": ("llama", sizes(5120, 13824, 40, 40, 40, 32016), {"quantize": "eetq"}, 13.35),
    "LLaMA-30B": ("llama", sizes(6656, 17920, 60, 52, 52), {"num_shard": 8}, 7.93),
    "Llama-2-70B": ("llama", sizes(8192, 28672, 80, 64, 8), {"num_shard": 4}, 34.49),
}


def checkpoint_of(config):
    """The tensors that transformers would save, with no values."""
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    return MetaCheckpoint({name: tensor.shape for name, tensor in tensors.items()}, torch.float16)


@pytest.fixture
def meta_reader(monkeypatch):
    """Ops on meta tensors are slow, so each shape is read once."""
    read, known = WeightReader.read, {}

    def read_once(reader, projection):
        shape = projection.outputs, projection.columns, projection.role
        if shape not in known:
            known[shape] = read(reader, projection)
        return known[shape]

    monkeypatch.setattr(WeightReader, "read", read_once)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_estimate_is_what_is_allocated(meta_reader, name):
    family, shape, flags, gigabytes = COMMANDS[name]
    config, settings = AutoConfig.for_model(family, **shape), Settings(**flags)
    checkpoint, text = checkpoint_of(config), config.to_json_string()
    spec, shards = specs.spec_from_config(json.loads(text), settings), settings.num_shard or 1
    estimate = specs.estimate_memory(spec, specs.choose_dtypes(settings, "float16", A100), shards)
    assert estimate.weights[0] / 1e9 == pytest.approx(gigabytes, abs=0.01)

    for rank in {0, shards - 1}:
        ops = ReferenceOps("meta", torch.float16)
        load = LoadRequest(
            settings=settings,
            model_type=spec.family,
            spec=spec,
            stored_dtype="float16",
            checkpoint=b"",
            tokenizer=b"",
            eos_token_ids=(),
            rank=rank,
            world_size=shards,
        )
        with loading_on_meta():
            model = load_decoder(spec, load, checkpoint, ops, "", lambda progress: None)
        assert model.weight_bytes == pytest.approx(estimate.weights[rank], rel=0.005)
        assert model.cache_costs == estimate.caches[rank]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_estimate_holds_for_the_back_ends_own_packing(smollm, quantize):
    load, _ = prepare_load(smollm, quantize=quantize, threads=1)
    model = load_model(load, lambda progress: None)
    gpu = A100 if model.ops.device.type == "cuda" else None
    dtypes = specs.choose_dtypes(load.settings, load.stored_dtype, gpu)
    estimate = specs.estimate_memory(model.spec, dtypes)
    # The estimate does not count on bf16 weights fitting in 12 bits, which depends on their values.
    is_compact = model.ops.name == "cpu" and model.ops.target.tiling.compacts_bf16 and not quantize
    share = 0.75 if is_compact else 1
    assert model.weight_bytes == pytest.approx(share * estimate.weights[0], rel=0.05)
    assert model.cache_costs == estimate.caches[0]
