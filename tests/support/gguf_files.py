"""Writes GGUF files with the `gguf` package, and gives a transformers model a file's values."""

import copy
import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

from tests.support.tiny import CHAT_TEMPLATE, SPECIAL_TOKENS, tiny_model, write_tokenizer

# llama.cpp's key for each of config.json's.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def save_distinct(folder, family, **changes):
    """Saves a tiny model no two of whose weights are equal, and returns it."""
    model = tiny_model(family, **changes)
    parameters = list(model.parameters())
    bits = torch.nn.utils.parameters_to_vector(parameters).detach().view(torch.int32).long()
    ordered, places = bits.sort()
    steps = torch.arange(len(bits))
    bits[places] = (ordered - steps).cummax(0).values + steps
    torch.nn.utils.vector_to_parameters(bits.int().view(torch.float32), parameters)
    for parameter in parameters:
        parameter.data = parameter.data.clone()  # safetensors refuses views of one buffer
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def stored_values(path):
    """Each tensor's type, and its values by the `gguf` package."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def with_values_of(model, exact, rounded):
    """The model with the values of the file `rounded`. `exact` is the same file in F32.

    A weight is found by its value in `exact`, so this knows nothing of names or permutations.
    """
    before, after = stored_values(exact), stored_values(rounded)
    names = [name for name, (kind, _) in after.items() if kind != Type.F32]
    old, new = (
        torch.from_numpy(np.concatenate([values[name][1].ravel() for name in names]))
        for values in (before, after)
    )
    old, order = old.sort()
    model, num_replaced = copy.deepcopy(model), 0
    for weight in model.parameters():
        places = torch.searchsorted(old, weight.data.contiguous()).clamp(max=len(old) - 1)
        found = old[places] == weight.data
        weight.data = torch.where(found, new[order[places]], weight.data)
        num_replaced += int(found.sum())
    assert num_replaced == len(old.unique())
    return model


class _Stored(torch.nn.Module):
    """A parametrization that gives a tensor's values by the `gguf` package, each time anew."""

    def __init__(self, tensor, head_size):
        super().__init__()
        self.tensor, self.head_size = tensor, head_size

    def forward(self, _):
        values = np.array(gguf.dequantize(self.tensor.data, self.tensor.tensor_type))
        if re.search(r"attn_[qk]\.", self.tensor.name):  # the converter made rotary pairs
            paired = values.reshape(-1, self.head_size // 2, 2, values.shape[1])
            values = paired.swapaxes(1, 2).reshape(values.shape)
        return torch.from_numpy(values)


def llama_on(file, config):
    """transformers' Llama on a file's values. It holds one weight at a time, so it may be large."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    stored.setdefault("output.weight", stored["token_embd.weight"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        module = model.get_submodule(name.removesuffix(".weight"))
        values = _Stored(stored[names.get_name(name, (".weight",))], config.head_dim)
        # Registering it calls it, so an identity stands in until then.
        parametrize.register_parametrization(module, "weight", torch.nn.Identity())
        module.parametrizations.weight[0] = values
    return model.eval()


def write(path, metadata, tensors, types=lambda name: Type.F32, **options):
    """`types` gives each matrix its type. A tensor may instead be its (bytes, type)."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        if not isinstance(values, tuple):
            is_matrix = values.ndim > 1 and not re.search("conv1d|gate_inp", name)
            kind = types(name) if is_matrix else Type.F32
            values = gguf.quantize(np.ascontiguousarray(values), kind), kind
        writer.add_tensor(name, values[0], raw_dtype=values[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tiny_vocabulary(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def convert(folder, architecture):
    """A saved model's metadata and tensors, changed as llama.cpp's converter changes them."""
    config = json.loads((folder / "config.json").read_text())
    rope = config["rope_parameters"]
    keys = {KEYS[key]: value for key, value in config.items() if key in KEYS and value}
    keys["rope.freq_base"] = rope.get("full_attention", rope)["rope_theta"]
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, **tiny_vocabulary(folder)}

    tensors, stacks = {}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        if expert := re.search(r"experts\.(\d+)\.", name):
            name = name.replace(expert[0], "experts.")
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            stacks.setdefault(name, {})[int(expert[1])] = values
        else:
            tensors[name] = _changed(architecture, config, name, values)
    for name, stack in stacks.items():
        tensors[name] = np.stack([stack[index] for index in sorted(stack)])
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    return metadata, {names.get_name(n, (".weight", ".bias")): v for n, v in tensors.items()}


def _changed(architecture, config, name, values):
    def swapped(values, *sizes):
        """The last two of these sizes, which divide the rows, trade places."""
        blocks = values.reshape(*sizes, -1)
        return blocks.swapaxes(len(sizes) - 2, len(sizes) - 1).reshape(values.shape)

    if architecture == "llama" and re.search(r"\.[qk]_proj", name):
        half = config["head_dim"] // 2
        return swapped(values, len(values) // half // 2, 2, half)
    if re.match("gemma|qwen35", architecture) and re.search(r"(?<!attn\.)norm\.weight", name):
        return values + 1
    if "linear_attn" not in name or "norm" in name:
        return values
    key_heads = config["linear_num_key_heads"]
    sizes = key_heads, config["linear_num_value_heads"] // key_heads
    if "out_proj" in name:
        return swapped(values.T, *sizes).T
    start = 2 * key_heads * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    values = np.concatenate([values[:start], swapped(values[start:], *sizes)]).squeeze()
    return -np.exp(values) if "A_log" in name else values
