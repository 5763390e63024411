"""Resolves a model as the front does, for tests that load it in their own process."""

import asyncio

from tgi_py.front.startup.load_request import build_load_request
from tgi_py.front.startup.preflight import preflight
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.packing import pack, unpack_load
from tgi_py.settings import Settings


def prepare_load(folder, **flags):
    """The `LoadRequest` that a server would send, and its tokenizer."""

    async def prepare():
        settings = Settings(
            **{"model_id": str(folder), "max_batch_size": 24, "speculate": 0} | flags
        )
        model, download = await preflight(settings)
        await download.wait()
        await download.close()
        tokenizer = Tokenizer(model.files)
        load = await build_load_request(model, download, tokenizer)
        return unpack_load(pack(load)), tokenizer  # as a shard receives it

    return asyncio.run(prepare())


def load_on(load, ops):
    """The model on the given back end, or for None on the one that the flags choose."""
    from tgi_py.models.load import load_decoder, load_model
    from tgi_py.weights.checkpoint import open_checkpoint

    if ops is None:
        return load_model(load, lambda progress: None)
    with open_checkpoint(load.checkpoint) as checkpoint:
        return load_decoder(load.spec, load, checkpoint, ops, "", lambda progress: None)
