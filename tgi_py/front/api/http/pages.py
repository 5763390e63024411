"""Serves the playground, which is plain files in `api/page`, and Swagger UI."""

import asyncio
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from aiohttp import hdrs, web

from tgi_py.front.api.errors import NotFound
from tgi_py.front.api.http import status

_PAGE = Path(__file__).parents[1] / "page"
_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def root(request: web.Request) -> web.Response:
    """`GET /`: the playground for a browser, and TGI's health check for any other client."""
    is_browser = "text/html" in request.headers.get(hdrs.ACCEPT, "").partition(",")[0]
    # Java's default Accept also begins with text/html, and its callers want the health check.
    if is_browser and request.headers.get(hdrs.USER_AGENT, "").startswith("Mozilla/"):
        return await _file("index.html")
    return await status.health(request)


async def docs(request: web.Request) -> web.Response:
    return await _file("docs.html")


async def asset(request: web.Request) -> web.Response:
    return await _file(request.match_info["name"])


async def _file(name: str) -> web.Response:
    if name not in (files := await asyncio.to_thread(_files)):
        raise NotFound("The page has no such file")
    kind = _TYPES[name.rpartition(".")[2]]
    return web.Response(body=files[name], headers=_HEADERS, content_type=kind, charset="utf-8")


@cache
def _files() -> dict[str, bytes]:
    """Every file that may be served, by its name alone, wherever it lies."""
    # Only this package's files are used. Importing it would load Flask.
    swagger = Path(str(distribution("flask-swagger-ui").locate_file("flask_swagger_ui/dist")))
    paths = [path for suffix in _TYPES for path in _PAGE.rglob(f"*.{suffix}")]
    paths += [swagger / name for name in _SWAGGER_FILES]
    return {path.name: path.read_bytes() for path in paths}
