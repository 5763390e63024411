"""The OpenAPI document, made from the table of routes and their msgspec types."""

import re
from functools import cache
from typing import Any

import msgspec
from aiohttp import web

from tgi_py import __version__
from tgi_py.front.api.http.messages import json_response
from tgi_py.front.api.http.route import Access, Route
from tgi_py.front.api.http.routes import GROUPS

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_SECURITY: dict[Access, list[Json]] = {
    Access.OPEN: [],
    Access.KEY: [{}, {"apiKey": []}, {"apiKeyHeader": []}],
    Access.ADMIN: [{"adminKey": []}],
}


async def serve_document(request: web.Request) -> web.Response:
    return json_response(document())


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
        "apiKeyHeader": {"type": "apiKey", "in": "header", "name": "x-api-key"},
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
    media_type = "text/plain" if route.response_type is str else "application/json"
    by_media_type = {media_type: route.response_type, "text/event-stream": route.event_type}
    content = {media: _media(kinds, schemas) for media, kinds in by_media_type.items() if kinds}
    failure = {"application/json": _media(route.error_type, schemas)}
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
            "default": {"description": "An error", "content": failure},
        },
    }
    if route.request_type:
        body = _media(route.request_type, schemas) | {"example": route.example}
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
    return operation


def _media(kinds: Any, schemas: Json) -> Json:
    """The media type object for a type or a tuple of types. Adds their structs to `schemas`."""
    alternatives, components = msgspec.json.schema_components(
        kinds if isinstance(kinds, tuple) else [kinds], ref_template="#/components/schemas/{name}"
    )
    for name, schema in components.items():
        if schemas.setdefault(name, schema) != schema:
            raise TypeError(f"Two structs are named {name}, and the document can hold only one")
    return {"schema": alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}}
