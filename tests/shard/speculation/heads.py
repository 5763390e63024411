"""Checkpoints with Medusa and MTP heads: random ones, and ones built to be right.

The model that they are right for counts through `CYCLE`. Each of those tokens is embedded along
an axis of its own, the layers change little, and the LM head maps an axis to the next token.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.models.rows.table import ROWS
from tests.support.tiny import VOCAB_SIZE, make_tiny, tiny_model

HIDDEN = 64
CYCLE = list(range(10, 10 + HIDDEN))
ADVANCE = torch.eye(HIDDEN).roll(1, 0)  # turns a token's axis into the next token's
_ONE_LAYER = {"num_hidden_layers": 1}
_QWEN_LAYER = _ONE_LAYER | {"layer_types": ["full_attention"]}
_DEEPSEEK_LAYER = _ONE_LAYER | {"first_k_dense_replace": 0}
# By row: changes to the model's config, and those that then make it the head's one layer.
MTP_ROWS = {
    "qwen3_5": ({}, _QWEN_LAYER),
    "qwen3_5_moe": ({}, _QWEN_LAYER),
    "qwen3_next": ({}, _QWEN_LAYER | {"mlp_only_layers": []}),
    "deepseek_v3": ({}, _DEEPSEEK_LAYER),
    "glm4_moe": ({}, _DEEPSEEK_LAYER),
    "glm4_moe_lite": (
        {"mlp_layer_types": ["dense", "sparse"]},
        _DEEPSEEK_LAYER | {"mlp_layer_types": ["sparse"]},
    ),
}


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def edit(folder, change):
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, path, {"format": "pt"})
    return folder


def next_token_head(steps=1, strength=1.0):
    """[vocabulary, hidden]: from a token's axis to the logits of the one `steps` later."""
    head = torch.zeros(VOCAB_SIZE, HIDDEN)
    head[CYCLE] = strength * ADVANCE.matrix_power(steps)
    return head


def counting(tensors, plain_norm=1.0, strength=1.0):
    """`plain_norm` is the stored weight of a norm that scales nothing."""
    for name, tensor in tensors.items():
        if any(part in name for part in (".o_proj", ".out_proj", ".down_proj")):
            tensor *= 0.01
        elif name.endswith(("model.norm.weight", "mtp.norm.weight", "shared_head.norm.weight")):
            tensor.fill_(plain_norm)
    tensors["model.embed_tokens.weight"][CYCLE] = HIDDEN**0.5 * torch.eye(HIDDEN)
    return tensors | {"lm_head.weight": next_token_head(strength=strength)}


def counting_llama(folder, strength=1.0, **changes):
    return edit(make_tiny(folder, **changes), lambda tensors: counting(tensors, strength=strength))


def write_medusa(folder, base, tensors, num_heads=3, num_blocks=1):
    folder.mkdir()
    config = {"medusa_num_heads": num_heads, "medusa_num_layers": num_blocks}
    (folder / "config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    save_file(tensors, folder / "medusa_lm_head.safetensors")
    return str(folder)


def random_medusa(own_heads, num_blocks=1):
    tensors = {}
    for head in range(3):
        for block in range(num_blocks):
            seed = 10 * head + block
            tensors[f"{head}.{block}.linear.weight"] = noise(HIDDEN, HIDDEN, seed=seed) / 8
            tensors[f"{head}.{block}.linear.bias"] = noise(HIDDEN, seed=seed)
        if own_heads:
            tensors[f"{head}.{num_blocks}.weight"] = noise(VOCAB_SIZE, HIDDEN, seed=head) / 4
    return tensors


def counting_medusa(own_heads):
    """Each block moves the axis on; by one token if the head has a matrix that does the rest."""
    tensors = {}
    for head in range(3):
        move = ADVANCE.matrix_power(1 if own_heads else head + 1)
        tensors[f"{head}.0.linear.weight"] = 3 * move.contiguous()
        tensors[f"{head}.0.linear.bias"] = torch.zeros(HIDDEN)
        if own_heads:
            tensors[f"{head}.1.weight"] = next_token_head(head + 1)
    return tensors


class Mtp:
    """A checkpoint with an MTP head under its makers' names, and that head in plain torch.

    transformers has no MTP, but the head's layer and final norm are a model of one layer.
    """

    def __init__(self, folder, row, counts=False, strength=1.0, **changes):
        family, config, _ = ROWS[row]
        own, of_layer = MTP_ROWS[row]
        self.folder = make_tiny(folder / "model", family, **config | own | changes)
        self.layer = tiny_model(family, seed=1, **config | of_layer)
        self.layer.save_pretrained(folder / "layer")
        self.is_qwen = family.startswith("qwen")
        plain_norm = 0.0 if self.is_qwen else 1.0
        self.norms = [plain_norm + (not counts) * noise(HIDDEN, seed=i) / 3 for i in range(2)]
        self.projection = noise(HIDDEN, 2 * HIDDEN, seed=2) / 10
        if counts:  # the two halves agree only if the hidden state is the previous token's
            self.projection = torch.cat([torch.eye(HIDDEN), ADVANCE], dim=1)

        depth = changes.get("num_hidden_layers", 2)
        head = self._named(load_file(folder / "layer/model.safetensors"), depth)
        edit(self.folder, lambda tensors: tensors | head)
        if counts:
            edit(self.folder, lambda tensors: counting(tensors, plain_norm, strength))

    def _named(self, saved, depth):
        layer, final_norm = "mtp.layers.0.", "mtp.norm"
        modules = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"]
        if not self.is_qwen:
            layer = f"model.layers.{depth}."
            final_norm = layer + "shared_head.norm"
            modules = [layer + name for name in ("enorm", "hnorm", "eh_proj")]
        weights = [*self.norms, self.projection, saved["model.norm.weight"]]
        head = dict(zip((f"{m}.weight" for m in (*modules, final_norm)), weights, strict=True))
        for name, tensor in saved.items():
            if name.startswith("model.layers.0."):
                head[layer + name.removeprefix("model.layers.0.")] = tensor
        return head

    def logits(self, model, tokens, drafts):
        """Of the token after `tokens` and `drafts`. `model` is transformers' own."""

        def norm(x, weight):
            scale = 1 + weight if self.is_qwen else weight
            return (
                scale * x / (x.square().mean(-1, keepdim=True) + model.config.rms_norm_eps).sqrt()
            )

        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for depth in range(len(drafts) + 1):
            embedded = model.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:depth]]))
            joined = torch.cat([norm(embedded, self.norms[0]), norm(hidden, self.norms[1])], dim=-1)
            x = joined @ self.projection.T
            out = self.layer.model(inputs_embeds=x, use_cache=False).last_hidden_state
            hidden = torch.cat([hidden, out[:, -1:]], dim=1)
        return model.lm_head(hidden[0, -1])
