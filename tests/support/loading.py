"""Resolves a model as the front does, for tests that load it in their own process."""

import asyncio
import json

from tgi_py import specs
from tgi_py.front.startup.preflight import preflight
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.load import LoadRequest
from tgi_py.settings import Settings


def prepare_load(folder, **flags):
    """The `LoadRequest` that a server would send, and its tokenizer."""

    async def prepare():
        settings = Settings(
            **{"model_id": str(folder), "max_batch_size": 24, "speculate": 0} | flags
        )
        found = await preflight(settings)
        await found.wait()
        await found.close()
        return found

    found = asyncio.run(prepare())
    tokenizer = Tokenizer(found.files)
    load = LoadRequest(
        settings=found.settings,
        config=found.config,
        checkpoint=found.checkpoint,
        tokenizer=tokenizer.json,
        eos_token_ids=tuple(tokenizer.eos_token_ids),
    )
    return load, tokenizer


def load_on(load, ops):
    from tgi_py.models.load import load_decoder, load_model
    from tgi_py.weights.checkpoint import open_checkpoint

    if ops is None:
        return load_model(load, lambda progress: None)
    spec = specs.spec_from_config(json.loads(load.config), load.settings)
    with open_checkpoint(load.checkpoint) as checkpoint:
        return load_decoder(spec, load, checkpoint, ops, "", lambda progress: None)
