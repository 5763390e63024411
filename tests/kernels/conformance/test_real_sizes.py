"""Widths, vocabularies and contexts of real models, in buffers aligned to 16 bytes and not.

A compiler makes other code for these than for small ones: it vectorises aligned loads, and
pipelines loops. So each loop here runs more than once, and a pipelined one more often than it has
stages, even when its work is split to fill an H100.
"""

import math

import pytest
import torch

from tests.kernels.conformance import test_latent as latent
from tests.kernels.conformance.test_attention import ROUNDED_KV, attend
from tests.kernels.conformance.test_matrices import HALF_ADAPTERS, cpu_tolerance
from tests.kernels.conformance.test_rowwise import make_norm
from tests.kernels.conformance.test_sampling import FP32, sample
from tgi_py.kernels.latent import LatentParams
from tgi_py.kernels.operands import AttentionParams, Code, LoraPart, RouterParams
from tgi_py.specs.activation import Activation
from tgi_py.specs.routing import Routing

INTERPRETED = False  # it would take many minutes, and makes no code that depends on the size

either_alignment = pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
VOCABULARIES = [32_000, 50_257, 128_256, 262_144]  # Llama 2, GPT-2, Llama 3, Gemma 3

# name: the arguments of `Rig.quantized` but for the shape
FORMATS = {
    "int4-ours": {"code": Code.INT4, "group": 32, "integer_math": True},
    "int4-zeros": {"code": Code.INT4, "group": 128, "zeros": True},
    "int8-ours": {"code": Code.INT8, "group": 32, "integer_math": True},
    "table4": {"code": Code.TABLE4, "group": 64, "scales": torch.float32},
    "fp8": {"code": Code.FP8, "group": 256, "scales": torch.float32},
}


def check_linear(conforms, name, tokens, inputs, outputs, aligned=True):
    def case(ops, rig):
        weight = rig.quantized(outputs=outputs, width=inputs, **FORMATS[name])
        out = rig.empty(tokens, outputs)
        ops.linear(rig.random(tokens, inputs), ops.pack(weight, rig.host(outputs)), out)
        return [out]

    conforms(case, cpu_tolerance=cpu_tolerance(name), aligned=aligned)


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("name", FORMATS)
def test_linear_with_many_inputs(conforms, name, tokens):
    """Each of 8 splits takes 5 steps."""
    check_linear(conforms, name, tokens, 5120, 144)


@pytest.mark.parametrize("tokens", [2, 70, 300])
def test_unaligned_linear(conforms, tokens):
    check_linear(conforms, "int4-zeros", tokens, 5120, 139, aligned=False)


@pytest.mark.parametrize(("tokens", "outputs"), [(1, 1536), (1, 18_944), (200, 8960)])
def test_linear_with_many_outputs(conforms, tokens, outputs):
    """The larger two fill a GPU without a split."""
    check_linear(conforms, "int4-ours", tokens, 640, outputs)


def test_lookup(conforms):
    def case(ops, rig):
        ids, outs = rig.ints(rig.integers(9000, 40)), [rig.empty(40, 2048) for _ in range(2)]
        ops.lookup(ops.pack(rig.host(9000, 2048)), ids, outs[0])
        ops.lookup(ops.pack(rig.quantized(Code.INT8, 9000, 2048, 32)), ids, outs[1], 45.0)
        return outs

    conforms(case)


@pytest.mark.parametrize(
    ("tokens", "inputs"), [(2, 5120), (16, 640), (17, 640), (150, 640), (600, 1024)]
)
@pytest.mark.parametrize("name", ["dense", "int4-zeros"])
def test_experts(conforms, name, tokens, inputs):
    """16 tokens are not grouped. 600 are in two passes, and take the largest tile."""

    def weight(rig):
        if name == "dense":
            return rig.host(256, inputs, scale=inputs**-0.5)
        return rig.quantized(outputs=256, width=inputs, **FORMATS[name])

    def case(ops, rig):
        stack, out = (
            ops.pack_experts((weight(rig) for _ in range(8)), 8),
            rig.empty(2 * tokens, 256),
        )
        experts = torch.rand(tokens, 8, generator=rig.generator).argsort()[:, :2].contiguous()
        groups = ops.group_by_expert(rig.ints(experts), 8)
        ops.expert_linear(rig.random(tokens, inputs), stack, groups, out)
        return [out]

    conforms(case, cpu_tolerance=cpu_tolerance(name))


@either_alignment
def test_routing_among_128_experts(conforms, aligned):
    def case(ops, rig):
        logits, out = rig.empty(3, 128, torch.float32), rig.empty(3, 2048)
        logits.copy_(torch.randn(3, 128, generator=rig.generator))
        experts, weights = rig.ints([[-1] * 8] * 3), rig.put(torch.zeros(3, 8))
        ops.route(logits, RouterParams(Routing()), experts, weights)
        ops.moe_combine(rig.random(24, 2048), weights, out)
        return [experts, weights, out]

    conforms(case, aligned=aligned)


@either_alignment
def test_lora(conforms, aligned):
    def part(rig, start, width, rank):
        a, b = rig.host(rank, 4096, scale=1 / 64), rig.host(width, rank, scale=rank**-0.5)
        return LoraPart(start, a, b)

    def case(ops, rig):
        bank = ops.new_lora_bank(2, 4096, 1536, 64)
        bank.put(0, [part(rig, 0, 1024, 64), part(rig, 1280, 256, 16)])
        bank.put(1, [part(rig, 1024, 256, 24)])
        batch = rig.batch([(0, 9, 1), (1, 0, 20)], adapters=[0, 1])
        out = rig.random(batch.shape.tokens, 1536)
        ops.lora(rig.random(batch.shape.tokens, 4096), bank, batch, out)
        return [out]

    conforms(case, tolerance=HALF_ADAPTERS, aligned=aligned)


# One of 8 shards of Llama 3 8B, SmolLM2-135M, one of 8 shards of Gemma 2 9B, and heads without
# groups, whose tile of queries spans the most keys.
LAYERS = {
    "llama": AttentionParams(4, 1, 128, 128**-0.5),
    "smollm": AttentionParams(9, 3, 64, 64**-0.5),
    "gemma": AttentionParams(2, 1, 256, 256**-0.5, window=400, cap=50.0),
    "ungrouped": AttentionParams(1, 1, 128, 128**-0.5, window=450),
}


@pytest.mark.parametrize("name", LAYERS)
def test_prefill_after_a_long_prefix(conforms, name):
    layer = LAYERS[name]
    conforms(attend([(1, 500, 140)], layer, layer.head_size), tolerance=ROUNDED_KV)


@pytest.mark.parametrize("rows", [64, 512])
@pytest.mark.parametrize("name", ["llama", "smollm", "gemma"])
def test_decode_in_a_padded_graph(conforms, name, rows):
    layer = LAYERS[name]
    context = 2100 if (name, rows) == ("llama", 64) else 520
    case = attend([(2, context, 1), (0, 70, 1)], layer, layer.head_size, padding=rows - 2)
    conforms(case, tolerance=ROUNDED_KV)


def test_a_context_in_more_parts_than_the_merge_takes_at_once(conforms):
    conforms(attend([(2, 4400, 2)], LAYERS["llama"], 128), tolerance=ROUNDED_KV)


def test_more_rows_than_the_work_list_takes_at_once(conforms):
    """Rows share slots, so their keys are stored beforehand. Split rows lie at both ends."""
    layer = AttentionParams(2, 1, 32, 0.2)

    def case(ops, rig):
        if ops.name == "cpu":
            pytest.skip("it has no work list, and tells rows apart by their slots")
        table = rig.block_table(1, 700)
        cache = rig.cache(table, 1, 32)
        ops.rope_store(rig.random(702, 128), layer, None, cache, rig.batch([(0, 0, 700)], table))
        rows = [(0, 699, 1), *((0, i % 70, 1 + i % 2) for i in range(300)), (0, 500, 3)]
        batch = rig.batch([*rows, (0, 650, 9)], table)
        q, out = rig.random(batch.shape.tokens, 64), rig.empty(batch.shape.tokens, 64)
        ops.attend(q, layer, cache, batch, out)
        return [out[:-2]]

    conforms(case)


@pytest.mark.parametrize(
    ("traits", "options"),
    [
        ({}, {"sinks": True, "alibi": True}),
        ({"window": 600}, {}),
        ({"window": 580, "chunked": True}, {}),
        ({"sees_ahead": True}, {"spans": [range(1110, 1190)]}),
    ],
    ids=["sinks", "window", "chunks", "spans"],
)
def test_a_prompts_keys_in_several_parts(conforms, traits, options):
    layer = AttentionParams(2, 1, 32, 0.2, **traits)
    conforms(attend([(1, 1100, 100)], layer, **options), tolerance=ROUNDED_KV)


def test_a_prompts_latents_in_several_parts(conforms):
    conforms(latent.attend([(1, 1100, 12)], latent.SMALL), tolerance=ROUNDED_KV)


def test_heads_of_512(conforms):
    """Gemma 4's layers with full attention."""
    layer = AttentionParams(8, 1, 512, 512**-0.5)
    conforms(attend([(2, 200, 1), (0, 130, 12)], layer, 512), tolerance=ROUNDED_KV)
    conforms(attend([(2, 200, 1)], layer, 512, padding=600), tolerance=ROUNDED_KV)


def test_sinks_of_gpt_oss(conforms):
    layer = AttentionParams(16, 2, 64, 0.125, window=128)
    conforms(attend([(2, 300, 1), (0, 200, 70)], layer, 64, sinks=True), tolerance=ROUNDED_KV)


@pytest.mark.parametrize(
    ("heads", "rows", "padding"),
    [(16, [(2, 200, 1), (0, 130, 9)], 2), (20, [(2, 140, 2)], 600), (128, [(2, 140, 1)], 2)],
    ids=["deepseek-v2-lite", "glm-4.7-flash", "deepseek-v3"],
)
def test_latent_attention(conforms, heads, rows, padding):
    layer = LatentParams(heads, 512, 64, 576**-0.5, paired=True)
    conforms(latent.attend(rows, layer, padding), tolerance=ROUNDED_KV)


def test_a_whole_layer_of_llama_8b(conforms):
    case = attend([(1, 70, 1), (0, 0, 40)], AttentionParams(32, 8, 128, 128**-0.5), 128)
    conforms(case, tolerance=ROUNDED_KV)


def test_unaligned_attention(conforms):
    case = attend([(0, 300, 1), (1, 300, 40)], LAYERS["llama"], 128, padding=300)
    conforms(case, tolerance=ROUNDED_KV, aligned=False)


@pytest.mark.parametrize("kv_dtype", [torch.int8, torch.float8_e4m3fn], ids=["int8", "e4m3"])
def test_long_contexts_in_an_eight_bit_cache(conforms, kv_dtype):
    case = attend([(0, 330, 1), (1, 330, 40)], LAYERS["llama"])
    conforms(case, kv_dtype, tolerance=0.02)  # a value may round either way


@either_alignment
@pytest.mark.parametrize(("width", "centered"), [(4096, False), (5120, True), (16_384, False)])
def test_add_norm(conforms, width, centered, aligned):
    def case(ops, rig):
        x, residual = rig.random(2, width), rig.random(2, width)
        ops.add_norm(x, residual, make_norm(rig, width, centered=centered), x)
        return [x, residual]

    conforms(case, aligned=aligned)


@either_alignment
def test_activate_and_gather(conforms, aligned):
    def case(ops, rig):
        inner, out = rig.empty(2, 14_336), rig.empty(3, 14_336)
        ops.activate(rig.random(2, 2 * 14_336), Activation.SILU, inner)
        ops.gather(inner, rig.ints([1, 1, 0]), out)
        return [inner, out]

    conforms(case, aligned=aligned)


def test_tokens_and_angles_of_a_prompt(conforms):
    def case(ops, rig):
        batch = rig.batch([(3, 70, 1), (5, 700, 150)])
        tokens, angles = rig.ints([-7] * 153), rig.empty(153, 128, torch.float32)
        ops.read_tokens(batch, tokens)
        ops.angles(rig.put(torch.rand(8, 65, generator=rig.generator)), batch, angles)
        return [tokens, angles[:-2]]

    conforms(case, tolerance=1e-5, exact=True)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_draws_reach_the_whole_vocabulary(conforms, vocabulary):
    """Five tokens, far apart, each hold a fifth of the mass."""
    likely = [5, 8192, vocabulary // 2, vocabulary - 8193, vocabulary - 1]

    def case(ops, rig):
        logits = rig.random(5, vocabulary, torch.float32)
        logits[:, likely] = 25.0
        sampling_params = [{"temperature": 1.0, "draw": draw} for draw in (0.1, 0.3, 0.5, 0.7, 0.9)]
        tokens, logprobs = sample(ops, rig, logits, sampling_params)
        assert tokens.tolist() == likely
        return [logprobs]

    conforms(case, **FP32)


@pytest.mark.parametrize(
    ("vocabulary", "aligned"), [(50_257, True), (128_256, True), (32_000, False)]
)
def test_sample(conforms, vocabulary, aligned):
    sampling_params = [
        {},
        {"temperature": 0.7, "top_k": 50, "draw": 0.9},
        # Kernels sum the masses in fp32, so the cut must not lie within 1e-5 of a token's edge.
        {"temperature": 1.0, "top_p": 0.8, "draw": 0.55},
        {"temperature": 1.0, "typical_p": 0.6, "draw": 0.8},
    ]

    def case(ops, rig):
        # Not `rig.random`, whose rounding to 16 bits makes ties of so many logits.
        logits = rig.empty(len(sampling_params), vocabulary, torch.float32)
        logits.copy_(4 * torch.randn(logits.shape, generator=rig.generator))
        logits[:, 1::5] = -math.inf
        return [*sample(ops, rig, logits, sampling_params), logits]

    conforms(case, aligned=aligned, **FP32)


@pytest.mark.parametrize("vocabulary", [50_257, 128_256])
def test_penalties_and_masks(conforms, vocabulary):
    def case(ops, rig):
        sampling_params = [{"repetition": 1.3, "frequency": 0.25, "presence": 0.5}] * 2
        sampling_batch = rig.sampling_batch(
            sampling_params, [1, 7], [1024, 700], [0, 100], vocabulary
        )
        sampling_batch.history[:, 600:700] = sampling_batch.history[
            :, :100
        ]  # repeats in another pass
        logits = rig.random(2, vocabulary, torch.float32)
        allowed = rig.integers(256, 2, math.ceil(vocabulary / 32) * 4).to(torch.uint8)
        ops.penalize(logits, sampling_batch)
        ops.apply_token_mask(logits, rig.ints(allowed.view(torch.int32)))
        return [logits]

    conforms(case, **FP32)
