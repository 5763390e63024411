"""Gives a tiny vision checkpoint the tokenizer and the chat template that its family needs.

folder, oracle = make_tiny_vision(tmp_path, "gemma3")
write_vision_tokenizer(folder, "gemma3")  # now it can be served with images
"""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny import SPECIAL_TOKENS, VOCAB_SIZE

_BOUNDARY = "<fake_token_around_image>"
_TILE_TAGS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_LLAMA4 = ["<|image|>", "<|image_start|>", "<|image_end|>"]
_LLAMA4 += ["<|tile_x_separator|>", "<|tile_y_separator|>", "<|patch|>"]
_GEMMA3 = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4 = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_GEMMA4 |= {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
# By the start of a model's name: what its template writes for an image, and its tokens, of which
# the image token is the last. The tokenizer's config names those that are given in a dict.
_FAMILIES = {
    ("idefics3", "smolvlm"): ("<image>", [_BOUNDARY, "<global-img>", *_TILE_TAGS, "<image>"]),
    ("idefics2",): ("<image>", [_BOUNDARY, "<image>"]),
    ("idefics",): (f"{_BOUNDARY}<image>{_BOUNDARY}", [_BOUNDARY, "<image>"]),
    ("qwen",): (
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"],
    ),
    ("gemma3",): ("<start_of_image>", _GEMMA3 | {"image_token": "<image_soft_token>"}),
    ("gemma4",): ("<|image|>", _GEMMA4),
    ("llava", "paligemma"): ("<image>", ["<image>"]),
    ("pixtral", "mistral3"): ("[IMG]", ["[IMG_BREAK]", "[IMG_END]", "[IMG]"]),
    ("mllama",): ("<|image|>", ["<|image|>"]),
    ("llama4",): ("<|image|>", _LLAMA4),
}


def image_marker(name):
    return _family(name)[0]


def chat_template(marker):
    return (
        "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        f"{{{{ '{marker}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def write_vision_tokenizer(folder, name):
    """Bytes, runs of newlines, and the family's tokens. It puts BOS before a plain prompt."""
    marker, tokens = _family(name)
    named = tokens if isinstance(tokens, dict) else {}
    own = list(named.values() or tokens)
    newline = "Ċ"  # in the byte-level alphabet
    texts = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    texts += [newline * 2, newline * 3]
    texts += [f"unused{index}" for index in range(VOCAB_SIZE - len(texts) - len(own))]
    vocabulary = {text: index for index, text in enumerate(texts + own)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(newline, newline), (newline * 2, newline)]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(text) for text in SPECIAL_TOKENS + own])
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=False))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": named}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    Path(folder, "chat_template.json").write_text(
        json.dumps({"chat_template": chat_template(marker)})
    )


def _family(name):
    return next(family for starts, family in _FAMILIES.items() if name.startswith(starts))
