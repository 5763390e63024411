"""The real HTTP app and engine in this process, on the fake shard, for the fuzzers of bodies."""

import asyncio
import atexit
import logging
import os
import tempfile
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from unittest.mock import patch

import aiohttp
import msgspec

from tests.support import fake_shard
from tgi_py.front.api import listen
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.http import app
from tgi_py.front.engine.engine import Engine
from tgi_py.front.media import loader
from tgi_py.front.media.source import BadImage
from tgi_py.front.shards import process
from tgi_py.settings import Settings


class FuzzedServer(logging.Handler):
    """Starts at its first request. Its event loop runs only during a request.

    It takes no adapters, and its image downloads are refused, so no body makes it fetch anything.
    """

    def __init__(self, make_model, image_cache_bytes=0):
        """`make_model` gets an empty folder, and returns the model's."""
        super().__init__(logging.ERROR)
        self._make_model = make_model
        self._fake = fake_shard.Fake(
            scripts=[([], [70, 71, 72])],
            max_length=2048,
            max_step_tokens=2048,
            image_cache_bytes=image_cache_bytes,
            image_faults=False,
        )
        self._errors = []
        self._exits, self._async_exits = ExitStack(), AsyncExitStack()
        self._loop = None

    def check(self, path, body):
        """Returns the status. Raises on a 500, a broken stream, or an error in the log."""
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            atexit.register(self.close)
            self._loop.run_until_complete(self._start())
            logging.root.addHandler(self)
        with patch.object(loader, "fetch", side_effect=BadImage("is not downloaded here")):
            status, text = self._loop.run_until_complete(self._post(path, body))
        assert status < 500 and "The server failed" not in text, text
        assert not self._errors, self._errors.pop().getMessage()
        return status

    def emit(self, record):
        self._errors.append(record)
        print(self.format(record))

    def close(self):
        if loop := self._loop:
            self._loop = None
            logging.root.removeHandler(self)
            loop.run_until_complete(self._async_exits.aclose())
            self._exits.close()
            loop.close()

    async def _post(self, path, body):
        url = self._url + path.replace("{model}", "m").replace("{version}", "1")
        async with self._client.post(url, data=body) as response:
            return response.status, await response.text()

    async def _start(self):
        enter = self._async_exits.enter_async_context
        folder = self._make_model(Path(self._exits.enter_context(tempfile.TemporaryDirectory())))
        settings = Settings(model_id=str(folder), hostname="127.0.0.1", port=0, num_shard=1)
        with (
            patch.dict(os.environ, {fake_shard.VARIABLE: msgspec.json.encode(self._fake).decode()}),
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
