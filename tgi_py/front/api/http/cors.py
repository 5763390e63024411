"""CORS. Any origin may call the server, unless `--cors-allow-origin` lists the allowed ones."""

from aiohttp import hdrs, web

from tgi_py.front.api.http.messages import engine_of


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if (origin := request.headers.get(hdrs.ORIGIN)) is None:
        return
    settings, headers = engine_of(request).settings, response.headers
    headers[hdrs.VARY] = "Origin"
    allowed = {listed.rstrip("/") for listed in settings.cors_allow_origin} or {"*"}
    if origin not in allowed and "*" not in allowed:
        return
    echoes_origin = origin in allowed or settings.cors_allow_credentials
    headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin if echoes_origin else "*"
    if settings.cors_allow_credentials:
        headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"
    if is_preflight(request):
        requested = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        methods = settings.cors_allow_method or ("GET", "POST", "DELETE")
        headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = ", ".join(methods)
        headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = (
            ", ".join(settings.cors_allow_header) or requested
        )
        headers[hdrs.ACCESS_CONTROL_MAX_AGE] = "600"
    else:
        custom = (name for name in headers if name.startswith("x-") or name == hdrs.RETRY_AFTER)
        headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = ", ".join(
            settings.cors_expose_header or custom
        )
