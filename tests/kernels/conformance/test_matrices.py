"""Dense and quantised matrices, experts and adapters."""

from functools import partial

import pytest
import torch

from tests.kernels.conformance.rig import Rig
from tgi_py.kernels.operands import Code, LoraPart

ROUNDED_INPUTS = 0.05  # what `integer_math` may cost; only the CPU back end makes use of it
# For other codes but fp8, the CPU rounds a row of inputs to steps of its norm / 46,000.
# At 5,120 inputs, the outputs' error has a standard deviation of 4.5e-4.
WORD_INPUTS = 4e-3
HALF_ADAPTERS = 4e-3  # a back end may keep them in fp16


def dense(rig, outputs, dtype):
    """Transposed in memory, as GPT-2's are."""
    return rig.host(200, outputs, scale=0.07).to(dtype).T


def reordered(rig, outputs):
    return rig.quantized(Code.INT4, outputs, 192, 64, zeros=True, columns=rig.integers(170, 192))


def coded(code, width, group, **options):
    return partial(Rig.quantized, code=code, width=width, group=group, **options), width


# name: (what makes the weight, its inputs)
FORMATS = {
    "fp32": (partial(dense, dtype=torch.float32), 200),
    "fp16": (partial(dense, dtype=torch.float16), 200),
    "bf16": (partial(dense, dtype=torch.bfloat16), 200),
    "int8-ours": coded(Code.INT8, 160, 32, integer_math=True),
    "int8-rows": coded(Code.INT8, 200, 200, scales=torch.float32),
    "int8-zeros": coded(Code.INT8, 256, 128, zeros=True),
    "int4-ours": coded(Code.INT4, 160, 32, integer_math=True),
    "int4-zeros": coded(Code.INT4, 384, 128, zeros=True),
    "int4-group-48": coded(Code.INT4, 144, 48, zeros=True, scales=torch.bfloat16),
    "int4-rows": coded(Code.INT4, 200, 200),
    "int4-act-order": (reordered, 170),
    "table4": coded(Code.TABLE4, 192, 64, scales=torch.float32),
    "fp8": coded(Code.FP8, 256, 128, scales=torch.float32),
}


def cpu_tolerance(name):
    if name.endswith("ours"):
        return ROUNDED_INPUTS
    return WORD_INPUTS if name.startswith(("int", "table")) else 0.0


def check_linear(conforms, name, tokens):
    make, inputs = FORMATS[name]

    def case(ops, rig):
        weight, x = make(rig, outputs=75), rig.random(tokens, inputs)
        out, logits = rig.empty(tokens, 75), rig.empty(tokens, 75, torch.float32)
        matrix = ops.pack(weight, rig.host(75))
        assert matrix.outputs == 75
        ops.linear(x, matrix, out)
        ops.linear(x, ops.pack(weight), logits)
        return [out, logits]

    conforms(case, cpu_tolerance=cpu_tolerance(name))


@pytest.mark.parametrize("name", FORMATS)
def test_linear(conforms, name):
    check_linear(conforms, name, 3)


@pytest.mark.parametrize("tokens", [1, 70, 300])
@pytest.mark.parametrize("name", ["bf16", "int8-ours", "int4-act-order"])
def test_linear_at_each_size_of_step(conforms, name, tokens):
    check_linear(conforms, name, tokens)


@pytest.mark.parametrize("name", ["int8-zeros", "int4-zeros"])
def test_quantised_weights_stay_small(make_ops, name):
    ops = make_ops(None)
    weight = FORMATS[name][0](Rig(ops, ops.dtype), outputs=128)
    assert weight.codes.nbytes <= ops.pack(weight).nbytes <= 1.3 * weight.codes.nbytes


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "int4-act-order"])
def test_lookup(conforms, name):
    make, inputs = FORMATS[name]

    def case(ops, rig):
        table = ops.pack(make(rig, outputs=75), rig.host(75))
        whole, shard = rig.empty(4, inputs), rig.empty(6, inputs)
        ops.lookup(table, rig.ints([74, 0, 9, 9]), whole, 8.0)
        ops.lookup(table, rig.ints([99, 100, 174, 175, -(2**31), 2**31 - 1]), shard, 8.0, 100)
        assert shard[1:3].any(1).all() and not shard[0].any() and not shard[3:].any()
        return [whole, shard]

    conforms(case)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("bf16", 1),
        ("bf16", 90),
        ("int8-ours", 5),
        ("int4-zeros", 5),
        ("int4-act-order", 5),
        ("table4", 5),
        ("fp8", 5),
    ],
)
def test_expert_linear(conforms, name, tokens):
    make, inputs = FORMATS[name]

    def case(ops, rig):
        stack = ops.pack_experts((make(rig, outputs=40) for _ in range(5)), 5)
        assert stack.outputs == 40
        picks = torch.rand(tokens, 4, generator=rig.generator).argsort()[:, :2]
        experts = rig.ints((picks + (picks >= 2)).contiguous())  # no token goes to expert 2
        experts = ops.group_by_expert(experts, 5)
        up, down = rig.empty(2 * tokens, 40), rig.empty(2 * tokens, 40)
        ops.expert_linear(rig.random(tokens, inputs), stack, experts, up)
        ops.expert_linear(rig.random(2 * tokens, inputs), stack, experts, down)
        return [up, down]

    conforms(case, cpu_tolerance=cpu_tolerance(name))


def lora_part(rig, start, width, rank, dora=False):
    extras = (rig.host(width), rig.host(width)) if dora else ()
    a, b = rig.host(rank, 200, scale=0.07), rig.host(width, rank, scale=rank**-0.5)
    return LoraPart(start, a, b, *extras)


def test_lora_with_mixed_ranks(conforms):
    def case(ops, rig):
        bank = ops.new_lora_bank(5, 200, 300, 64)
        bank.put(0, [lora_part(rig, 0, 300, 40)])
        bank.put(1, [lora_part(rig, 0, 100, 16), lora_part(rig, 200, 100, 1)])
        bank.put(4, [lora_part(rig, at, 90, 8, dora=at > 5) for at in (5, 95, 210)])
        rows = [(0, 0, 1), (1, 0, 3), (2, 0, 1), (3, 0, 2), (4, 0, 19), (5, 0, 9)]
        batch = rig.batch(rows, adapters=[1, 4, -1, 2, 0, 4])  # slot 2 leaves this layer alone
        out = rig.random(batch.shape.tokens, 300)
        ops.lora(rig.random(batch.shape.tokens, 200), bank, batch, out)
        return [out]

    conforms(case, tolerance=HALF_ADAPTERS)


def test_a_replay_sees_adapters_come_and_go(conforms):
    def case(ops, rig):
        bank = ops.new_lora_bank(2, 200, 64, 32)
        bank.put(0, [lora_part(rig, 0, 64, 4)])
        batch = rig.batch([(0, 0, 1), (1, 0, 1)], adapters=[0, 1])
        x, out = rig.random(4, 200), rig.random(4, 64)
        replay = ops.runtime.capture(lambda: ops.lora(x, bank, batch, out))
        bank.clear(0)
        assert bank.put(1, [lora_part(rig, 0, 64, 32)]) >= 32 * (200 + 64) * 2
        out.copy_(rig.host(4, 64))
        replay()
        return [out]

    conforms(case, tolerance=HALF_ADAPTERS)
