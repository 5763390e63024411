"""Sends each example of the OpenAPI document to a model that can answer it."""

import re

import pytest

from tests.support.server import serve
from tgi_py.front.api.http import examples
from tgi_py.front.api.http.openapi import document

SERVERS = {
    **dict.fromkeys(["/v1/embeddings", "/embed", "/embed_all", "/similarity"], "embedder"),
    **dict.fromkeys(["/v1/rerank", "/rerank", "/predict"], "reranker"),
    **dict.fromkeys(["/classify", "/classify_batch"], "tagger"),
}
ADMIN = {"Authorization": "Bearer admin-secret"}


def each_example():
    for path, methods in document()["paths"].items():
        if not (operation := methods.get("post")):
            continue
        media = operation["requestBody"]["content"]["application/json"]
        url = path.format(**{each["name"]: each["example"] for each in operation["parameters"]})
        marks = [pytest.mark.slow] if SERVERS.get(path) == "tagger" else []
        for title, example in (media.get("examples") or {"": {"value": media["example"]}}).items():
            yield pytest.param(url, title, example["value"], id=f"{url} {title}", marks=marks)


@pytest.fixture(scope="module")
def tagger(bert_ner):
    with serve(bert_ner) as server:
        yield server


@pytest.mark.parametrize(("path", "title", "body"), list(each_example()))
def test_an_example_works(path, title, body, request, adapters):
    if title == examples.IMAGE:
        server = request.getfixturevalue("faked_vision")
        num_images = server.metrics()["tgi_image_cache_query_count"]
    elif title in (examples.SCHEMA, examples.TOOLS):
        server = request.getfixturevalue("real")
        # A sampled answer may space its JSON in any way. The native routes are greedy already.
        body = body if "inputs" in body else body | {"temperature": 0}
    else:
        server = request.getfixturevalue(SERVERS.get(path, "faked"))
    if path == "/adapters":  # its bucket is made up
        server = request.getfixturevalue("real")
        body = body | {"location": str(adapters / "second")}
        request.addfinalizer(lambda: server.request("DELETE", f"{path}/{body['id']}", None, ADMIN))

    reply = server.post(path, body, ADMIN if path == "/adapters" else None)
    assert reply.status == 200 and '"error":"' not in reply.text, reply.text
    is_stream = reply.headers.get_content_type() == "text/event-stream"
    assert is_stream == (title == examples.STREAMING or path == "/generate_stream")
    if title == examples.IMAGE:
        assert server.metrics()["tgi_image_cache_query_count"] == num_images + 1
    if title in (examples.SCHEMA, examples.TOOLS):
        assert re.search(r'"city\\?": ?\\?"', reply.text)  # as a key with a string, in JSON or not
        assert ("get_weather" in reply.text) == (title == examples.TOOLS)
