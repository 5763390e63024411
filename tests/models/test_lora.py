"""Adapters against PEFT, through the front's checks and the CPU's kernels."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.models.compare import FLAGS, TOLERANCE, distance, prompt
from tests.models.test_shards import NINE_HEADS
from tests.support.adapters import choose, generate, make_adapter, rewrite, write_random
from tests.support.ranks import sharded
from tests.support.runner import Driver
from tests.support.tiny import load_oracle
from tests.weights.reading import projection, reader_of
from tgi_py.errors import Fault, RequestError
from tgi_py.protocol.lora_payload import LoraHeader, LoraTarget, PayloadHeader, TensorLocation, pack
from tgi_py.protocol.request import LoraMerge
from tgi_py.weights.lora import read_adapter
from tgi_py.weights.raw_quantized import dequantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = prompt(20)
NF4 = "bitsandbytes-nf4"
QV = ["q_proj", "v_proj"]
BIASED = {"attention_bias": True, "mlp_bias": True}


@pytest.fixture
def start(tmp_path):
    def start(folder, **flags):
        return Driver(folder, allow_adapters_from=(str(tmp_path),), device="cpu", **FLAGS | flags)

    return start


def assert_matches(driver, choice, oracle, base):
    """Beside a row without the adapter, from which it must be far."""
    adapted, plain = generate(driver, [choice, None], [PROMPT] * 2)
    assert distance(oracle, [PROMPT], [adapted]) < TOLERANCE
    assert distance(base, [PROMPT], [plain]) < TOLERANCE
    assert distance(base, [PROMPT], [adapted]) > 0.2


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj", "up_proj"], "r": 1},
        {"target_modules": ["lm_head"]},
        {"target_modules": r".*\.1\.mlp\..*_proj", "r": 37},
        {"use_rslora": True, "r": 9},
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 20}, "alpha_pattern": {"^.*v_proj": 30}},
        {"target_modules": QV, "layers_to_transform": [1]},
        {"exclude_modules": ["o_proj"]},
        {"use_dora": True},
        {"use_dora": True, "target_modules": ["lm_head", *QV], "bias": "lora_only"},
        {"bias": "lora_only"},
        {"bias": "all", "target_modules": QV},
        {"lora_bias": True},
    ],
    ids=json.dumps,
)
def test_each_option_gives_pefts_logprobs(tiny, start, tmp_path, options):
    folder, base = tiny("llama", **BIASED)
    oracle = make_adapter(tmp_path, base, **options)
    assert_matches(start(folder), choose(tmp_path), oracle, base)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"use_dora": True}),  # transposed, and Q|K|V in one module
        ("gpt2", {"target_modules": ["lm_head"], "use_dora": True}),  # tied
        ("gpt_neox", {}),  # Q, K and V by head
        ("falcon", {}),
        ("phi3", {}),  # gate|up in one module
        ("opt", {}),
        ("qwen2_moe", {"target_modules": ["o_proj", "shared_expert_gate"]}),
    ],
)
def test_fused_and_transposed_projections(tiny, start, tmp_path, family, options):
    folder, base = tiny(family)
    oracle = make_adapter(tmp_path, base, **options)
    assert_matches(start(folder), choose(tmp_path), oracle, base)


@pytest.mark.parametrize(
    "narrowed", [{"layers_to_transform": 0}, {"target_modules": ["v_proj"]}], ids=json.dumps
)
def test_a_config_may_leave_saved_tensors_out(tiny, start, tmp_path, narrowed):
    from peft import PeftModel

    folder, base = tiny("llama", **BIASED)
    make_adapter(tmp_path, base, target_modules=QV)
    oracle = PeftModel.from_pretrained(copy.deepcopy(base), rewrite(tmp_path, **narrowed))
    assert_matches(start(folder), choose(tmp_path), oracle, base)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_adapter_with_no_base_name_by_relative_path(
    tiny, start, tmp_path, monkeypatch, zipped
):
    folder, base = tiny("llama", **BIASED)
    oracle = make_adapter(tmp_path / "old", base)
    saved = rewrite(tmp_path / "old", base_model_name_or_path=None) / "adapter_model.safetensors"
    strided = {name: tensor.T.contiguous().T for name, tensor in load_file(saved).items()}
    torch.save(strided, saved.with_suffix(".bin"), _use_new_zipfile_serialization=zipped)
    saved.unlink()
    monkeypatch.chdir(tmp_path)
    assert_matches(start(folder), choose("old"), oracle, base)


def rounded(base, folder, scheme):
    """The model with the weights that `--quantize` gives it."""
    base, reader = copy.deepcopy(base), reader_of(folder, quantize=scheme)
    for name, module in base.named_modules():
        if scheme and isinstance(module, torch.nn.Linear) and name != "lm_head":
            weight, _ = reader.read(projection([name], module.weight.shape))
            module.weight.data = dequantize(weight, module.in_features)
    return base


def test_dora_on_a_quantised_base(tiny, start, tmp_path):
    folder, base = tiny("llama", **BIASED)
    base = rounded(base, folder, NF4)
    oracle = make_adapter(tmp_path, base, use_dora=True)
    assert_matches(start(folder, quantize=NF4), choose(tmp_path), oracle, base)


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("llama", NF4, {"use_dora": True, "bias": "lora_only"}),
        ("llama", None, {"target_modules": ["lm_head", "o_proj"], "lora_bias": True}),
        ("llama", None, {"target_modules": ["lm_head"], "use_dora": True}),
        ("gpt2", None, {"target_modules": ["lm_head"], "use_dora": True}),  # tied
        ("gpt_neox", None, {}),
    ],
)
def test_shards_each_take_their_slice(tiny, start, tmp_path, family, scheme, options):
    folder, base = tiny(family, **(NINE_HEADS | BIASED if family == "llama" else {}))
    base = rounded(base, folder, scheme)
    with sharded(2):
        driver = start(folder, kernels="reference", quantize=scheme)
        assert_matches(driver, choose(tmp_path), make_adapter(tmp_path, base, **options), base)


def test_eight_adapters_and_the_base_share_a_batch(smollm, tmp_path):
    from peft import PeftModel

    config, ranks = json.loads((smollm / "config.json").read_text()), (1, 4, 8, 8, 12, 16, 16, 32)
    folders = [
        write_random(tmp_path / str(seed), config, seed, rank, strength=0.15 * rank**-0.5)
        for seed, rank in enumerate(ranks)
    ]
    driver = Driver(smollm, device="cpu", threads=1, allow_adapters_from=(str(tmp_path),))
    ids = driver.tokenizer.encode("The river runs down to the sea, and the boats follow it.")
    plain, *adapted = generate(driver, [None, *map(choose, folders)], [ids] * 9)
    assert driver.steps <= 5  # so they ran together

    oracle = load_oracle(smollm)
    assert distance(oracle, [ids], [plain]) < 0.05
    for folder, out in zip(folders, adapted, strict=True):
        model = PeftModel.from_pretrained(oracle, folder)
        assert distance(model, [ids], [out]) < 0.05
        assert distance(model, [ids], [plain]) > 0.5
        oracle = model.unload()


@pytest.mark.parametrize(
    ("strategy", "density", "signs"),
    [
        ("linear", 0.0, "total"),
        ("ties", 0.5, "total"),
        ("ties", 0.3, "frequency"),
        ("dare_linear", 1.0, "total"),
        ("dare_ties", 1.0, "frequency"),
    ],
)
def test_merges_follow_pefts_functions(tiny, start, tmp_path, strategy, density, signs):
    from peft.utils import merge_utils

    folder, base = tiny("llama", **BIASED)
    members = [make_adapter(tmp_path / str(seed), base, seed) for seed in range(3)]
    weights = (0.9, 0.7, -0.4)
    combine = getattr(merge_utils, "task_arithmetic" if strategy == "linear" else strategy)
    extra = {"linear": (), "dare_linear": (density,)}.get(strategy, (density, signs))
    for first, *others in zip(*(member.parameters() for member in members), strict=True):
        if first.requires_grad:
            first.data = combine([first, *others], torch.tensor(weights), *extra)
    merge = LoraMerge(
        weights=weights, strategy=strategy, density=density, majority_sign_method=signs
    )
    choice = choose(*(tmp_path / str(seed) for seed in range(3)), merge=merge)
    assert_matches(start(folder), choice, members[0], base)


def test_dare_keeps_a_share_of_the_weights_and_all_shards_agree():
    ones = torch.ones(64, 64)
    target = LoraTarget(*[TensorLocation("float32", (64, 64), 0)] * 2)
    merge = LoraMerge(weights=(1.0,), strategy="dare_linear", density=0.25)
    bundle = PayloadHeader([LoraHeader({"m": target}, ones.nbytes)], merge, seed=7)
    first, second = (read_adapter(pack(bundle, [ones.numpy().tobytes()]))["m"] for _ in range(2))
    assert torch.equal(first.a, second.a) and torch.equal(first.b, second.b)
    assert first.a.unique().tolist() == [0, 4] and first.a.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_refused(dtype, value):
    target = LoraTarget(*[TensorLocation(dtype, (3, 67), 0)] * 2)
    for place in (0, 100, -1):
        values = torch.ones(3 * 67, dtype=getattr(torch, dtype))
        values[place] = value
        bundle = PayloadHeader([LoraHeader({"m": target}, values.nbytes)])
        with pytest.raises(Fault, match="NaN or infinity"):
            read_adapter(pack(bundle, [values.view(torch.uint8).numpy().tobytes()]))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_head_with_weights_of_its_own_is_refused(tiny, start, tmp_path, shards):
    """Only its last row differs, which rank 0 of two does not hold."""
    folder, base = tiny("llama", **BIASED)
    make_adapter(tmp_path, base, target_modules=["lm_head"])
    key = "base_model.model.lm_head.base_layer.weight"
    rewrite(tmp_path, lambda old: old | {key: torch.cat([old[key][:-1], old[key][-1:] * 1.1])})
    with sharded(shards), pytest.raises(RequestError, match="weights of its own for lm_head"):
        generate(start(folder, kernels="reference"), [choose(tmp_path)], [PROMPT])


def test_weights_that_overflow_once_scaled_are_refused(tiny, start, tmp_path):
    folder, base = tiny("llama", **BIASED)
    rewrite(write_random(tmp_path, base.config.to_dict()), lora_alpha=1e40)
    with pytest.raises(RequestError, match=r"q_proj overflow.*lora_alpha"):
        generate(start(folder), [choose(tmp_path)], [PROMPT])


@pytest.fixture
def merging(start):
    return lambda folder, adapter: start(
        folder, adapter_id=str(adapter), merge_adapter_weights=True
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"use_dora": True, "bias": "lora_only"}),
        ("llama", {"target_modules": ["lm_head", "down_proj", *QV], "lora_bias": True}),
    ],
)
def test_merging_into_the_weights(tiny, merging, tmp_path, family, options):
    folder, base = tiny(family)
    oracle = make_adapter(tmp_path, base, **options)
    driver = merging(folder, tmp_path)
    assert distance(oracle, [PROMPT], generate(driver, [None], [PROMPT])) < TOLERANCE
    with pytest.raises(RequestError, match="--merge-adapter-weights rules out"):
        generate(driver, [choose("other")], [PROMPT])


def test_a_tied_head_is_not_merged(tiny, merging, tmp_path):
    folder, base = tiny("gpt2")
    make_adapter(tmp_path, base, target_modules=["lm_head"])
    with pytest.raises(Fault, match="tied embedding"):
        merging(folder, tmp_path)
