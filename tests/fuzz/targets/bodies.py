"""No request body gets a 500, a broken stream, or an error in the log.

An input is a line with the route, then the body. It goes over the loopback to the real HTTP app and
engine, in this process, whose shard is the fake one. The model takes no images and no adapters, so
no body can make it fetch anything.
"""

import asyncio
import atexit
import json
import logging
import os
import tempfile
from contextlib import AsyncExitStack, ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import aiohttp
import msgspec
import numpy as np
from safetensors.numpy import save_file

from tests.fuzz import json_values
from tests.fuzz.targets import mutate_bytes
from tests.support import fake_shard
from tests.support.notations import tokenizer_files, trl_template
from tgi_py.front.api import listen
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http import app
from tgi_py.front.api.http.route import Access
from tgi_py.front.api.http.routes import GROUPS
from tgi_py.front.engine.engine import Engine
from tgi_py.front.shards import process
from tgi_py.settings import Settings

_ROUTES = {
    route.path: route
    for group in GROUPS.values()
    for route in group
    if route.request_type and route.example and route.access is not Access.ADMIN
}
_SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"type": "string"}, {"enum": [1]}]}}}
_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
_USER = {"role": "user", "content": "Hi"}
_RICH_EXAMPLES = {
    "/v1/chat/completions": {
        "messages": [
            _USER,
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
    "/v1/messages": {
        "messages": [
            _USER,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA, "strict": True}],
        "max_tokens": 4,
    },
    "/v1/responses": {
        "input": [
            _USER,
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": _SCHEMA}],
    },
    "/generate": {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": _SCHEMA}}},
}


def seeds():
    examples = [(path, route.example) for path, route in _ROUTES.items()]
    return [_joined(*each) for each in (*examples, *_RICH_EXAMPLES.items())]


def mutate(data, rng):
    path, body = _split(data)
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or rng.random() < 0.05:
        return path.encode() + b"\n" + mutate_bytes(body, rng)
    if rng.random() < 0.5:
        json_values.change(document, rng)
    else:
        field = rng.choice(rng.choice(_fields(path)))
        document[field.encode_name] = json_values.fitting(field.type, rng)
    return _joined(path, document)


def check(data):
    server = _server()
    status, text = server.post(*_split(data))
    assert status < 500 and "The server failed" not in text, text
    assert not server.errors, server.errors.pop().getMessage()


def close():
    if _server.cache_info().currsize:
        _server().close()
        _server.cache_clear()


def _joined(path, document):
    return f"{path}\n{json.dumps(document)}".encode()


def _split(data):
    line, _, body = data.partition(b"\n")
    path = line.decode(errors="replace")
    return path if path in _ROUTES else "/v1/chat/completions", body


@cache
def _fields(path):
    """The fields of each kind of body that the route takes."""
    kinds = _ROUTES[path].request_type
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    return [each.fields for each in msgspec.inspect.multi_type_info(kinds)]


class _Server(logging.Handler):
    """The server, on an event loop that runs only during a request, and the errors that it logs."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.errors = []
        self._exits, self._async_exits = ExitStack(), AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())
        logging.root.addHandler(self)

    def emit(self, record):
        self.errors.append(record)
        print(self.format(record))

    def post(self, path, body):
        async def post():
            url = self._url + path.replace("{name}", "m").replace("{version}", "1")
            async with self._client.post(url, data=body) as response:
                return response.status, await response.text()

        return self._loop.run_until_complete(post())

    def close(self):
        if not self._loop.is_closed():
            logging.root.removeHandler(self)
            self._loop.run_until_complete(self._async_exits.aclose())
            self._exits.close()
            self._loop.close()

    async def _start(self):
        enter = self._async_exits.enter_async_context
        folder = _write_model(Path(self._exits.enter_context(tempfile.TemporaryDirectory())))
        settings = Settings(model_id=str(folder), hostname="127.0.0.1", port=0, num_shard=1)
        fake = msgspec.json.encode(fake_shard.Fake(scripts=[([], [70, 71, 72])], max_length=2048))
        with (
            patch.dict(os.environ, {fake_shard.VARIABLE: fake.decode()}),
            patch.object(process, "SHARD_MODULE", fake_shard.__name__),
        ):
            shards = self._exits.enter_context(process.LocalShards(settings))
        engine = await enter(Engine.start(settings, shards))
        sock = listen.start_listening(listen.bind(settings).http)
        await enter(app.serving(RequestHandler(engine), sock))
        self._url = f"http://{listen.address(sock)}"
        self._client = await enter(
            aiohttp.ClientSession(headers={"Content-Type": "application/json"})
        )


@cache
def _server():
    atexit.register(close)
    return _Server()


def _write_model(folder):
    """A Llama of zeros with Qwen3's template. It needs no torch."""
    for name, data in tokenizer_files(trl_template("qwen3")).items():
        (folder / name).write_bytes(data)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 320, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    layer = "model.layers.0"
    shapes = {"model.embed_tokens": (320, 32), "model.norm": (32,)}
    shapes |= {f"{layer}.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": np.zeros(shape, "f2") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
