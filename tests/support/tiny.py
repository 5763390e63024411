"""Tiny random checkpoints, written by transformers, with a tokenizer and a chat template.

folder = make_tiny(tmp_path, "gemma2", torch.bfloat16, num_hidden_layers=4)
expected = oracle_logprobs(load_oracle(folder), ids)
"""

import json
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB_SIZE = 320
WINDOW = 6
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<|turn|>"]  # ids 0 to 3
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TEXT = (
    "The user asks the assistant a question, and the assistant answers it in plain words. "
    "Hello, world! Once upon a time there was a small model that counted one, two, three."
)

_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GPT = _BASE | {"max_position_embeddings": 512}
_LLAMA = _GPT | {"num_key_value_heads": 2, "intermediate_size": 128}
_GEMMA = _LLAMA | {"head_dim": 32}
_WINDOWED = {"sliding_window": WINDOW}
_QWEN_WINDOW = _WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
}

# By `model_type`. Windows and caps are small enough to matter in a short prompt.
CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | _WINDOWED,
    "mixtral": _LLAMA | _MOE,
    "qwen2": _LLAMA | _QWEN_WINDOW,
    "qwen2_moe": _LLAMA | _QWEN_WINDOW | _QWEN_MOE | {"shared_expert_intermediate_size": 96},
    "qwen3": _GEMMA | _QWEN_WINDOW,
    "qwen3_moe": _LLAMA | _QWEN_MOE | {"norm_topk_prob": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA
    | _WINDOWED
    | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0},
    "gemma3_text": _GEMMA | _WINDOWED | {"query_pre_attn_scalar": 12, "sliding_window_pattern": 2},
    "phi": _LLAMA,
    "phi3": _LLAMA | _WINDOWED,
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _MOE,
    "cohere": _LLAMA | {"logit_scale": 0.7},
    "cohere2": _LLAMA | _WINDOWED | {"logit_scale": 0.7, "sliding_window_pattern": 2},
    "starcoder2": _LLAMA | _WINDOWED,
    "falcon": _GPT,
    "gpt_bigcode": _GPT,
    "gpt2": _GPT,
    "gpt_neox": _GPT | {"intermediate_size": 128},
    "gptj": _GPT | {"rotary_dim": 8},
    "opt": _GPT | {"ffn_dim": 128},
    "bloom": _BASE,
    "mpt": _BASE | {"max_seq_len": 512},
}


def make_tiny(folder, family="llama", dtype=torch.float32, *, seed=0, **changes):
    """Saves a model of `family` in `folder`, which it returns. `changes` go to its config."""
    tiny_model(family, seed=seed, **changes).to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return Path(folder)


def tiny_model(family="llama", *, seed=0, **changes):
    """An fp32 transformers model. A family that `CONFIGS` lacks gets Llama's sizes."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, **CONFIGS.get(family, _LLAMA) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomize(model, seed)


def randomize(model, seed=0):
    """Weights under which every branch, norm and bias moves logits that are far from flat."""
    generator = torch.Generator().manual_seed(seed)
    gemma = model.config.model_type.startswith("gemma")
    adds_one = re.match("gemma(?!4)|qwen3_5|qwen3_next", model.config.model_type)  # to its norms
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if id(weight) in tables or weight is model.get_output_embeddings().weight:
            noise *= (1.2 if gemma else 2.4) * weight.shape[1] ** -0.5
        elif name.endswith("A_log"):  # slow decays, so that a state holds many tokens
            noise -= 3
        elif name.endswith("bias"):
            noise *= 0.3
        elif weight.dim() == 1 or "norm" in name.replace("norm_attn_norm", ""):  # DBRX's block
            noise = 0.3 * noise + (0 if adds_one and "linear_attn" not in name else 1)
        else:
            noise *= 1.3 * weight.shape[-1] ** -0.5
        weight.data.copy_(noise)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.copy_(0.3 * torch.randn(buffer.shape, generator=generator))
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9, generator=generator)
    return model.eval()


def write_tokenizer(folder):
    """Byte-level BPE of `VOCAB_SIZE` tokens, which adds no token of its own to a prompt."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=False))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))


def load_oracle(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def oracle_logprobs(model, ids):
    """[len(ids), vocabulary]: row i is the distribution of the token after ids[i]."""
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)
