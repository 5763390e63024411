"""Real shapes on `meta` tensors, which have no values for the host to wait for."""

from itertools import product

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.conformance import test_latent as latent
from tests.kernels.conformance import test_recurrent as recurrent
from tests.kernels.conformance.rig import Rig
from tests.support.blocks import random_blocks
from tests.support.random_llama import (
    LLAMA_8B,
    MetaCheckpoint,
    llama,
    loading_on_meta,
    tensor_shapes,
)
from tgi_py import specs
from tgi_py.kernels.encoder import BidirectionalParams, Segments
from tgi_py.kernels.latent import LatentParams
from tgi_py.kernels.operands import AttentionParams, Code, NormParams, RouterParams
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import TritonRuntime
from tgi_py.kernels.triton.tiles import architecture
from tgi_py.models.load import load_decoder
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.request import LogprobOptions, SamplingParams
from tgi_py.protocol.step import Admit, StepPlan
from tgi_py.settings import Settings
from tgi_py.shard.worker import ModelWorker
from tgi_py.specs.activation import Activation
from tgi_py.specs.block_formats import BLOCK_FORMATS
from tgi_py.specs.routing import Routing, Scoring

BF16 = torch.bfloat16
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
MIXTRAL = llama(4096, 14336, 1, 32, 8, 32000, **EXPERTS)
# One layer of each kind. What a config leaves out has the family's real size by default.
QWEN3_5 = llama(5120, 17408, 2, 24, 4, 32000, model_type="qwen3_5_text") | {
    "full_attention_interval": 2,
    "linear_num_value_heads": 48,
}
GEMMA4 = llama(5376, 21504, 2, 32, 16, 32000, model_type="gemma4_text") | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
}
DEEPSEEK_V3 = llama(7168, 18432, 1, 128, 128, 32000, model_type="deepseek_v3") | {
    "first_k_dense_replace": 0,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}


class AbsentGpu(TritonRuntime):
    """Notes what would be asked of CUDA."""

    compiles = True

    def __init__(self, capability, launched):
        super().__init__(torch.device("meta"), architecture(divmod(capability, 10)), 132)
        self.launched = launched
        self.events = []

    def capture(self, run):
        self.events.append("capture")
        run()
        return lambda: self.events.append("replay")

    def record_event(self):
        self.events.append("event")
        return self

    def query(self):
        return False

    def synchronize(self):
        self.events.append("wait")

    def free_memory(self):
        return 40 << 30


class HostCopies(TorchDispatchMode):
    """Notes each copy that blocks the host. Any other way of reading a meta tensor raises."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            self.events += [] if args[2:] == (True,) else ["blocking copy"]
            return args[0]
        if op is torch.ops.aten._to_copy.default and kwargs.get("device") not in (
            None,
            args[0].device,
        ):
            self.events += [] if kwargs.get("non_blocking") else ["blocking copy"]
        return op(*args, **kwargs)


def serve(gpu, config, kv_dtype, **flags):
    """Warms a worker up, then runs steps of many sizes, and reports what each one did."""
    settings = Settings(
        max_batch_size=24, max_batch_prefill_tokens=1024, cuda_graphs=(2, 20), **flags
    )
    spec = specs.match_tensors(specs.spec_from_config(config, settings), tensor_shapes(config)).spec
    load = LoadRequest(
        settings=settings,
        model_type=spec.family,
        spec=spec,
        stored_dtype="bfloat16",
        checkpoint=b"",
        tokenizer=b"",
        eos_token_ids=(),
    )
    ops, worker = TritonOps(gpu, BF16, kv_dtype, settings.cuda_graphs), ModelWorker()
    checkpoint = MetaCheckpoint(tensor_shapes(config), BF16)
    with loading_on_meta():
        model = load_decoder(spec, load, checkpoint, ops, "", lambda progress: None)
    with HostCopies(gpu.events):
        worker.init_runtime(model, load, lambda progress: None)
    assert "blocking copy" in gpu.events, "loading has some, so the check is blind"
    warm, steps = set(gpu.launched), {}

    def step(name, lengths=(), running=(), **fields):
        first = len(gpu.launched)
        gpu.events.clear()
        admits = [
            Admit(
                slot=slot,
                tokens=[1] * length,
                prompt_length=length,
                num_cached_tokens=0,
                max_length=2000,
                eos_token_ids=(),
                **fields,
            )
            for slot, length in enumerate(lengths, len(running))
        ]
        rows = [(slot, 1) for slot in running] + [(a.slot, len(a.tokens)) for a in admits]
        with HostCopies(gpu.events):
            worker.step(
                StepPlan(admits=admits, new_blocks=[(a.slot, 1) for a in admits], rows=rows)
            )
        launches = gpu.launched[first:]
        steps[name] = {
            "events": gpu.events.copy(),
            "launches": [kernel.name for kernel in launches],
            "compiled": [kernel.name for kernel in set(launches) - warm],
        }

    step("prompt", [700])
    step("decode", running=[0])
    sampling = SamplingParams(
        temperature=0.8, top_p=0.9, repetition_penalty=1.1, logit_bias=((5, 1.0),)
    )
    step("mixed", [3, 17, 33], [0], sampling=sampling, logprob_options=LogprobOptions(top_n=2))
    step("tails", [1] * 14 + [7], range(4))
    step("crowd", running=range(19))
    step("adapter", [512], range(19), adapter_slot=3)
    step("crowd with an adapter", running=range(20))
    step("scores", [400], range(20), logprob_options=LogprobOptions(prompt_logprobs=True))
    step("more rows than any graph", running=range(21))
    step("512 tokens", [512], range(5))
    return {"steps": steps}


def llama_8b(gpu):
    return serve(gpu, LLAMA_8B, BF16)


def one_layer_of_llama_8b(gpu):
    return serve(gpu, LLAMA_8B | {"num_hidden_layers": 1}, BF16)


def qwen3_5(gpu):
    return serve(gpu, QWEN3_5, BF16)


def gemma4(gpu):
    return serve(gpu, GEMMA4, BF16)


def deepseek_v3(gpu):
    return serve(gpu, DEEPSEEK_V3, BF16)


def mixtral_int4(gpu):
    return serve(gpu, MIXTRAL, torch.float8_e4m3fn, quantize="int4")


def _rig(gpu, dtype=BF16, kv_dtype=None):
    return Rig(TritonOps(gpu, dtype, kv_dtype or dtype), dtype)


def _attend(rig, attention, rotary=64):
    ops, width = rig.ops, attention.heads * attention.head_size
    batch = rig.batch([(0, 9, 1), (1, 0, 200)])
    cache = ops.new_cache(8, attention.kv_heads, attention.head_size)
    qkv = rig.empty(203, width + 2 * attention.kv_heads * attention.head_size)
    ops.rope_store(qkv, attention, rig.empty(203, rotary, torch.float32), cache, batch)
    ops.attend(qkv[:, :width], attention, cache, batch, rig.empty(203, width))


def _attend_latents(rig, heads):
    latent.attend([(0, 9, 1), (1, 0, 200)], LatentParams(heads, 512, 64, 0.1))(rig.ops, rig)


def _multiply(rig, weight, counts):
    matrix = rig.ops.pack(weight, rig.host(512))
    for tokens in counts:
        rig.ops.linear(rig.empty(tokens, 1024), matrix, rig.empty(tokens, 512))


def _mixture(rig):
    ops, experts, weights = rig.ops, rig.ints([[0, 1]] * 600), rig.put(torch.ones(600, 2))
    ops.route(rig.empty(600, 8, torch.float32), RouterParams(Routing()), experts, weights)
    stack = ops.pack_experts([rig.host(512, 1024)] * 8, 8)
    groups = ops.group_by_expert(experts, 8)
    ops.expert_linear(rig.empty(600, 1024), stack, groups, rig.empty(1200, 512))
    ops.moe_combine(rig.empty(1200, 512), weights, rig.empty(600, 512))


def _recur(rig, *heads):
    """Each recurrent kernel on a short row and a long one."""
    steps = recurrent.FEW_STEPS[:1]
    cases = [recurrent.convolve(8192, 4, False, steps), recurrent.select(5120, 16, steps)]
    for case in cases + [recurrent.attend(*each, steps=steps) for each in heads]:
        case(rig.ops, rig)


def beyond_llama(gpu):
    """The kernels that Llama leaves out, and the tiles that take the most shared memory."""
    rig = _rig(gpu)
    _attend(rig, AttentionParams(16, 8, 256, 0.06, window=4096, cap=50.0))
    _multiply(rig, rig.quantized(Code.INT4, 512, 1024, 128, zeros=True), [1, 300])
    _multiply(rig, random_blocks("Q5_K", 512, 1024), [1])
    _mixture(rig)
    _recur(rig, recurrent.REAL_HEADS["qwen3.5"])
    _attend_latents(rig, 16)
    x, squares = rig.empty(2, 3072), rig.empty(2, 1, torch.float32)
    rig.ops.sum_squares(x, 1.0, squares)
    rig.ops.norm_slice(squares, NormParams(rig.put(torch.ones(3072)), None, 1e-5), x)
    rig.ops.sigmoid_gate(rig.empty(2, 4096), rig.empty(2, 4096))
    qkv, out = rig.empty(300, 3 * 768), rig.empty(300, 768)
    layer, segments = BidirectionalParams(12, 12, 64, 0.125), Segments(rig.ints([0, 300]), 300)
    rig.ops.rope(qkv[:, : 2 * 768], 64, rig.empty(300, 64, torch.float32), 32)
    rig.ops.bidirectional_attend(qkv, layer, segments, out)
    rig.ops.pool(out, rig.ints([[0, 300]]), rig.empty(1, 768))


def every_attention(gpu):
    half = [(dtype, None) for dtype in (torch.float16, BF16)]
    for (dtype, kv_dtype), size in product([*half, (torch.float32, None)], (64, 80, 96, 128, 256)):
        _attend(_rig(gpu, dtype, kv_dtype), AttentionParams(32, 8, size, 0.1))
    for kv_dtype, size in product((torch.int8, torch.float8_e4m3fn, torch.float8_e5m2), (128, 256)):
        _attend(_rig(gpu, BF16, kv_dtype), AttentionParams(32, 8, size, 0.1))
    rig = _rig(gpu)
    for traits in ({"window": 4096}, {"cap": 50.0}, {"slopes": rig.put(torch.ones(32))}):
        _attend(rig, AttentionParams(32, 8, 128, 0.1, **traits))
    _attend(rig, AttentionParams(40, 8, 128, 0.1, window=8192, chunked=True))
    _attend(rig, AttentionParams(64, 8, 64, 0.1, window=128, sinks=rig.put(torch.ones(64))))
    _attend(rig, AttentionParams(48, 1, 128, 0.1, paired=True, clip=8.0))
    _attend(rig, AttentionParams(71, 1, 6, 0.1), rotary=6)


def every_scan(gpu):
    for dtype in (torch.float16, BF16, torch.float32):
        _recur(_rig(gpu, dtype), *recurrent.REAL_HEADS.values())


def every_wide_head(gpu):
    """Gemma 4's heads of 512, and latents."""
    byte_types = torch.int8, torch.float8_e4m3fn
    for dtype, kv_dtype in [(BF16, None), (torch.float32, None), *product([BF16], byte_types)]:
        rig = _rig(gpu, dtype, kv_dtype)
        _attend(rig, AttentionParams(32, 1, 512, 1.0))
        _attend_latents(rig, 128)


def every_mixture(gpu):
    """Today's routers, and stacks of experts in the formats that they are published in."""
    rig, grouped = _rig(gpu), Routing(Scoring.SIGMOID, groups=8, chosen_groups=4)
    cases = [  # experts, top-k, routing; and an expert's code, outputs, inputs and group
        (256, 8, grouped, Code.FP8, 4096, 7168, 128),  # DeepSeek-V3
        (384, 8, Routing(Scoring.SIGMOID), Code.INT4, 4096, 7168, 32),  # Kimi K2.5
        (512, 22, Routing(Scoring.SIGMOID), Code.TABLE4, 1024, 2688, 16),  # Nemotron 3 Super
        (128, 4, Routing(), Code.TABLE4, 5760, 2880, 32),  # gpt-oss
    ]
    for (count, top_k, routing, *matrix), tokens in product(cases, (1, 600, 6000)):
        ops, (_, outputs, inputs, _) = rig.ops, matrix
        experts, weights = rig.ints([[0] * top_k] * tokens), rig.put(torch.ones(tokens, top_k))
        router = RouterParams(routing, rig.put(torch.ones(count)))
        ops.route(rig.empty(tokens, count, torch.float32), router, experts, weights)
        stack = ops.pack_experts([rig.quantized(*matrix)] * 2, 2, rig.host(2, outputs))
        results = rig.empty(tokens * top_k, outputs)
        ops.expert_linear(
            rig.empty(tokens, inputs), stack, ops.group_by_expert(experts, 2), results
        )
        ops.moe_combine(results, weights, rig.empty(tokens, outputs))


def every_matrix(gpu):
    for dtype in (torch.float16, BF16, torch.float32):
        rig = _rig(gpu, dtype)
        for code, group in zip(Code, (1024, 16, 64, 128), strict=True):
            _multiply(rig, rig.quantized(code, 512, 1024, group), [1, 200, 300])
        _mixture(rig)
        bank, batch = rig.ops.new_lora_bank(4, 1024, 512, 64), rig.batch([(0, 0, 1)])
        rig.ops.lora(rig.empty(3, 1024), bank, batch, rig.empty(3, 512))


def every_block_format(gpu):
    rig = _rig(gpu)
    for name in BLOCK_FORMATS:
        _multiply(rig, random_blocks(name, 512, 1024), [1, 200, 300])


def every_small_kernel(gpu):
    rig = _rig(gpu)
    for activation, width in product(Activation, (1000, 2000)):
        rig.ops.activate(rig.empty(2, width), activation, rig.empty(2, 1000))
    weight = rig.put(torch.ones(12288))
    x = rig.empty(2, 12288)
    rig.ops.add_norm(x, x, NormParams(weight, weight, 1e-5, centered=True), x)
    rig.ops.norm_heads(x, NormParams(weight.view(96, 128), None, 1e-5))
