"""The self-check at start: quiet on right kernels, and naming any wrong one.

The reference in 16 bits stands in for a right back end where Triton's interpreter is too slow.
"""

import gc
import logging
import math
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.models.checked import Checked, ignore
from tests.models.compare import resaved
from tests.models.rows.table import ROWS
from tests.models.test_quantised import as_gptq
from tests.support.loading import prepare_load
from tests.support.runner import Driver
from tests.support.tiny_encoders import SEQUENCE, make_model
from tgi_py.errors import Fault
from tgi_py.kernels.batch import SamplingField
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.kernels.reference.sampling import sample as sample_row
from tgi_py.models.load import load_model
from tgi_py.models.self_check import sampling
from tgi_py.models.self_check.run import CHECKS, VARIABLE, self_check_for
from tgi_py.protocol.request import Grammar, GrammarKind, SamplingParams
from tgi_py.specs import FAMILIES
from tgi_py.specs.dtypes import KV_CACHE_DTYPES
from tgi_py.specs.quantization import AT_LOAD
from tgi_py.system import devices

BF16, FP16 = torch.bfloat16, torch.float16
STORAGE = {"pack", "pack_experts", "pack_heads", "new_cache", "new_latent_cache", "new_lora_bank"}
KERNELS = sorted(Ops.__abstractmethods__ - STORAGE)
MARGIN = 0.5  # right kernels must stay within this share of the error that is allowed


def reference(dtype=BF16, kv_dtype=None):
    return ReferenceOps("cpu", dtype, kv_dtype)


def interpreted(dtype=FP16, kv_dtype=None):
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("needs Triton's interpreter")
    from tgi_py.kernels.triton.ops import TritonOps
    from tgi_py.kernels.triton.runtime import TritonRuntime

    return TritonOps(TritonRuntime(torch.device("cpu")), dtype, kv_dtype or dtype)


BACK_ENDS = [reference, pytest.param(interpreted, marks=pytest.mark.slow)]


def folder_of(tiny, row):
    family, changes, _ = ROWS[row]
    return tiny(family, **changes)[0]


def spy_on(ops, after):
    """Calls `after(op, arguments)` when an op returns, but not one that another op called."""
    depth = 0

    def spy(op, original):
        def call(*arguments):
            nonlocal depth
            depth += 1
            original(*arguments)
            depth -= 1
            if not depth:
                after(op, arguments)

        return call

    for op in KERNELS:
        setattr(ops, op, spy(op, getattr(ops, op)))
    return ops


# Right kernels


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("row", ROWS)
def test_every_family_passes(tiny, row, back_end):
    # LoRA is the same for every family, and a third of the interpreter's time.
    flags = {"lora": False} if back_end is interpreted else {}
    assert 0 < Checked(folder_of(tiny, row), back_end(), **flags).run() < MARGIN


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("scheme", [*AT_LOAD, "gptq"])
def test_every_quantisation_scheme_passes(tiny, tmp_path, scheme, back_end):
    folder, flags = tiny("mixtral")[0], {"quantize": scheme}
    if scheme == "gptq":  # with act-order, and padded groups on one of two shards
        folder, flags = as_gptq(folder, tmp_path, False)[0], {"world_size": 2}
    checked = Checked(folder, back_end(), **flags)
    assert 0 < checked.run("lookup", "linear", "expert_linear") < MARGIN


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("kv_dtype", KV_CACHE_DTYPES)
@pytest.mark.parametrize("row", ["llama", "mpt"])  # with RoPE; with ALiBi and clipping
def test_every_kv_cache_type_passes(tiny, row, kv_dtype, back_end):
    ops = back_end(kv_dtype=getattr(torch, KV_CACHE_DTYPES[kv_dtype]))
    assert 0 < Checked(folder_of(tiny, row), ops).run("rope_store", "attend") < MARGIN


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_each_rank_checks_itself_without_a_collective(tiny, rank):
    checked = Checked(tiny("qwen2_moe")[0], reference(), rank=rank, world_size=4)
    assert not torch.distributed.is_initialized() and checked.run() < MARGIN
    ops = {call.op for call in checked.calls}
    assert "write_tokens" in ops and ("sample" in ops) == (rank == 0)


FACTORS = [0, 1e-25, 1e-7, 1e-4, 1e3, 1e5, 1e7, math.inf, math.nan]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_odd_weights_are_not_blamed_on_a_kernel(tiny, tmp_path, dtype):
    def spoil(tensors):
        for weight in (weight for weight in tensors.values() if weight.dim() == 2):
            for row, factor in enumerate(FACTORS):
                weight[row :: len(FACTORS) + 1] *= factor
        return tensors

    folder = resaved(tiny("mixtral")[0], tmp_path, tensors=spoil)
    assert Checked(folder, reference(dtype)).run() < MARGIN


@pytest.mark.parametrize("vocabulary", [8, 33, 8192, 50_257, 262_208])
def test_sampling_is_never_near_a_tie(tiny, vocabulary):
    """A sampler that is off by 100 times fp32's rounding still passes."""
    ops = reference()
    right = ops.sample

    def nearly(logits, *others):
        right(logits.add_(1e-5 * torch.randn_like(logits)), *others)

    ops.sample = nearly
    harness = Checked(tiny("llama")[0], ops).check.harness
    for _ in range(2):
        CHECKS["sample"](harness, vocabulary)
    assert 0 < harness.worst < MARGIN


def test_typical_p_is_clear_of_ties_wherever_the_mean_logit_falls():
    """Tokens on both sides of the mean are equally typical when it lies midway between them."""
    generator = torch.Generator().manual_seed(0)
    for tail in torch.linspace(-9, -6, 200):
        logits = torch.cat([torch.linspace(0, -2.5, 32), tail.expand(300)])
        mass = sampling._unambiguous_mass(logits, SamplingField.TYPICAL_P)
        rows = logits + 1e-3 * torch.randn(4, len(logits), generator=generator)
        for row in rows:
            sample_row(
                row,
                sampling._params_row(
                    {SamplingField.TEMPERATURE: 1.0, SamplingField.TYPICAL_P: mass}
                ),
            )
        assert (rows.isinf() == rows[0].isinf()).all()


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("model", ["smollm", "gpt2"])
def test_trained_weights_pass(request, model, dtype, quantize):
    checked = Checked(request.getfixturevalue(model), reference(dtype), quantize=quantize)
    assert 0 < checked.run() < MARGIN


# What is covered


def test_every_kernel_has_a_check():
    assert sorted(CHECKS) == KERNELS


def layout_of(op, arguments):
    """The buffers' types, widths, row strides and alignments."""
    buffers = [a for a in arguments if isinstance(a, torch.Tensor) and a.dim() == 2]
    return op, *((b.dtype, b.shape[1], b.stride(0), b.data_ptr() % 16) for b in buffers)


@pytest.mark.parametrize("row", ["qwen2_moe", "gemma2", "gemma3", "opt-350m", "falcon-40b", "gpt2"])
def test_it_covers_the_calls_of_real_steps_and_no_others(tiny, row):
    served, checked, folder = set(), set(), folder_of(tiny, row)

    def adjust(model):
        spy_on(model.ops, lambda *call: served.add(layout_of(*call)))

    driver = Driver(folder, adjust, kernels="reference", dtype="float32")
    grammar = Grammar(GrammarKind.REGEX, "[a-z]+")
    penalized = SamplingParams(temperature=1.0, repetition_penalty=1.2)
    driver.generate([[5] * 20], 2, sampling=penalized, grammar=grammar, adapter_slot=0)
    ops = spy_on(reference(torch.float32), lambda *call: checked.add(layout_of(*call)))
    Checked(folder, ops).run()
    assert served == checked and {"lora", "apply_token_mask", "penalize"} < {
        op for op, *_ in served
    }


def test_like_layers_are_checked_once(tiny):
    two, six = (
        Counter(call.op for call in Checked(tiny("gemma2", **size)[0], reference()).calls)
        for size in ({}, {"num_hidden_layers": 6})
    )
    assert two == six and two["attend"] == 2  # with a window, and without


def test_lora_is_left_out_without_adapters(tiny):
    checked = Checked(tiny("llama")[0], reference(), lora=False)
    assert "lora" not in {call.op for call in checked.calls}


def test_no_tensor_outlives_it(tiny):
    made = []
    ops = spy_on(reference(), lambda _, arguments: made.extend(map(storage_of, arguments)))
    checked = Checked(tiny("mixtral")[0], ops)
    gc.disable()  # nor does one wait in a cycle
    try:
        checked.run()
        assert any(made) and not any(storage and storage() for storage in made)
    finally:
        gc.enable()


def storage_of(argument):
    return weakref.ref(argument.untyped_storage()) if isinstance(argument, torch.Tensor) else None


# Wrong kernels

WRITES = {
    "norm_heads": 0,
    "rope_store": 0,
    "latent_store": 0,
    "scale_logits": 0,
    "penalize": 0,
    "apply_token_mask": 0,
}
WRITES |= {"add": 1, "lookup": 2, "sample": 2, "add_norm": 3, "angles": 2}
WRITES |= {"rope": 0, "pool": 2, "bidirectional_attend": 3}  # any other writes its last argument
ENCODER_OPS = ("rope", "pool", "bidirectional_attend")
USERS = dict.fromkeys(["route", "expert_linear", "moe_combine", "add_gated"], "qwen2_moe")
USERS |= {"add": "gpt2", "norm_heads": "qwen3", "scale_logits": "gemma2"}
USERS |= {"sigmoid_gate": "qwen3_next", "linear_attention": "qwen3_next"}
USERS |= dict.fromkeys(["causal_conv", "selective_scan"], "mamba")
USERS |= dict.fromkeys(["head_linear", "latent_store", "latent_attend"], "minicpm3")
USERS |= {"rescale": "gemma4_unified", "sum_squares": "olmo2", "norm_slice": "olmo2"}


def do_nothing(ops, op):
    setattr(ops, op, lambda *arguments: None)


def spoil_last_column(ops, op):
    def spoil(called, arguments):
        if called == op:
            out = arguments[WRITES.get(op, -1)]
            if op == "write_tokens":
                out = out.history
            elif op == "rope_store":
                out = out[:, : arguments[1].heads * arguments[1].head_size]
            out[..., -1] = 1 + out[..., -1].clamp(min=-9)

    spy_on(ops, spoil)


def failure(checked, *only):
    with pytest.raises(Fault) as caught:
        checked.run(*only)
    assert caught.value.code == "kernel-mismatch"
    return caught.value.problem


@pytest.mark.parametrize("corrupt", [do_nothing, spoil_last_column])
@pytest.mark.parametrize("op", KERNELS)
def test_a_wrong_kernel_is_named(tiny, tmp_path, op, corrupt):
    ops, family = reference(), USERS.get(op, "llama")
    if family not in FAMILIES:
        pytest.skip("no family calls it")
    corrupt(ops, op)
    shards = 2 if family == "olmo2" else 1  # only a norm that spans shards needs its two ops
    is_encoder = op in ENCODER_OPS
    folder = (
        make_model(tmp_path, "modernbert", SEQUENCE)[0] if is_encoder else folder_of(tiny, family)
    )
    assert f"The {op} kernel " in failure(Checked(folder, ops, world_size=shards))


def short_vocabulary(sample):
    def wrong(logits, batch, tokens, logprobs):
        sample(logits, batch, tokens, logprobs)
        tokens[batch.sampling_params[:, SamplingField.TEMPERATURE] > 0] %= 8192

    return wrong


def without_field(field, neutral):
    def corrupt(op):
        def wrong(logits, batch, *others):
            sampling_params = batch.sampling_params.index_fill(1, torch.tensor(field), neutral)
            op(logits, replace(batch, sampling_params=sampling_params), *others)

        return wrong

    return corrupt


def without_trait(**traits):
    return lambda op: lambda x, layer, *others: op(x, replace(layer, **traits), *others)


def skips_last_inputs(tokens):
    def corrupt(linear):
        def wrong(x, matrix, out):
            if len(x) in tokens:
                x = x.index_fill(1, torch.tensor(x.shape[1] - 1), 0)
            linear(x, matrix, out)

        return wrong

    return corrupt


def skips_a_block(rows):
    def corrupt(attend):
        def wrong(q, attention, cache, batch, out):
            table = batch.block_table.clone()
            if rows(batch.shape):
                table[0, 5] = (table[0, 5] + 1) % 3
            attend(q, attention, cache, replace(batch, block_table=table), out)

        return wrong

    return corrupt


@pytest.mark.parametrize(
    ("row", "op", "corrupt"),
    [
        ("llama", "sample", without_field(SamplingField.TOP_K, 0)),
        ("llama", "sample", without_field(SamplingField.TOP_P, 1)),
        ("llama", "sample", without_field(SamplingField.MIN_P, 0)),
        ("llama", "sample", without_field(SamplingField.TYPICAL_P, 1)),
        ("llama", "penalize", without_field(SamplingField.REPETITION, 1)),
        ("llama", "penalize", without_field(SamplingField.FREQUENCY, 0)),
        ("llama", "penalize", without_field(SamplingField.PRESENCE, 0)),
        ("llama", "linear", skips_last_inputs(range(1, 17))),
        ("llama", "linear", skips_last_inputs(range(65, 257))),
        ("llama", "linear", skips_last_inputs(range(257, 8192))),
        ("llama", "attend", skips_a_block(lambda shape: shape.long_tokens)),
        ("llama", "attend", skips_a_block(lambda shape: shape.rows > 4)),
        ("mistral", "attend", without_trait(window=7)),
        ("gemma2", "attend", without_trait(cap=None)),
        ("bloom", "attend", without_trait(slopes=None)),
        ("gptj", "rope_store", without_trait(paired=False)),
        ("mpt", "rope_store", without_trait(clip=None)),
        ("gpt2", "norm", without_trait(centered=False)),
    ],
)
def test_a_fault_in_one_path_is_found(tiny, row, op, corrupt):
    ops = reference()
    setattr(ops, op, corrupt(getattr(ops, op)))
    assert f"The {op} kernel " in failure(Checked(folder_of(tiny, row), ops, quantize="int4"))


def test_draws_land_beyond_the_first_8192_tokens(tiny):
    ops = reference()
    ops.sample = short_vocabulary(ops.sample)
    assert "the sampled tokens" in failure(Checked(tiny("llama", vocab_size=8200)[0], ops))


def test_a_wrong_cache_is_found_by_attention(tiny):
    def swap(op, arguments):
        if op == "rope_store":
            values = arguments[3].values
            values.copy_(values.flip(3))

    assert "the kernels filled" in failure(Checked(tiny("llama")[0], spy_on(reference(), swap)))


def test_outputs_that_the_reference_skips_must_be_written(tiny):
    ops = reference()
    checked = Checked(tiny("llama")[0], ops)
    head = [call for call in checked.calls if call.op == "linear"][-1].arguments[1]
    skipped = min(set(range(head.packed.outputs)) - set(head.rows.tolist()))
    right = ops.linear

    def wrong(x, matrix, out):
        before = out.clone()
        right(x, matrix, out)
        if matrix is head.packed:
            out[:, skipped] = before[:, skipped]

    ops.linear = wrong
    assert "never written" in failure(checked)


def test_a_kernel_that_cannot_run_is_named(tiny):
    def refuse(*arguments):
        raise RuntimeError("out of resource: shared memory\nand more")

    ops = reference()
    ops.attend = refuse
    with pytest.raises(Fault, match=r"The attend kernel cannot run .*shared memory\).*unusable"):
        Checked(tiny("llama")[0], ops).run()


def test_a_failure_names_the_gpu_and_the_versions(tiny, monkeypatch):
    triton = pytest.importorskip("triton")
    gpus = devices.Gpu("A10", 24 << 30, (8, 6)), devices.Gpu("NVIDIA H100", 80 << 30, (9, 0))
    monkeypatch.setattr(devices, "find_gpus", lambda: devices.GpuInventory(gpus))
    monkeypatch.setattr(devices, "installed_driver", lambda: devices.Driver((13, 0), "580.65.06"))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    ops = reference()
    do_nothing(ops, "norm")
    checked = Checked(tiny("llama")[0], ops)
    checked.check._ops = SimpleNamespace(device=torch.device("cuda", 1), dtype=BF16)
    assert (
        f"on cuda:1, NVIDIA H100 (sm_90), in bfloat16, with torch {torch.__version__}, "
        f"Triton {triton.__version__}, CUDA 12.6, driver 580.65.06 for CUDA 13.0;"
    ) in failure(checked, "norm")


# At start


@pytest.mark.parametrize(
    ("name", "device", "variable", "runs"),
    [
        ("triton", "cuda", "", True),
        ("triton", "cuda", "0", False),
        ("triton", "cpu", "", False),
        ("triton", "cpu", "1", True),
        ("reference", "cuda", "1", False),
        ("cpu", "cpu", "1", False),
    ],
)
def test_when_it_runs(monkeypatch, name, device, variable, runs):
    gpu = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setenv(VARIABLE, variable)
    ops = reference()
    ops.name, ops.device = name, torch.device(device)
    assert (self_check_for(ops) is not None) == runs


def test_a_bad_switch_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "off")
    with pytest.raises(Fault, match="is 'off': set it to 0 or 1"):
        self_check_for(reference())


@pytest.mark.slow
def test_a_load_logs_one_line_or_stops(tiny, monkeypatch, caplog):
    kernels = type(interpreted())
    monkeypatch.setenv(VARIABLE, "1")
    load, _ = prepare_load(tiny("llama")[0], kernels="triton", device="cpu", quantize="int4")
    with caplog.at_level(logging.INFO, "tgi_py.models.self_check"):
        load_model(load, ignore)
    [line] = [record.message for record in caplog.records if "self_check" in record.name]
    assert line.startswith("Self-check passed in ")
    monkeypatch.setattr(kernels, "norm", lambda *arguments: None)
    with pytest.raises(Fault, match=r"The norm kernel .*\[kernel-mismatch\]"):
        load_model(load, ignore)
