"""The routes that list, load and unload adapters."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from tgi_py.front.api.http.messages import caller_of, engine_of, json_response, read_json
from tgi_py.front.api.limits import MAX_NAME_LENGTH, Name


class LoadAdapterRequest(Struct):
    """A LoRA adapter to load under the name `id`. It replaces any adapter of that name."""

    id: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
    location: Annotated[Name, Meta(description="Its source, if that is not `id`.")] | None = None
    source: Literal["hub", "s3", "local"] | None = None
    revision: Name | None = None
    api_token: Name | None = None


async def list_adapters(request: web.Request) -> web.Response:
    # An adapter that another client's request loaded may be private, so only admins see it.
    sees_all = caller_of(request).is_admin
    adapters = engine_of(request).adapters.describe()
    return json_response([adapter for adapter in adapters if adapter.named or sees_all])


async def load_adapter(request: web.Request) -> web.Response:
    body = await read_json(request, LoadAdapterRequest)
    loaded = await engine_of(request).adapters.load(
        body.id, body.location, source=body.source, revision=body.revision, token=body.api_token
    )
    return json_response(loaded)


async def unload_adapter(request: web.Request) -> web.Response:
    await engine_of(request).adapters.unload(request.match_info["id"])
    return web.Response()
