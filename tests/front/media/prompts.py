"""Takes a prompt with images through the front, as far as `Request`, with no engine."""

import json
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tgi_py.front.chat.conversation import Conversation
from tgi_py.front.engine.prompt_encoder import PromptEncoder
from tgi_py.front.startup.resolve import resolve
from tgi_py.settings import Settings
from tgi_py.specs.pooling import Task


async def encoder_of(folder, **flags):
    async with AsyncExitStack() as exits:
        model = await resolve(Settings(model_id=str(folder), device="cpu", **flags), exits)
    return PromptEncoder(model.files, model)


def fallback_encoder(folder, model_type, options, **flags):
    """Of a model that transformers runs, from its tokenizer's files alone."""
    files = {path.name: path.read_bytes() for path in Path(folder).glob("*.json")}
    files["preprocessor_config.json"] = json.dumps(options).encode()
    model = SimpleNamespace(
        settings=Settings(**flags), spec=None, task=Task(), model_type=model_type, files=files
    )
    return PromptEncoder(files, model)


async def encode_plain(encoder, text, truncate=None):
    """The ids and the images."""
    return await _finish(encoder, await encoder.images.find_inline(text, "inputs", True), truncate)


async def encode_chat(encoder, *messages, **options):
    conversation = encoder.images.admit(Conversation(messages=messages, **options))
    return await _finish(encoder, encoder.format_of(None, True).render(conversation), None)


def array_of(pixels):
    return np.frombuffer(pixels.data, np.uint8).reshape(*pixels.shape, 3)


async def _finish(encoder, prompt, truncate):
    prompt = await encoder.images.load(prompt, truncate or 1 << 20)
    return encoder.images.place(await encoder.encode_chat(prompt), prompt, truncate)
