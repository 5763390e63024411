"""Downloads an image from a URL that a caller chose, without reaching into the server's network."""

import asyncio
import errno
import socket
import ssl
from typing import Any

import aiohttp
from aiohttp import hdrs
from yarl import URL

from tgi_py import __version__
from tgi_py.errors import Fault
from tgi_py.front.media.allowlist import AddressAllowlist
from tgi_py.front.media.source import BadImage, too_many_bytes
from tgi_py.store.sources.network import tls_context

MAX_REDIRECTS = 5
MAX_URL_LENGTH = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS: dict[str, str] = {
    hdrs.USER_AGENT: f"tgi-py/{__version__}",
    hdrs.ACCEPT: "image/jpeg,image/png,image/webp,image/gif,*/*;q=0.1",
    hdrs.ACCEPT_ENCODING: "identity",
}
_NOT_ALLOWED = "is at an address that this server does not fetch from (--allow-images-from)"


async def fetch(url: str, allowlist: AddressAllowlist, max_bytes: int, seconds: float) -> bytes:
    """The body at `url`, after redirects. Raises `BadImage`.

    It sends no cookies, and uses no proxy, behind which the address could not be checked.
    """
    try:
        async with asyncio.timeout(seconds):
            tls = await asyncio.to_thread(tls_context)
            target = _checked(URL(url))
            for _ in range(MAX_REDIRECTS + 1):
                result = await _get(target, allowlist, max_bytes, tls)
                if isinstance(result, bytes):
                    return result
                target = _checked(target.join(result))
    except TimeoutError:
        raise BadImage(f"did not arrive within {seconds:g} s (--image-fetch-timeout)") from None
    except aiohttp.ClientSSLError:
        raise BadImage("could not be fetched: its server's TLS cannot be trusted") from None
    except ValueError:
        raise BadImage("is not a valid URL, or redirects to one that is not") from None
    except (aiohttp.ClientError, OSError):  # their texts can hold what a private server said
        raise BadImage("could not be fetched: its server is unknown, or did not answer") from None
    except Fault as fault:
        raise BadImage(f"could not be fetched [{fault.code}]") from None
    raise BadImage(f"redirects more than {MAX_REDIRECTS} times")


def _checked(url: URL) -> URL:
    if url.scheme not in ("http", "https") or not url.raw_host or len(str(url)) > MAX_URL_LENGTH:
        raise ValueError(url)
    return url


async def _get(
    url: URL, allowlist: AddressAllowlist, max_bytes: int, tls: ssl.SSLContext
) -> bytes | URL:
    """The body, or where the server redirects to."""
    host, verdicts = url.raw_host or "", []
    if not allowlist.may_allow(host):
        raise BadImage(_NOT_ALLOWED)

    def open_socket(address: tuple[Any, ...]) -> socket.socket:
        # This is the very address that is connected to, so a name cannot resolve to a public
        # address for the check and to a private one afterwards.
        family, kind, protocol, _, (ip, *_) = address
        verdicts.append(allowlist.allows(host, ip))
        if not verdicts[-1]:
            raise OSError(errno.EACCES, "the address is not allowed")
        return socket.socket(family, kind, protocol)

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls, socket_factory=open_socket),
        headers=_HEADERS,
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),
    )
    try:
        async with session, session.get(url, allow_redirects=False) as response:
            if response.status in _REDIRECTS and hdrs.LOCATION in response.headers:
                return URL(response.headers[hdrs.LOCATION])
            return await _read(response, max_bytes)
    except aiohttp.ClientConnectorError:
        if verdicts and not any(verdicts):
            raise BadImage(_NOT_ALLOWED) from None
        raise


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise BadImage(f"could not be fetched: its server answered {response.status}")
    if (response.content_length or 0) > max_bytes:
        raise too_many_bytes(max_bytes)
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > max_bytes:
            raise too_many_bytes(max_bytes)
    return bytes(body)
