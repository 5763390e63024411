"""A request as a fuzzer's input: a line with the route, then the body."""

import json
from functools import cache

import msgspec

from tests.fuzz import json_values
from tests.fuzz.targets import mutate_bytes
from tgi_py.front.api.http.route import Access
from tgi_py.front.api.http.routes import GROUPS

ROUTES = {
    route.path: route
    for group in GROUPS.values()
    for route in group
    if route.request_type and route.access is not Access.ADMIN
}


def examples_of(route):
    return [route.example] if route.example else list((route.examples or {}).values())


def join(path, document):
    return f"{path}\n{json.dumps(document)}".encode()


def split(data):
    line, _, body = data.partition(b"\n")
    path = line.decode(errors="replace")
    return path if path in ROUTES else "/v1/chat/completions", body


@cache
def _fields(path):
    """The fields of each kind of body that the route takes."""
    kinds = ROUTES[path].request_type
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    return [each.fields for each in msgspec.inspect.multi_type_info(kinds)]


def mutate(data, rng):
    path, body = split(data)
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or rng.random() < 0.05:
        return path.encode() + b"\n" + mutate_bytes(body, rng)
    if rng.random() < 0.5:
        json_values.change(document, rng)
    else:
        field = rng.choice(rng.choice(_fields(path)))
        document[field.encode_name] = json_values.fitting(field.type, rng)
    return join(path, document)
