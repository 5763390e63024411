"""`LLM`: the engine as a library, with blocking calls."""

import os
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from tgi_py.errors import RequestError
from tgi_py.front.api.handler import RequestHandler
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


class LLM:
    """A loaded model that answers as the server does, without opening a port.

    `flags` are those of `tgi-py serve`, as keywords: `quantize="int8"`, `num_shard=2`. The
    constructor returns once the model is ready, or raises `Fault` with the remedy. Any number of
    threads may call it at once, and their requests are batched together.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        self._engine = start_engine(self, model, flags)
        try:
            self._engine.started.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the shard processes, which frees the model's memory."""
        self._engine.close()

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = ...,
        return_exceptions: Literal[False] = False,
        **fields: Unpack[CompletionFields],
    ) -> list[Completion]: ...

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = ...,
        return_exceptions: bool,
        **fields: Unpack[CompletionFields],
    ) -> list[Completion | RequestError]: ...

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> list[Any]:
        """Completes each prompt as /v1/completions does, and returns the replies in order.

        A request that fails raises `RequestError` and cancels the others. With
        `return_exceptions`, its error takes its place in the list instead.
        """
        return self._complete(completion_requests(prompts, fields), progress, return_exceptions)

    @overload
    def chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        progress: bool = ...,
        return_exceptions: Literal[False] = False,
        **fields: Unpack[ChatFields],
    ) -> list[ChatCompletion]: ...

    @overload
    def chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        progress: bool = ...,
        return_exceptions: bool,
        **fields: Unpack[ChatFields],
    ) -> list[ChatCompletion | RequestError]: ...

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> list[Any]:
        """As `generate`, for one conversation or many, as /v1/chat/completions answers them."""
        return self._complete(chat_requests(messages, fields), progress, return_exceptions)

    @overload
    def stream(
        self, prompt: Prompt, **fields: Unpack[CompletionFields]
    ) -> Generator[Completion, None, None]: ...

    @overload
    def stream(
        self, prompt: Messages, **fields: Unpack[ChatFields]
    ) -> Generator[ChatCompletionChunk, None, None]: ...

    def stream(self, prompt: Prompt | Messages, **fields: Any) -> Generator[Any, None, None]:
        """Yields the chunks for one prompt or conversation. Closing it cancels the request."""
        return self._stream(stream_request(prompt, fields))

    def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        progress: bool = True,
        **fields: Unpack[EmbedFields],
    ) -> NDArray[np.float32]:
        """The embeddings of one text or many, as /v1/embeddings gives them: [texts, dimensions]."""
        return self._pool(pooling.embed_call(texts, fields), progress)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        progress: bool = True,
        **fields: Unpack[RerankFields],
    ) -> list[RankedDocument]:
        """Scores documents against a query as /v1/rerank does. The most relevant comes first."""
        return self._pool(pooling.rerank_call(query, documents, fields), progress)

    def classify(
        self,
        texts: str | Iterable[str | tuple[str, str]],
        *,
        progress: bool = True,
        **fields: Unpack[ClassifyFields],
    ) -> list[list[Prediction]] | list[list[Entity]]:
        """The labels of each text or pair, likeliest first; or a token classifier's entities."""
        return self._pool(pooling.classify_call(texts, fields), progress)

    def _pool(self, call: pooling.PoolingCall[T], progress: bool) -> T:
        with request_progress(len(call.inputs), progress) as advance:
            return self._wait_for(partial(call.run, advance))

    def _wait_for(self, work: Callable[[RequestHandler], Coroutine[Any, Any, T]]) -> T:
        job = self._engine.submit(work)
        try:
            return job.result()
        finally:
            job.cancel()  # after Ctrl-C

    def _complete(
        self, requests: RequestBatch, progress: bool, return_exceptions: bool
    ) -> list[Any]:
        with request_progress(len(requests.inputs), progress) as advance:
            return self._wait_for(partial(jobs.complete_all, requests, return_exceptions, advance))

    def _stream(self, request: RequestBatch) -> Generator[Any, None, None]:
        arrived: SimpleQueue[list[Any] | None] = SimpleQueue()
        job = self._engine.submit(partial(jobs.stream, request, arrived.put))
        job.add_done_callback(lambda _: arrived.put(None))
        try:
            while (chunks := arrived.get()) is not None:
                yield from chunks
            job.result()
        finally:
            job.cancel()
