"""Adapters written by PEFT, and the front's adapter code on a shard in this process."""

import asyncio
import copy
import json

import torch
from safetensors.torch import load_file, save_file

from tgi_py.front.lora.registry import LoraRegistry
from tgi_py.protocol.request import LogprobOptions, LoraRequest
from tgi_py.protocol.step import NO_ADAPTER
from tgi_py.settings import Settings
from tgi_py.specs import spec_from_config
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.pieces import pieces


def make_adapter(folder, base, seed=0, strength=0.3, **options):
    """Saves an adapter with every trained tensor moved. Returns PEFT's model, as the oracle."""
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    options = {"task_type": "CAUSAL_LM"} | options
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**options))
    for name, weight in model.named_parameters():
        if weight.requires_grad and "lora_A" not in name:
            weight.data += strength * torch.randn_like(weight) / (4 if weight.dim() == 2 else 1)
    model.save_pretrained(folder, save_embedding_layers="lm_head" in options["target_modules"])
    return model.eval()


def write_random(folder, config, seed=0, rank=4, strength=0.1):
    """An adapter on all linear layers of the Llama that `config` describes, made without PEFT."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for layer in pieces(shard_layout(spec_from_config(config, Settings())).stack):
        for part in getattr(layer, "parts", ()):
            a = torch.randn(rank, layer.inputs, generator=generator) * layer.inputs**-0.5
            b = torch.randn(part.outputs, rank, generator=generator) * strength
            tensors[f"base_model.model.{part.module}.lora_A.weight"] = a
            tensors[f"base_model.model.{part.module}.lora_B.weight"] = b
    targets = sorted({name.split(".")[-3] for name in tensors})
    options = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder


def rewrite(folder, tensors=None, **config):
    """Merges `config` into a saved adapter's, and replaces its tensors by `tensors(old)`."""
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        path = folder / "adapter_model.safetensors"
        old = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors(old), path)
    return folder


def choose(*ids, **fields):
    """The `LoraRequest` for these local adapters."""
    return LoraRequest(ids=tuple(map(str, ids)), **{"source": "local"} | fields)


class _Shards:
    """The shards' adapter calls, answered by a worker in this process."""

    def __init__(self, worker):
        self.worker = worker

    async def load_adapter(self, slot, payload):
        return self.worker.load_adapter(slot, payload)

    async def evict_adapter(self, slot):
        self.worker.evict_adapter(slot)


def load_adapters(driver, lora_requests):
    """Returns the adapter slot of each `LoraRequest` or None, once a `Driver` holds them all."""

    async def run():
        registry = LoraRegistry(driver.load.settings, _Shards(driver.worker), driver.load.spec)
        await registry.start(driver.capabilities)
        leases = [await registry.acquire(request) for request in lora_requests]
        await registry.close()
        return [lease.slot if lease else NO_ADAPTER for lease in leases]

    return asyncio.run(run())


def generate(driver, lora_requests, prompts):
    """One batch on a `Driver`, with an adapter or None for each prompt."""
    each = [{"adapter_slot": slot} for slot in load_adapters(driver, lora_requests)]
    options = LogprobOptions(top_n=5, prompt_logprobs=True)
    return driver.generate(prompts, 3, chunk=13 * len(prompts), logprob_options=options, each=each)
