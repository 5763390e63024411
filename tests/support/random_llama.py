"""Models in real shapes, with random weights or with none, and without transformers."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tgi_py import specs
from tgi_py.settings import Settings
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.pieces import pieces
from tgi_py.specs.tensors import tensors_of
from tgi_py.weights import linear

_FILE_BYTES = 2 << 30


def llama(hidden, inner, layers, heads, kv_heads, vocabulary, **changes):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    } | changes


LLAMA_8B = llama(4096, 14336, 32, 32, 8, 128256)
LLAMA_1B = llama(2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True)
TOY = llama(128, 256, 2, 4, 2, 512)


def tensor_shapes(config):
    spec = specs.spec_from_config(config, Settings())
    shapes = dict(
        item for piece in pieces(shard_layout(spec)) for item in tensors_of(piece, spec, ())
    )
    if spec.tied:
        del shapes[f"{spec.names.head}.weight"]
    return shapes


class MetaCheckpoint:
    """As much of a `Checkpoint` as loading needs."""

    def __init__(self, shapes, dtype):
        self._tensors = {n: torch.empty(s, dtype=dtype, device="meta") for n, s in shapes.items()}
        self.names = list(shapes)

    def __contains__(self, name):
        return name in self._tensors

    def shape(self, name):
        return tuple(self._tensors[name].shape)

    def dtype(self, name):
        return self._tensors[name].dtype

    def block_format(self, name):
        return None

    def position(self, name):
        return name

    def read(self, name, *slices, expert=None):
        return self._tensors[name][slices if expert is None else (expert, *slices)]


@contextmanager
def loading_on_meta():
    """For a `MetaCheckpoint`: the tensors that a loader would keep on the host are meta too."""
    with (
        torch.device("meta"),
        patch.object(torch.Tensor, "cpu", lambda tensor: tensor),
        patch.object(linear, "empty_weight", lambda shape, dtype: torch.empty(shape, dtype=dtype)),
    ):
        yield


def write_model(folder, config, dtype=torch.bfloat16):
    """Its tokenizer has the words that `words` writes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)
    shapes, pending, files = tensor_shapes(config), {}, {}
    for number, (name, shape) in enumerate(shapes.items(), 1):
        noise = torch.randn(shape, generator=generator, device=device)
        weight = 1 + 0.1 * noise if len(shape) == 1 else noise * 2 * shape[1] ** -0.5
        pending[name] = weight.to(dtype).cpu()
        if number == len(shapes) or sum(t.nbytes for t in pending.values()) > _FILE_BYTES:
            files |= dict.fromkeys(pending, f"model-{number}.safetensors")
            save_file(pending, folder / files[name])
            pending = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def words(ids):
    return " ".join(f"w{i}" for i in ids)
