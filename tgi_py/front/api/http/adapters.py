"""The routes that list, load and unload adapters."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from tgi_py.front.api.http.messages import caller_of, engine_of, read, reply
from tgi_py.front.api.limits import NAME_CHARACTERS, Name


class LoadAdapterRequest(Struct):
    """Loading a name again replaces what it stands for."""

    id: Annotated[str, Meta(min_length=1, max_length=NAME_CHARACTERS)]
    location: Annotated[Name, Meta(description="Where it is, if not at `id`.")] | None = None
    source: Literal["hub", "s3", "local"] | None = None
    revision: Name | None = None
    api_token: Name | None = None


async def list_adapters(request: web.Request) -> web.Response:
    # What other callers brought may be private to them.
    sees_all = caller_of(request).is_admin
    adapters = engine_of(request).adapters.describe()
    return reply([adapter for adapter in adapters if adapter.named or sees_all])


async def load_adapter(request: web.Request) -> web.Response:
    body = await read(request, LoadAdapterRequest)
    loaded = await engine_of(request).adapters.load(
        body.id, body.location, source=body.source, revision=body.revision, token=body.api_token
    )
    return reply(loaded)


async def unload_adapter(request: web.Request) -> web.Response:
    await engine_of(request).adapters.unload(request.match_info["id"])
    return web.Response()
