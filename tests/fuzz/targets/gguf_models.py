"""A well-formed GGUF file with any metadata and shapes starts, or is refused with a `Fault`.

An input is the header as JSON. It is written as a sparse file, and goes through a start's checks.
"""

import asyncio
import json
import logging
import math
import struct
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from tests.fuzz.json_values import TEXTS
from tgi_py.errors import Fault
from tgi_py.front.startup.resolve import resolve
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.settings import Settings
from tgi_py.store.gguf.architectures import ARCHITECTURES

_KEYS = {
    ".block_count": 1, ".context_length": 64, ".embedding_length": 32, ".feed_forward_length": 64,
    ".attention.head_count": 2, ".attention.head_count_kv": 2, ".attention.key_length": 16,
    ".attention.layer_norm_rms_epsilon": 1e-5, ".rope.freq_base": 1e4, ".rope.dimension_count": 16,
    ".attention.value_length": 16, ".attention.key_length_swa": 16, ".attention.kv_lora_rank": 16,
    ".expert_used_count": 1, ".shortconv.l_cache": 3, ".ssm.conv_kernel": 4, ".ssm.state_size": 16,
    ".ssm.inner_size": 32, ".ssm.time_step_rank": 2, ".ssm.group_count": 1,
    "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ["a", "b", "ab", "</s>"], "tokenizer.ggml.token_type": [1, 1, 1, 3],
    "tokenizer.ggml.merges": ["a b"], "tokenizer.ggml.scores": [0.0, -1.0, -2.0, 0.0],
    "tokenizer.ggml.eos_token_id": 3,
}  # fmt: skip
_OPTIONAL_KEYS = (
    ".expert_count", ".expert_shared_count", ".expert_group_count", ".expert_group_used_count",
    ".expert_gating_func", ".expert_weights_scale", ".expert_shared_feed_forward_length",
    ".leading_dense_block_count", ".nextn_predict_layers", ".moe_latent_size", ".logit_scale",
    ".attention.sliding_window", ".attention.sliding_window_pattern", ".attention.rope_pattern",
    ".attention.q_lora_rank", ".attention.shared_kv_layers", ".attention.scale", ".embedding_scale",
    ".rope.scaling.type", ".rope.scaling.factor", ".rope.scaling.original_context_length",
    ".rope.scaling.yarn_log_multiplier", ".rope.scaling.yarn_beta_fast", ".rope.freq_base_swa",
    ".embedding_length_per_layer_input", ".final_logit_softcapping", "general.sampling.top_k",
    "tokenizer.ggml.bos_token_id", "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token",
    "tokenizer.chat_template", "split.count",
)  # fmt: skip
_ATTENTION = {f"attn_{name}.weight": [32, 32] for name in ("q", "k", "v", "output")}
_MLP = {"ffn_gate.weight": [64, 32], "ffn_up.weight": [64, 32], "ffn_down.weight": [32, 64]}
_EXPERTS = {name.replace(".", "_exps."): [2, *shape] for name, shape in _MLP.items()}
_EXPERTS["ffn_gate_inp.weight"] = [2, 32]
_RECURRENT = {"ssm_out.weight": [32, 32], "ssm_conv1d.weight": [64, 4], "ssm_a": [2]}
_FUSED = ("attn_qkv", "attn_qkv_gate", "ssm_beta_alpha", "ssm_ba", "ffn_gate_up_exps", "attn_kv_b")
_OUTER = ("output", "rope_freqs", "rope_factors_long", "rope_factors_short", "per_layer_token_embd")
_SIZES = (1, 2, 3, 4, 8, 16, 32, 64, 96, 4096)
_SCALARS = (
    *(0, -1, 2**31 - 1, 2**40, *_SIZES, 0.0, 0.5, 1.0, -1.0, 1e-40, 1e29, True, False),
    *("yarn", "linear", "llama", "gemma4", "<unk>", "<0x00>", "▁"),
)
_TYPES = {bool: (7, "?"), int: (11, "q"), float: (12, "d"), str: (8, "")}
_MAX_FILE_BYTES = 1 << 30


def seeds():
    headers = []
    for name, architecture in ARCHITECTURES.items():
        has_experts = "moe" in name or name in ("gpt-oss", "llama4", "deepseek2", "qwen3next")
        layer = {"attn_norm.weight": [32], "ffn_norm.weight": [32]}
        layer |= _RECURRENT if "ssm_out" in architecture.layer else _ATTENTION
        layer |= _EXPERTS if has_experts else _MLP
        tensors = {"token_embd.weight": [4, 32], "output_norm.weight": [32]} | {
            f"blk.0.{key}": shape
            for key, shape in layer.items()
            if key.removesuffix(".weight") in architecture.layer
        }
        tensors |= {"rope_freqs.weight": [8]} if name == "gemma4" else {}
        keys = _KEYS | {".expert_count": 2 * has_experts}
        headers.append(json.dumps([name, keys, tensors]).encode())
    assert check(headers[0])
    return headers


def mutate(data, rng):
    if not _encode(data):
        return data
    name, keys, tensors = json.loads(data)
    for _ in range(rng.choice((1, 1, 2, 3))):
        key = rng.choice([*keys, *_OPTIONAL_KEYS])
        value, tensor = keys.get(key), rng.choice([*tensors, "output.weight"])
        shape = rng.choices(_SIZES[:-1], k=rng.choice((1, 2, 2, 3)))
        match rng.randrange(10):
            case 0:
                keys.pop(key, None)
            case 1 if isinstance(value, list) and value:
                fitting = [each for each in (*_SCALARS, *TEXTS) if type(each) is type(value[0])]
                value[rng.randrange(len(value))] = rng.choice(fitting)
            case 2:
                keys[key] = [rng.choice(_SCALARS)] * rng.randrange(5)
            case 3:
                tensors.pop(tensor, None)
            case 4:
                tensors[tensor] = shape
            case 5:
                parts = [*ARCHITECTURES.get(name, ARCHITECTURES["llama"]).layer, *_FUSED]
                part = rng.choice([f"blk.0.{rng.choice(parts)}"] * 3 + [rng.choice(_OUTER)])
                tensors[part + rng.choice((".weight", ".weight", ".bias", ""))] = shape
            case 6:
                keys[key] = rng.choice(_SIZES)
            case _:
                keys[key] = rng.choice(_SCALARS)
    return json.dumps([name, keys, tensors]).encode()


def check(data):
    """Returns whether the model would start."""
    if not (encoded := _encode(data)):
        return False
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "a.gguf")).open("wb") as file:
            file.write(encoded[0])
            file.truncate(encoded[1])
        logging.disable(logging.WARNING)
        try:
            Tokenizer(asyncio.run(_resolve(path)).files).encode("ab a\xe9")
        except Fault:
            return False
        finally:
            logging.disable(logging.NOTSET)
    return True


async def _resolve(path):
    async with AsyncExitStack() as exits:
        return await resolve(Settings(model_id=str(path), device="cpu"), exits)


def _encode(data):
    """The header and the file's size, with every tensor in F32. None if the input is no header."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, struct.error):
        name, keys, tensors = json.loads(data)
        keys = {(name if key[0] == "." else "") + key: value for key, value in keys.items()}
        keys["general.architecture"] = name
        head, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), 0
        head += b"".join(_text(key) + _value(value) for key, value in keys.items())
        for key, shape in tensors.items():
            head += _text(key) + struct.pack(
                f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, offset
            )
            offset += -(-math.prod(shape) // 8) * 32
        if offset < _MAX_FILE_BYTES:
            return head, len(head) + -len(head) % 32 + offset
    return None


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    values = value if isinstance(value, list) else [value]
    kind, code = _TYPES[type(values[0]) if values else int]
    head = struct.pack("<IIQ", 9, kind, len(values)) if values is value else struct.pack("<I", kind)
    return head + b"".join(
        struct.pack(f"<{code}", each) if code else _text(each) for each in values
    )
