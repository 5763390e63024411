"""The request shapes of Vertex AI and KServe: several prompts in, their texts out."""

import asyncio
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from tgi_py import __version__
from tgi_py.errors import RequestError
from tgi_py.front.api.context import check_sequences
from tgi_py.front.api.decoding import convert
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.http.generation import open_call
from tgi_py.front.api.http.messages import engine_of, read, reply
from tgi_py.front.api.openai import chat
from tgi_py.front.api.openai.types import ChatRequest
from tgi_py.front.api.tgi import generate
from tgi_py.front.api.tgi.types import GenerateParameters, GenerateRequest

Byte = Annotated[int, Meta(ge=0, le=255)]


class VertexRequest(Struct):
    """Each instance is the body of `/generate` or of `/v1/chat/completions`."""

    instances: Annotated[list[dict[str, Any]], Meta(min_length=1)]


class VertexResponse(Struct):
    predictions: list[str]


class KserveInput(Struct):
    data: Annotated[list[Byte], Meta(description="The prompt's UTF-8 bytes.")]


class KserveOutputName(Struct):
    name: str


class KserveRequest(Struct):
    inputs: Annotated[list[KserveInput], Meta(min_length=1)]
    outputs: list[KserveOutputName]
    id: str | None = None
    parameters: GenerateParameters | None = None


class KserveOutput(Struct):
    name: str
    shape: list[int]
    datatype: str
    data: list[Byte]


class KserveResponse(Struct):
    id: str | None
    outputs: list[KserveOutput]


async def vertex(request: web.Request) -> web.Response:
    instances = (await read(request, VertexRequest)).instances
    check_sequences(len(instances), engine_of(request).settings)  # before each is converted
    return reply(VertexResponse(await _texts(request, list(map(_vertex_body, instances)))))


async def kserve_infer(request: web.Request) -> web.Response:
    body = await read(request, KserveRequest)
    if len(body.outputs) != len(body.inputs):
        raise invalid("outputs", "must have one entry for each of `inputs`")
    try:
        prompts = [bytes(given.data).decode() for given in body.inputs]
    except UnicodeDecodeError:
        raise invalid("inputs", "must hold UTF-8 in `data`") from None
    texts = await _texts(request, [GenerateRequest(text, body.parameters) for text in prompts])
    outputs = [
        KserveOutput(output.name, [1, len(data)], "BYTES", list(data))
        for output, data in zip(body.outputs, map(str.encode, texts), strict=True)
    ]
    return reply(KserveResponse(body.id, outputs))


async def kserve_server(request: web.Request) -> web.Response:
    return reply({"name": "tgi-py", "version": __version__, "extensions": []})


async def kserve_model(request: web.Request) -> web.Response:
    name, version = request.match_info["model"], request.match_info["version"]
    return reply({"name": name, "version": version, "platform": "tgi-py"})


async def kserve_live(request: web.Request) -> web.Response:
    return reply({"live": True})


async def kserve_ready(request: web.Request) -> web.Response:
    ready = engine_of(request).healthy
    return reply({"live": ready, "ready": ready}, status=200 if ready else 503)


def _vertex_body(instance: dict[str, Any]) -> GenerateRequest | ChatRequest:
    if "messages" in instance:
        return convert(instance, ChatRequest)
    body = convert(instance, GenerateRequest)
    if body.parameters and body.parameters.do_sample is None:
        body.parameters = replace(body.parameters, do_sample=True)  # as TGI does on this route
    return body


def _sequences(body: GenerateRequest | ChatRequest) -> int:
    if isinstance(body, ChatRequest):
        return body.n or 1
    return (body.parameters.best_of if body.parameters else None) or 1


async def _texts(request: web.Request, bodies: list[GenerateRequest | ChatRequest]) -> list[str]:
    check_sequences(sum(map(_sequences, bodies)), engine_of(request).settings)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_text(request, body)) for body in bodies]
    except* RequestError as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def _text(request: web.Request, body: GenerateRequest | ChatRequest) -> str:
    if isinstance(body, ChatRequest):
        with open_call(request, "chat_completions") as call:
            completion = await (await chat.start(call, body)).whole()
            return completion.choices[0].message.content or ""
    with open_call(request, "generate") as call:
        return (await (await generate.start(call, body, stream=False)).whole()).generated_text
