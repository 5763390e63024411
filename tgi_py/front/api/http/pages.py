"""Serves the playground and the API reference, which are plain files in `api/page`."""

from functools import cache
from importlib.resources import files

from aiohttp import hdrs, web

from tgi_py.front.api.errors import NotFound
from tgi_py.front.api.http import status

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def root(request: web.Request) -> web.Response:
    """`GET /`: the playground for a browser, and TGI's health check for any other client."""
    is_browser = "text/html" in request.headers.get(hdrs.ACCEPT, "").partition(",")[0]
    # Java's default Accept also begins with text/html, and its callers want the health check.
    if is_browser and request.headers.get(hdrs.USER_AGENT, "").startswith("Mozilla/"):
        return _file("index.html")
    return await status.health(request)


async def reference(request: web.Request) -> web.Response:
    return _file("reference.html")


async def asset(request: web.Request) -> web.Response:
    return _file(request.match_info["name"])


def _file(name: str) -> web.Response:
    if name not in _files():
        raise NotFound("The page has no such file")
    kind = _TYPES[name.rpartition(".")[2]]
    return web.Response(body=_files()[name], headers=_HEADERS, content_type=kind, charset="utf-8")


@cache
def _files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files("tgi_py.front.api") / "page").iterdir()}
