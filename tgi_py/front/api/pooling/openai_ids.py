"""Turns the token ids of OpenAI's embedding models back into text.

LangChain's `OpenAIEmbeddings` sends such ids by default. To the served model they are other words.
"""

import asyncio
import logging
import threading
from concurrent.futures import Future
from functools import cache
from typing import TYPE_CHECKING

from tgi_py.front.api.errors import invalid

if TYPE_CHECKING:
    from tiktoken import Encoding

log = logging.getLogger(__name__)

OPENAI_MODELS = ("text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large")
SEND_TEXT = "Send text (in LangChain: check_embedding_ctx_length=False)"

_ENCODING = "cl100k_base"  # of all those models
_WAIT_SECONDS = 15


async def openai_encoding(field: str) -> "Encoding":
    """Raises `InvalidRequest` about `field` if tiktoken has no vocabulary, and gets none soon."""
    loading = _start_loading()
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            if encoding := await asyncio.wrap_future(loading):
                return encoding
        _start_loading.cache_clear()  # the next request tries again
    except TimeoutError:
        pass
    problem = f"holds OpenAI's token ids, and the server could not download {_ENCODING} for them"
    raise invalid(field, f"{problem}. {SEND_TEXT}, or give the server a TIKTOKEN_CACHE_DIR")


def decode_ids(encoding: "Encoding", ids: list[int], field: str) -> str:
    """Raises `InvalidRequest`."""
    try:
        return encoding.decode(ids)
    except (KeyError, OverflowError):
        raise invalid(field, f"has a token id that OpenAI's {_ENCODING} lacks") from None


@cache
def _start_loading() -> "Future[Encoding | None]":
    """tiktoken downloads with no timeout, so it gets a thread that cannot hold up an exit."""
    future: Future[Encoding | None] = Future()
    future.set_running_or_notify_cancel()  # so that a caller who leaves does not cancel it

    def load() -> None:
        try:
            import tiktoken

            future.set_result(tiktoken.get_encoding(_ENCODING))
        except Exception as error:
            log.warning("tiktoken could not load %s: %s", _ENCODING, error)
            future.set_result(None)

    threading.Thread(target=load, name="tiktoken", daemon=True).start()
    return future
