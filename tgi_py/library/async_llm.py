"""`AsyncLLM`: the engine as a library, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from tgi_py.errors import RequestError
from tgi_py.front.api.openai.reply_types import ChatCompletion, ChatCompletionChunk, Completion
from tgi_py.front.api.pooling.types import Entity, Prediction, RankedDocument
from tgi_py.library import jobs, pooling
from tgi_py.library.fields import (
    ChatFields,
    ClassifyFields,
    CompletionFields,
    EmbedFields,
    Messages,
    Prompt,
    RerankFields,
)
from tgi_py.library.progress import request_progress
from tgi_py.library.requests import RequestBatch, chat_requests, completion_requests, stream_request
from tgi_py.library.start import start_engine

T = TypeVar("T")


class AsyncLLM:
    """`LLM` with coroutines. Cancelling a call cancels its requests.

    The constructor checks the flags and returns while the model loads. `async with`, `ready` and
    the first request all wait for the load, and raise its `Fault`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        self._engine = start_engine(self, model, flags)

    async def __aenter__(self) -> Self:
        try:
            await self.ready()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def ready(self) -> None:
        """Returns once the model is loaded."""
        await asyncio.wrap_future(self._engine.started)

    async def close(self) -> None:
        """Stops the shard processes, which frees the model's memory."""
        self._engine.stop()
        await asyncio.wrap_future(self._engine.stopped)

    @overload
    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = ...,
        return_exceptions: Literal[False] = False,
        **fields: Unpack[CompletionFields],
    ) -> list[Completion]: ...

    @overload
    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = ...,
        return_exceptions: bool,
        **fields: Unpack[CompletionFields],
    ) -> list[Completion | RequestError]: ...

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> list[Any]:
        """See `LLM.generate`. Only a call with several prompts shows a progress bar."""
        return await self._complete(
            completion_requests(prompts, fields), progress, return_exceptions
        )

    @overload
    async def chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        progress: bool = ...,
        return_exceptions: Literal[False] = False,
        **fields: Unpack[ChatFields],
    ) -> list[ChatCompletion]: ...

    @overload
    async def chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        progress: bool = ...,
        return_exceptions: bool,
        **fields: Unpack[ChatFields],
    ) -> list[ChatCompletion | RequestError]: ...

    async def chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> list[Any]:
        """See `LLM.chat`."""
        return await self._complete(chat_requests(messages, fields), progress, return_exceptions)

    @overload
    def stream(
        self, prompt: Prompt, **fields: Unpack[CompletionFields]
    ) -> AsyncGenerator[Completion, None]: ...

    @overload
    def stream(
        self, prompt: Messages, **fields: Unpack[ChatFields]
    ) -> AsyncGenerator[ChatCompletionChunk, None]: ...

    def stream(self, prompt: Prompt | Messages, **fields: Any) -> AsyncGenerator[Any, None]:
        """See `LLM.stream`. Read it with `async for`."""
        return self._stream(stream_request(prompt, fields))

    async def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        progress: bool = True,
        **fields: Unpack[EmbedFields],
    ) -> NDArray[np.float32]:
        """See `LLM.embed`."""
        return await self._pool(pooling.embed_call(texts, fields), progress)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        progress: bool = True,
        **fields: Unpack[RerankFields],
    ) -> list[RankedDocument]:
        """See `LLM.rerank`."""
        return await self._pool(pooling.rerank_call(query, documents, fields), progress)

    async def classify(
        self,
        texts: str | Iterable[str | tuple[str, str]],
        *,
        progress: bool = True,
        **fields: Unpack[ClassifyFields],
    ) -> list[list[Prediction]] | list[list[Entity]]:
        """See `LLM.classify`."""
        return await self._pool(pooling.classify_call(texts, fields), progress)

    async def _pool(self, call: pooling.PoolingCall[T], progress: bool) -> T:
        count = len(call.inputs)
        with request_progress(count, progress and count > 1) as advance:
            return await asyncio.wrap_future(self._engine.submit(partial(call.run, advance)))

    async def _complete(
        self, requests: RequestBatch, progress: bool, return_exceptions: bool
    ) -> list[Any]:
        # Single requests are often gathered by the thousand, and would each draw a bar.
        count = len(requests.inputs)
        with request_progress(count, progress and count > 1) as advance:
            job = partial(jobs.complete_all, requests, return_exceptions, advance)
            return await asyncio.wrap_future(self._engine.submit(job))

    async def _stream(self, request: RequestBatch) -> AsyncGenerator[Any, None]:
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[list[Any] | None] = asyncio.Queue()

        def deliver(chunks: list[Any] | None) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, chunks)

        job = self._engine.submit(partial(jobs.stream, request, deliver))
        job.add_done_callback(lambda _: deliver(None))
        try:
            while (chunks := await arrived.get()) is not None:
                for chunk in chunks:
                    yield chunk
            job.result()
        finally:
            job.cancel()
