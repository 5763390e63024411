"""Tiny random encoders, classifiers and embedders, and a way to run them in this process.

folder, oracle = make_model(tmp_path, "roberta", "AutoModelForSequenceClassification")
logits = pool(Driver(folder), prompts)
"""

import json

import numpy as np
import torch

from tests.support.runner import SchedulerLoop
from tests.support.tiny import CONFIGS, VOCAB_SIZE, write_tokenizer
from tgi_py.front.engine.pooling import with_padding_counted
from tgi_py.protocol.pooling import PoolingParams
from tgi_py.protocol.request import Request
from tgi_py.protocol.step import NO_ADAPTER

SEQUENCE, TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
_BERT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "max_position_embeddings": 200,
}
_SPECIAL = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
ENCODERS = {
    "bert": _BERT,
    "distilbert": {"vocab_size": VOCAB_SIZE, "dim": 64, "n_layers": 2, "n_heads": 4}
    | {"hidden_dim": 96, "max_position_embeddings": 200},
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT,
    "camembert": _BERT,
    "mpnet": _BERT,
    "modernbert": _BERT | _SPECIAL | {"num_hidden_layers": 3, "local_attention": 12},
}


def make_model(folder, family, auto_class="AutoModel", **changes):
    """Saves an encoder, or a decoder of `tiny.CONFIGS`. Returns the folder and the fp32 oracle."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = ENCODERS.get(family) or CONFIGS.get(family, CONFIGS["llama"])
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if ("embed" in name and weight.dim() == 2) or "relative" in name:
            weight.data.copy_(noise)
        elif weight.dim() == 2:
            weight.data.copy_(1.3 * noise * weight.shape[-1] ** -0.5)
        else:
            weight.data += 0.3 * noise
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder, model.eval()


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def with_modules(folder, *modules):
    """Writes modules.json. Each module after the transformer is (kind, its config or None)."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        entries.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / f"{index}_{kind}/config.json", config)
    write_json(folder / "modules.json", entries)
    return folder


def prompts(*lengths):
    """Random ids, none of them special."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(4, VOCAB_SIZE, (n,), generator=generator).tolist() for n in lengths]


def run_oracle(model, ids, **inputs):
    """A classifier's logits, or a bare model's hidden states."""
    inputs = {name: torch.tensor([value]) for name, value in inputs.items()}
    with torch.no_grad():
        return model(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **inputs)[0][0]


def pool(driver, inputs, each=None, adapter_slots=None, limits=None, **params):
    """Each prompt's result under the real scheduler, before the front cuts or normalises it.

    `each` has more `PoolingParams` for each prompt, and `limits` override the `Capabilities`.
    """
    loop, task, sequences = SchedulerLoop(driver, **limits or {}), driver.load.spec.task, []
    for index, ids in enumerate(inputs):
        pooling = PoolingParams(**params | (each[index] if each else {}))
        request = with_padding_counted(task, Request(prompt=ids, max_new_tokens=0, pooling=pooling))
        out = loop.add(request, adapter_slots[index] if adapter_slots else NO_ADAPTER)
        sequences.append(loop._sequences[id(out)])
    loop.finish()
    assert all(sequence.owner.finish for sequence in sequences)
    results = [torch.from_numpy(np.frombuffer(each.pooled, np.float32)) for each in sequences]
    return [
        values.view(len(each.tokens), -1)
        if each.request.pooling.per_token or task.pooling is None
        else values
        for each, values in zip(sequences, results, strict=True)
    ]
