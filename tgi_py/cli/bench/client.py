"""The benchmark's HTTP client, which streams completions and times each event."""

import json
import re
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp

from tgi_py.errors import Fault
from tgi_py.system.tasks import gather_or_cancel

READ_TIMEOUT_SECONDS = 600
_ROUTE = re.compile(r"(/v1(/chat)?(/completions)?)?/*$")
_LOGIN = re.compile(r"://[^/]*@")

Body = Mapping[str, Any]  # a completion request, or a chat request if it has `messages`


@dataclass(frozen=True, slots=True)
class RequestTiming:
    """The timestamps and token counts of one streamed request. Times are `time.perf_counter`'s."""

    sent: float
    arrivals: list[float]  # of each event that held a token or more
    prompt_tokens: int | None
    tokens: int
    text: str

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def pauses(self) -> list[float]:
        """The inter-token latencies, in seconds."""
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def seconds_per_token(self) -> float:
        """The time per output token after the first. It is 0 if all came in one event."""
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.tokens - 1)


class Client:
    """A client for any OpenAI-compatible server. Its methods raise `Fault`.

    Requests are greedy and ignore EOS, unless their body says otherwise.
    """

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._root = _ROUTE.sub("", url if "://" in url else f"http://{url}")
        self.url = _LOGIN.sub("://", self._root, 1)  # for messages and reports
        self.model = ""

    async def models(self) -> list[str]:
        """The ids that `/v1/models` lists. There is at least one."""
        async with self._request("GET", "/v1/models") as response:
            try:
                first, *others = json.loads(await response.read())["data"]
                return [str(model["id"]) for model in (first, *others)]
            except (ValueError, LookupError, TypeError):
                problem = f"{self.url}/v1/models lists no model"
                raise Fault("bench-failed", problem, "name one with --model") from None

    async def stream(self, body: Body) -> RequestTiming:
        """Sends one request, and reads its stream to the end."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        fixed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        request = {"temperature": 0, "ignore_eos": True, **body, **fixed}
        sent = time.perf_counter()
        async with self._request("POST", route, request) as response:
            # Parsing waits until the end: the server may be using the same cores.
            chunks = [(time.perf_counter(), data) async for data in response.content.iter_any()]
        try:
            return _parse(sent, chunks)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"The stream from {self.url}{route} failed ({str(error)[:300]})"
            raise Fault("bench-failed", problem, "see the server's log") from None

    async def crowd(self, bodies: Iterable[Body], concurrency: int) -> list[RequestTiming]:
        """Sends every request, with `concurrency` of them in flight at a time."""
        waiting = iter(bodies)

        async def worker() -> list[RequestTiming]:
            return [await self.stream(body) for body in waiting]

        by_worker = await gather_or_cancel(worker() for _ in range(concurrency))
        return [reply for replies in by_worker for reply in replies]

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: Body | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._root + route, json=body) as response:
                if not response.ok:
                    detail = (await response.text(errors="replace"))[:300]
                    problem = f"{self.url}{route} answered {response.status} {detail}".strip()
                    remedy = _REMEDIES.get(response.status, "check the sizes and --model")
                    raise Fault("bench-failed", problem, remedy)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"No answer came from {self.url} ({str(error) or 'timed out'})"
            raise Fault("bench-failed", problem, "check that a server is up there") from None


_REMEDIES = {
    401: "give the server's key with --api-key",
    404: "check the URL and --model",
    429: "lower --concurrency, or raise the server's limit",
}


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None
) -> AsyncIterator[Client]:
    """Opens a client for `model`, which defaults to the first that the server lists."""
    if api_key and not api_key.isprintable():
        raise Fault("bad-flag", "The API key holds a line break or control code", "remove it")
    if api_key and _LOGIN.search(url if "://" in url else f"://{url}"):
        raise Fault("bad-flag", "The URL has a login, and there is an API key too", "give only one")
    async with aiohttp.ClientSession(
        # A server may close an idle connection just as it is used again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=READ_TIMEOUT_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        client = Client(session, url)
        client.model = model or (await client.models())[0]
        yield client


def tokens_per_second(replies: list[RequestTiming]) -> float:
    """The output throughput, from the first request sent to the last token received."""
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.tokens for reply in replies) / seconds


def _parse(sent: float, chunks: list[tuple[float, bytes]]) -> RequestTiming:
    usage: dict[str, int] = {}
    arrivals, texts, finished, rest = [], [], False, b""
    for at, data in chunks:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                raise ValueError(event["error"])
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                text = choice.get("text") or delta.get("content") or ""
                finished = finished or bool(choice.get("finish_reason"))
                if text or "role" not in delta:  # a chat may send its role ahead of any token
                    arrivals.append(at)
                    texts.append(text)
    if not (finished and arrivals):
        raise ValueError("it ended without a finish_reason")
    tokens = usage.get("completion_tokens") or len(list(filter(None, texts)))
    return RequestTiming(sent, arrivals, usage.get("prompt_tokens"), tokens, "".join(texts))
