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
_DESCRIPTION = """\
The routes that generate have a list of **Examples**: streaming, a JSON schema, tools and an image.
If the server has an API key, enter it under **Authorize**, and the curl lines will hold it too.

In a request, a null means the same as leaving a field out.
"""
_PATH_EXAMPLES = {"model": "tgi", "version": "1"}  # KServe's, which may be anything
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
        "info": {"title": "tgi-py", "version": __version__, "description": _DESCRIPTION},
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
        "parameters": list(map(_path_parameter, _PARAMETER.findall(route.path))),
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "An error", "content": failure},
        },
    }
    if route.request_type:
        body = _media(route.request_type, schemas) | _examples(route)
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
    return operation


def _path_parameter(name: str) -> Json:
    example = {"example": _PATH_EXAMPLES[name]} if name in _PATH_EXAMPLES else {}
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, **example}


def _examples(route: Route) -> Json:
    if not route.examples:
        return {"example": route.example}
    return {"examples": {title: {"value": body} for title, body in route.examples.items()}}


def _media(kinds: Any, schemas: Json) -> Json:
    """The media type object for a type or a tuple of types. Adds their structs to `schemas`."""
    alternatives, components = msgspec.json.schema_components(
        kinds if isinstance(kinds, tuple) else [kinds], ref_template="#/components/schemas/{name}"
    )
    for name, schema in components.items():
        if schemas.setdefault(name, schema) != schema:
            raise TypeError(f"Two structs are named {name}, and the document can hold only one")
    return {"schema": alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}}
