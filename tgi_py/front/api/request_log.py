"""Posts each prompt and its output to `REQUEST_LOGGER_URL`, as LoRAX does, without API tokens."""

import asyncio
import logging
from contextlib import suppress

import aiohttp

log = logging.getLogger(__name__)

_MAX_QUEUED_RECORDS = 256
_TIMEOUT = aiohttp.ClientTimeout(total=10)


class RequestLog:
    """A bounded queue of records, and the task that posts them.

    Records are dropped when the queue is full, so a slow receiver never delays a request.
    """

    def __init__(self, url: str, model_id: str) -> None:
        self._url = url
        self._model_id = model_id
        self._records: asyncio.Queue[dict[str, str | int]] = asyncio.Queue(_MAX_QUEUED_RECORDS)
        self._sender = asyncio.create_task(self._send())

    def add(self, prompt: str, output: str, tokens: int) -> None:
        with suppress(asyncio.QueueFull):
            self._records.put_nowait(
                {"input": prompt, "output": output, "tokens": tokens, "model_id": self._model_id}
            )

    async def close(self) -> None:
        """Gives the queued records a second to be sent, then stops."""
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._records.join()
        self._sender.cancel()
        await asyncio.wait([self._sender])

    async def _send(self) -> None:
        failing = False
        async with aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True) as session:
            while True:
                record = await self._records.get()
                try:
                    async with session.post(self._url, json=record):
                        failing = False
                except (aiohttp.ClientError, TimeoutError) as error:
                    if not failing:  # the error's own text would show the URL and its secrets
                        log.warning("REQUEST_LOGGER_URL takes no records: %s", type(error).__name__)
                    failing = True
                self._records.task_done()
