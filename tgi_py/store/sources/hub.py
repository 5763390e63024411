"""The Hub as a source: each file is resolved to a signed link once, and read from it in ranges."""

import asyncio
import os
import re
import ssl
import string
from collections import defaultdict
from collections.abc import AsyncGenerator
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from tgi_py import __version__
from tgi_py.store.errors import FileMissing
from tgi_py.store.files import HubAddress, RepoFile, Throttled, TransientError
from tgi_py.store.sources.hub_errors import (
    START_PATIENCE_SECONDS,
    HubReply,
    RateLimit,
    refusal,
    untrusted,
)
from tgi_py.store.sources.network import certificate_problem, proxy_for, tls_context

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN")
_HUB_PATH = re.compile(r"/(?P<repo>.+?)/resolve/(?P<commit>[^/]+)/")
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_ERROR_BYTES = 4096


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def operator_token() -> str | None:
    """The server's own Hub token, from the environment or huggingface_hub's token file."""
    from huggingface_hub import get_token

    tokens = (os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES)
    try:
        return next(filter(None, tokens), None) or get_token()
    except OSError:  # a home that this user may not read
        return None


def file_url(repo_id: str, commit: str, name: str) -> str:
    return f"{endpoint()}/{repo_id}/resolve/{commit}/{quote(name)}"


class Hub:
    """The `Source` for the Hugging Face Hub. Its keys are URLs.

    The Hub signs a link for the `Range` of the request that asked for it, and only a link asked for
    with none serves every range. The Hub also limits requests, which its CDN does not.
    """

    def __init__(self, token: str | None, patience: float = START_PATIENCE_SECONDS) -> None:
        """`patience` is the most seconds to wait for the rate limit at a stretch."""
        self.address = HubAddress(token)
        self._session: aiohttp.ClientSession | None = None
        self._tls: ssl.SSLContext | None = None  # made for the first https URL
        self._rate_limit = RateLimit(token, patience)
        self._links: dict[str, URL] = {}  # by key, where the content is
        self._resolving = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def where(self, key: str) -> str:
        return key

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def read(self, file: RepoFile, start: int, end: int) -> AsyncGenerator[bytes, None]:
        try:
            async with await self._open(file, start, end) as reply:
                stated = reply.headers.get("Content-Range", "")
                if reply.status == 206 and not stated.startswith(f"bytes {start}-"):
                    raise TransientError("it sent another range than the one asked for")
                skip = start if reply.status == 200 else 0  # a mirror that ignores Range
                async for chunk in reply.content.iter_any():
                    yield chunk[skip:]
                    start += max(0, len(chunk) - skip)
                    skip = max(0, skip - len(chunk))
                    if start >= end and reply.status == 200:
                        return
        except aiohttp.ClientError as error:
            if problem := certificate_problem(error):
                raise untrusted(getattr(error, "host", endpoint()), problem) from None
            raise TransientError(type(error).__name__) from None

    async def _open(self, file: RepoFile, start: int, end: int) -> aiohttp.ClientResponse:
        """A reply that holds these bytes: just them, or the whole file."""
        async with self._resolving[file.key]:
            if file.key not in self._links:
                self._links[file.key], content = await self._resolve(file)
                if content and start == 0:
                    return content
                if content:
                    content.close()
            link = self._links[file.key]
        url = link
        for _ in range(_MAX_REDIRECTS):
            reply = await self._get(file, url, {"Range": f"bytes={start}-{end - 1}"})
            if reply.status in (200, 206):
                return reply
            if target := _redirect_target(reply):
                url = target
                continue
            # A link lasts an hour, and then gets 403. Another part may have renewed it already.
            if reply.status != 429 and self._links.get(file.key) is link:
                del self._links[file.key]
            raise await self._failure(file, reply)
        raise TransientError("it redirects in a loop")

    async def _resolve(self, file: RepoFile) -> tuple[URL, aiohttp.ClientResponse | None]:
        """Follows the Hub's redirects, with no `Range`, up to the link that leaves it.

        A small file is served by the Hub itself, and then the reply is returned too.
        """
        url = URL(file.key)
        for _ in range(_MAX_REDIRECTS):
            reply = await self._get(file, url, {})
            if reply.status == 200:
                return url, reply
            if (target := _redirect_target(reply)) is None:
                raise await self._failure(file, reply)
            if not _is_hub(file, target):
                return target, None
            url = target
        raise TransientError("it redirects in a loop")

    async def _get(
        self, file: RepoFile, url: URL, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        if _is_hub(file, url) and (seconds := self._rate_limit.remaining):
            raise Throttled(seconds)
        self._session = self._session or aiohttp.ClientSession(
            headers={"User-Agent": f"tgi-py/{__version__}", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            read_bufsize=1 << 20,
        )
        if self.address.token and url.origin() == URL(file.key).origin():
            headers = headers | {"Authorization": f"Bearer {self.address.token}"}
        if url.scheme == "https" and self._tls is None:
            self._tls = await asyncio.to_thread(tls_context)
        reply = await self._session.get(
            url,
            headers=headers,
            allow_redirects=False,
            proxy=proxy_for(str(url)),
            ssl=self._tls or True,
        )
        if reply.status in (200, 206):
            self._rate_limit.passed()
        return reply

    async def _failure(self, file: RepoFile, response: aiohttp.ClientResponse) -> Exception:
        """The error to raise for a reply that is neither content nor a redirect."""
        async with response:
            body = await response.content.read(_MAX_ERROR_BYTES)
        reply, token = HubReply(response.status, response.headers, body), self.address.token
        from_hub = _is_hub(file, response.url)
        if reply.status == 429 and (from_hub or reply.retry_after() is not None):
            return Throttled(self._rate_limit.hit(str(response.url.origin()), reply))
        if from_hub and reply.status == 404:
            return FileMissing(
                f"{file.key} is listed, but the Hub answers 404 for it",
                "check HF_ENDPOINT, since a mirror may hold only some of a repository's files",
            )
        explained = reply.status == 401 or "X-Error-Code" in reply.headers or reply.message(token)
        is_final = reply.status == 402 or (from_hub and explained and not reply.is_transient)
        if is_final and (match := _HUB_PATH.match(file.key.removeprefix(endpoint()))):
            return refusal(endpoint(), match["repo"], match["commit"], token, reply)
        return TransientError(f"{response.url.host} answered {reply.status}")


def _is_hub(file: RepoFile, url: URL) -> bool:
    """Whether a URL is the Hub's and not a link's. A mirror may redirect to the Hub itself."""
    key = URL(file.key)
    tail = key.path[key.path.find("/resolve/") :]
    return url.origin() == key.origin() or url.path.endswith(tail)


def _redirect_target(reply: aiohttp.ClientResponse) -> URL | None:
    """Where a redirect leads. Its escapes are kept as they are, since they are signed."""
    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
        return None
    reply.release()
    try:
        location = quote(reply.headers["Location"], string.punctuation, errors="surrogateescape")
        target = URL(urljoin(str(reply.url), location), encoded=True)
        target.origin()
    except ValueError:
        raise TransientError("it redirects to something that is not a URL") from None
    return target
