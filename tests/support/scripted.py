"""A model that recites given tokens through the real shard, its sampler and its grammars.

    scripts = {"hello": ["Hel", "lo!"], "shy": Prefer(["No."], ['{"ok":', " true}"])}
    with serve_scripted(tmp_path, scripts) as server:
        server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Say shy"}]})
        server.post("/generate", {"inputs": cue("hello"), "parameters": {}})

It is a one-layer Llama whose layer has zero weights, so the logits depend on the last token alone:
the embedding is one-hot, and the head maps each piece to the next. Each piece is one token. The
chat template ends the prompt with the cue token of the script that the latest "Say NAME" names, so
a tool's result can cue the next turn. Any token outside a script is followed by EOS.

- A piece has one successor in the whole model. Scripts may share an ending, but no other piece.
- Where a grammar allows only one text, llguidance allows only the tokenizer's own split of it.
  So end each piece of a constrained script where the grammar next leaves a choice.
"""

import json
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.server import serve

EOS = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
_LOGIT_GAP = 30.0  # between one preference and the next: enough for sampling to follow scripts too


class Prefer:
    """Several scripts for one cue, or endings of one script.

    The model recites the first whose first piece is not masked.
    """

    def __init__(self, *scripts):
        self.scripts = scripts


def cue(name):
    """The token that starts a script, when a plain prompt ends with it."""
    return f"<|say:{name}|>"


@contextmanager
def serve_scripted(folder, scripts, *flags, **options):
    """A ready server, on the reference kernels, which compile nothing. See `write_scripted`."""
    model = write_scripted(folder, scripts, **options)
    with serve(model, "--kernels", "reference", "--max-batch-size", 8, *flags) as server:
        yield server


def write_scripted(folder, scripts, *, special=(), template=CHAT_TEMPLATE):
    """Saves the model in `folder`, which it returns.

    `scripts` maps a name to a list of pieces, or to a `Prefer` of such lists. The pieces in
    `special` become special tokens. `template` may be a real model's: the cue is appended to it.
    """
    successors = _successors(scripts)
    tokenizer = _tokenizer(successors, {EOS, *map(cue, scripts), *special})
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"eos_token": EOS, "chat_template": template + _cue_template(scripts)}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    weights = _weights(successors, tokenizer)
    save_file(weights, folder / "model.safetensors")
    vocab_size, hidden_size = weights["lm_head.weight"].shape
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": hidden_size // 64,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id(EOS),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _successors(scripts):
    """For each cue and piece, the pieces that may follow it, best first."""
    successors = {}

    def link(piece, script):
        first, *rest = script or [EOS]
        branches = first.scripts if isinstance(first, Prefer) else [[first, *rest]]
        following = [branch[0] for branch in branches]
        if successors.setdefault(piece, following) != following:
            raise ValueError(f"{piece!r} has two successors: join it to a neighbour")
        for head, *tail in branches if script else ():
            link(head, tail)

    for name, script in scripts.items():
        link(cue(name), [script] if isinstance(script, Prefer) else script)
    return successors


def _tokenizer(pieces, special):
    """One token for each byte, so that any prompt and grammar can be spelt, and for each piece."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(text, special=text in special, normalized=False) for text in [EOS, *pieces]]
    )
    return tokenizer


def _cue_template(names):
    """Jinja that writes the last cue. Of two names that match one message, the longer wins."""
    cues = json.dumps([[f"Say {name}", cue(name)] for name in sorted(names, key=len)])
    return (
        "{% set script = namespace(cue='') %}{% for message in messages %}"
        "{% for phrase, token in " + cues + " if phrase in message.content %}"
        "{% set script.cue = token %}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}{{ script.cue }}{% endif %}"
    )


def _weights(successors, tokenizer):
    """Each scripted token has a hidden dimension of its own. All other tokens share dimension 0."""
    hidden_size = 64 * (len(successors) // 64 + 1)
    embedding, head = np.zeros((2, tokenizer.get_vocab_size(), hidden_size), np.float32)
    embedding[:, 0] = 1
    head[tokenizer.token_to_id(EOS), 0] = _LOGIT_GAP
    for dimension, (piece, choices) in enumerate(successors.items(), 1):
        embedding[tokenizer.token_to_id(piece), [0, dimension]] = 0, 1
        for rank, choice in enumerate(reversed(choices), 1):
            head[tokenizer.token_to_id(choice), dimension] = rank * _LOGIT_GAP
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = dict.fromkeys(matrices, (hidden_size, hidden_size))
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], hidden_size)
    return {
        "model.embed_tokens.weight": embedding,
        # RMSNorm scales a one-hot vector by the root of its size, and this scales it back.
        "model.norm.weight": np.full(hidden_size, hidden_size**-0.5, np.float32),
        "lm_head.weight": head,
    } | {f"model.layers.0.{name}.weight": np.zeros(shape, "f") for name, shape in shapes.items()}
