"""The routes of Vertex AI and KServe, which take several prompts and return their texts."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from tgi_py import __version__
from tgi_py.front.api.context import check_num_sequences
from tgi_py.front.api.decoding import convert
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.http.generation import open_context
from tgi_py.front.api.http.messages import engine_of, json_response, read_json
from tgi_py.front.api.openai import chat
from tgi_py.front.api.openai.request_types import ChatRequest
from tgi_py.front.api.tgi import generate
from tgi_py.front.api.tgi.types import GenerateParameters, GenerateRequest
from tgi_py.system.tasks import gather_or_cancel

Byte = Annotated[int, Meta(ge=0, le=255)]


class VertexRequest(Struct):
    """A Vertex AI request. Each instance is a body for `/generate` or `/v1/chat/completions`."""

    instances: Annotated[list[dict[str, Any]], Meta(min_length=1)]


class VertexResponse(Struct):
    """The generated text for each instance, in order."""

    predictions: list[str]


class KserveInput(Struct):
    """One prompt, as a KServe tensor."""

    data: Annotated[list[Byte], Meta(description="The prompt's UTF-8 bytes.")]


class KserveOutputName(Struct):
    """The name to give the output of the input at the same position."""

    name: str


class KserveRequest(Struct):
    """A KServe v2 inference request. `parameters` apply to every input."""

    inputs: Annotated[list[KserveInput], Meta(min_length=1)]
    outputs: list[KserveOutputName]
    id: str | None = None
    parameters: GenerateParameters | None = None


class KserveOutput(Struct):
    """One generated text, as a KServe tensor of UTF-8 bytes."""

    name: str
    shape: list[int]
    datatype: str
    data: list[Byte]


class KserveResponse(Struct):
    """A KServe v2 inference response, with one output for each input."""

    id: str | None
    outputs: list[KserveOutput]


async def vertex(request: web.Request) -> web.Response:
    instances = (await read_json(request, VertexRequest)).instances
    check_num_sequences(len(instances), engine_of(request).settings)  # before parsing them all
    return json_response(
        VertexResponse(await _generate_all(request, list(map(_vertex_body, instances))))
    )


async def kserve_infer(request: web.Request) -> web.Response:
    body = await read_json(request, KserveRequest)
    if len(body.outputs) != len(body.inputs):
        raise invalid("outputs", "must have one entry for each of `inputs`")
    try:
        prompts = [bytes(tensor.data).decode() for tensor in body.inputs]
    except UnicodeDecodeError:
        raise invalid("inputs", "must hold UTF-8 in `data`") from None
    texts = await _generate_all(
        request, [GenerateRequest(text, body.parameters) for text in prompts]
    )
    outputs = [
        KserveOutput(output.name, [1, len(data)], "BYTES", list(data))
        for output, data in zip(body.outputs, map(str.encode, texts), strict=True)
    ]
    return json_response(KserveResponse(body.id, outputs))


async def kserve_server(request: web.Request) -> web.Response:
    return json_response({"name": "tgi-py", "version": __version__, "extensions": []})


async def kserve_model(request: web.Request) -> web.Response:
    name, version = request.match_info["model"], request.match_info["version"]
    return json_response({"name": name, "version": version, "platform": "tgi-py"})


async def kserve_live(request: web.Request) -> web.Response:
    return json_response({"live": True})


async def kserve_ready(request: web.Request) -> web.Response:
    ready = engine_of(request).healthy
    return json_response({"live": ready, "ready": ready}, status=200 if ready else 503)


def _vertex_body(instance: dict[str, Any]) -> GenerateRequest | ChatRequest:
    if "messages" in instance:
        return convert(instance, ChatRequest)
    body = convert(instance, GenerateRequest)
    if body.parameters and body.parameters.do_sample is None:
        body.parameters = replace(body.parameters, do_sample=True)  # as TGI does on this route
    return body


def _num_sequences(body: GenerateRequest | ChatRequest) -> int:
    if isinstance(body, ChatRequest):
        return body.n or 1
    return (body.parameters.best_of if body.parameters else None) or 1


async def _generate_all(
    request: web.Request, bodies: list[GenerateRequest | ChatRequest]
) -> list[str]:
    """Runs the requests concurrently. The first error cancels the others."""
    check_num_sequences(sum(map(_num_sequences, bodies)), engine_of(request).settings)
    return await gather_or_cancel(_generate_one(request, body) for body in bodies)


async def _generate_one(request: web.Request, body: GenerateRequest | ChatRequest) -> str:
    if isinstance(body, ChatRequest):
        with open_context(request, "chat_completions") as context:
            completion = await (await chat.start(context, body)).response()
            return completion.choices[0].message.content or ""
    with open_context(request, "generate") as context:
        return (await (await generate.start(context, body, stream=False)).response()).generated_text
