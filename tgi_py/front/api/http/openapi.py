"""The OpenAPI document, made from the table of routes and their msgspec types."""

import re
from functools import cache
from typing import Any

import msgspec
from aiohttp import web

from tgi_py import __version__
from tgi_py.front.api.http.messages import reply
from tgi_py.front.api.http.route import Access, Route
from tgi_py.front.api.http.routes import GROUPS
from tgi_py.front.api.tgi.types import ErrorResponse

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_SECURITY: dict[Access, list[Json]] = {
    Access.OPEN: [],
    Access.KEY: [{}, {"apiKey": []}],
    Access.ADMIN: [{"adminKey": []}],
}


async def serve_document(request: web.Request) -> web.Response:
    return reply(document())


@cache
def document() -> Json:
    schemas: Json = {}
    paths: Json = {}
    for group, routes in GROUPS.items():
        for route in filter(lambda route: route.summary, routes):
            methods = paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})
            methods[route.method.lower()] = {"tags": [group], **_operation(route, schemas)}
    bearer = {"type": "http", "scheme": "bearer"}
    keys = {
        "apiKey": {**bearer, "description": "Needed if the server has `--api-key`."},
        "adminKey": {**bearer, "description": "The server's `--admin-key`."},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "tgi-py", "version": __version__},
        "tags": [{"name": group} for group in GROUPS],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _operation(route: Route, schemas: Json) -> Json:
    whole = "text/plain" if route.gives is str else "application/json"
    gives = {whole: route.gives, "text/event-stream": route.streams}
    content = {media: _media(kinds, schemas) for media, kinds in gives.items() if kinds}
    failure = {"application/json": _media(ErrorResponse, schemas)}
    operation: Json = {
        "operationId": "_".join(re.findall(r"\w+", route.line.lower())),
        "summary": route.summary,
        "security": _SECURITY[route.access],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "A refusal or a failure", "content": failure},
        },
    }
    if route.takes:
        body = _media(route.takes, schemas) | {"example": route.example}
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
    return operation


def _media(kinds: Any, schemas: Json) -> Json:
    """Also adds the structs that it refers to, to `schemas`."""
    alternatives, components = msgspec.json.schema_components(
        kinds if isinstance(kinds, tuple) else [kinds], ref_template="#/components/schemas/{name}"
    )
    schemas.update(components)
    return {"schema": alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}}
