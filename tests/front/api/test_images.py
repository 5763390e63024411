"""Images through each dialect and its own client, on a tiny model whose answer depends on them."""

import base64
import json

import anthropic
import grpc
import openai
import pytest
from aiohttp import web
from huggingface_hub import InferenceClient

from tests.support.images import data_url, file_of, image_part, picture, text_part
from tests.support.loopback import serve_app
from tests.support.server import Command, serve
from tests.support.tiny_vision import IMAGE_TOKEN_ID, make_tiny_vision
from tests.support.vision_tokenizer import image_marker, write_vision_tokenizer
from tgi_py import LLM
from tgi_py.errors import InvalidRequest
from tgi_py.front.api.grpc import public_pb2 as pb

CHAT = "/v1/chat/completions"
PICTURES = [picture(40, 24, seed) for seed in range(2)]
FILES = list(map(file_of, PICTURES))
URLS = list(map(data_url, FILES))
GREEDY = {"temperature": 0, "max_tokens": 12}


def ask(first, second):
    return [{"role": "user", "content": [first, text_part("or"), second]}]


MESSAGES = ask(*map(image_part, URLS))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, _ = make_tiny_vision(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")
    write_vision_tokenizer(folder, "qwen2_5_vl")
    return folder


@pytest.fixture(scope="module")
def photos():
    """The URL of a mock that serves /0 and /1."""

    async def photo(request):
        return web.Response(body=FILES[int(request.match_info["index"])])

    app = web.Application()
    app.router.add_get("/{index}", photo)
    with serve_app(app) as (url,):
        yield url


@pytest.fixture(scope="module")
def server(model):
    flags = ["--kernels", "reference", "--max-batch-size", 4, "--allow-images-from", "127.0.0.1"]
    with serve(model, *flags, grpc=True) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def expected(client):
    """The answer to `MESSAGES`, and the length of its prompt."""
    reply, swapped = (
        client.chat.completions.create(model="m", messages=messages, **GREEDY)
        for messages in (MESSAGES, ask(*map(image_part, URLS[::-1])))
    )
    assert reply.choices[0].message.content != swapped.choices[0].message.content
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def test_openais_chat_with_urls_and_streamed(client, photos, expected):
    low = {"type": "image_url", "image_url": {"url": f"{photos}/0", "detail": "low"}}
    messages = ask(low, {"type": "image_url", "image_url": f"{photos}/1"})
    chunks = client.chat.completions.create(model="m", messages=messages, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[0]


def test_responses_and_their_stored_images(client, photos, expected):
    options = {"model": "m", "temperature": 0, "max_output_tokens": 12}
    first, second = ({"type": "input_image", "image_url": url} for url in (f"{photos}/0", URLS[1]))
    items = [{"role": "user", "content": [first, {"type": "input_text", "text": "or"}, second]}]
    response = client.responses.create(input=items, **options)
    assert (response.output_text, response.usage.input_tokens) == expected
    assert client.responses.input_tokens.count(model="m", input=items).input_tokens == expected[1]

    later = client.responses.create(input="Why?", previous_response_id=response.id, **options)
    history = [{"role": "assistant", "content": expected[0]}, {"role": "user", "content": "Why?"}]
    chat = client.chat.completions.create(model="m", messages=MESSAGES + history, **GREEDY)
    assert later.output_text == chat.choices[0].message.content
    assert later.usage.input_tokens == chat.usage.prompt_tokens


def test_anthropics_messages(server, photos, expected):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    data = base64.b64encode(FILES[0]).decode()
    sources = [{"type": "base64", "media_type": "image/png", "data": data}]
    sources.append({"type": "url", "url": f"{photos}/1"})
    messages = ask(*({"type": "image", "source": source} for source in sources))
    reply = client.messages.create(model="m", messages=messages, max_tokens=12, extra_body=GREEDY)
    assert reply.content[0].text == expected[0]
    assert client.messages.count_tokens(model="m", messages=messages).input_tokens == expected[1]


def test_a_tools_image_makes_one_prompt_in_every_dialect(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    question = {"role": "user", "content": "Look"}
    chat = [question, {"role": "assistant", "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "1", "content": [image_part(URLS[0])]})
    ids = server.post("/tokenize", {"messages": chat}).json["tokens"]
    assert ids.count(IMAGE_TOKEN_ID) == 15

    output = [{"type": "input_image", "image_url": URLS[0]}]
    items = [question, {"type": "function_call", "call_id": "1", "name": "look"}]
    items.append({"type": "function_call_output", "call_id": "1", "output": output})
    assert server.post("/v1/responses/input_tokens", {"input": items}).json["input_tokens"] == len(
        ids
    )

    image = {"type": "image", "source": {"type": "url", "url": URLS[0]}}
    use, result = {"type": "tool_use", "id": "1", "name": "look"}, {"type": "tool_result"}
    result |= {"tool_use_id": "1", "content": [image]}
    messages = [question, {"role": "assistant", "content": [use]}]
    messages.append({"role": "user", "content": [result]})
    counted = server.post("/v1/messages/count_tokens", {"messages": messages}).json
    assert counted == {"input_tokens": len(ids)}


def test_tgis_inputs(server, client, photos, expected):
    inputs = f"<|turn|>user\n![]({photos}/0)or![]({URLS[1]})</s><|turn|>assistant\n"
    hub = InferenceClient(base_url=server.url)
    assert hub.text_generation(inputs, max_new_tokens=12, return_full_text=False) == expected[0]
    assert hub.chat_completion(MESSAGES, **GREEDY).choices[0].message.content == expected[0]
    completion = client.completions.create(model="m", prompt=inputs, **GREEDY)
    assert (completion.choices[0].text, completion.usage.prompt_tokens) == expected

    ids = server.post("/tokenize", {"messages": MESSAGES}).json["tokens"]
    assert len(ids) == expected[1] and ids.count(IMAGE_TOKEN_ID) == 30
    assert [token["id"] for token in server.post("/tokenize", {"inputs": inputs}).json] == ids
    assert server.post("/tokenize", {"prompt": inputs}).json["tokens"] == ids
    rendered = server.post("/chat_tokenize", {"messages": MESSAGES}).json
    assert [token["id"] for token in rendered["tokenize_response"]] == ids


def test_truncation_drops_the_image_that_it_would_cut(server):
    def details(inputs, **parameters):
        parameters |= {"max_new_tokens": 4, "decoder_input_details": True}
        return server.post("/generate", {"inputs": inputs, "parameters": parameters}).json

    kept = f"or![]({URLS[1]})?"
    assert details(f"![]({URLS[0]}){kept}", truncate=30) == details(kept)


def test_langchain(server, expected):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    blocks = [
        {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": "image/png"}
        for data in FILES
    ]
    options = {"model": "m", "api_key": "none", **GREEDY}
    for chat in (
        ChatOpenAI(base_url=f"{server.url}/v1", **options),
        ChatOpenAI(base_url=f"{server.url}/v1", use_responses_api=True, **options),
        ChatAnthropic(base_url=server.url, **options),
    ):
        assert chat.invoke(ask(*blocks)).text == expected[0]


def test_grpc(server, expected):
    parts = [{"image": FILES[0]}, {"text": "or"}, {"image_url": URLS[1]}]
    address = f"127.0.0.1:{server.grpc_port}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:

        def call(method, request, reply):
            path = f"/tgi.v1.TextGeneration/{method}"
            return channel.unary_unary(path, type(request).SerializeToString, reply.FromString)(
                request
            )

        request = pb.ChatRequest(messages=[{"role": "user", "parts": parts}], **GREEDY)
        reply = call("Chat", request, pb.ChatResponse)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == expected
        assert call("Info", pb.InfoRequest(), pb.InfoResponse).supports_images
        request.messages[0].parts[0].image = FILES[0] + bytes(3_000_000)
        assert call("Chat", request, pb.ChatResponse).choices[0].message.content == expected[0]
        request.messages[0].content = "Both"
        with pytest.raises(grpc.RpcError, match="cannot be used together with `content`"):
            call("Chat", request, pb.ChatResponse)


def test_the_library_takes_pil_images_and_bytes(model, expected, tmp_path):
    forms = [
        ask({"type": "image", "image": PICTURES[0]}, {"type": "image", "url": URLS[1]}),
        ask({"type": "image_pil", "image_pil": PICTURES[0]}, {"type": "image", "image": FILES[1]}),
        ask({"type": "image_url", "image_url": {"url": FILES[0]}}, image_part(URLS[1])),
        ask({"type": "image", "image": b"nonsense"}, image_part(URLS[1])),
        ask({"type": "image", "image": tmp_path / "photo.png"}, image_part(URLS[1])),
    ]
    with LLM(model, kernels="reference", max_batch_size=4, mode="tgi") as llm:
        *replies, broken, path = llm.chat(forms, return_exceptions=True, **GREEDY)
        streamed = "".join(chunk.text for chunk in llm.stream(forms[0], **GREEDY))
    assert [reply.text for reply in replies] + [streamed] == [expected[0]] * 4
    assert isinstance(broken, InvalidRequest) and "is not a JPEG" in broken.message
    assert "must be a URL, a PIL image or a file's bytes" in path.message


@pytest.mark.slow
def test_batch(model, expected, tmp_path):
    messages = ask(image_part(FILES[0] + bytes(3_000_000)), image_part(URLS[1]))
    line = {"custom_id": "a", "url": CHAT, "body": {"messages": messages, **GREEDY}}
    (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
    words = ["batch", source, tmp_path / "out.jsonl", "--model-id", model]
    with Command(*words, "--kernels", "reference", "--mode", "tgi") as command:
        assert command.wait() == 0
    reply = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    assert reply["choices"][0]["message"]["content"] == expected[0]


def test_a_phones_photo_fits_in_a_body_only_if_the_model_sees(server, real, expected):
    body = {
        "messages": ask(image_part(FILES[0] + bytes(12_000_000)), image_part(URLS[1])),
        **GREEDY,
    }
    assert server.post(CHAT, body).json["choices"][0]["message"]["content"] == expected[0]
    assert server.get("/info").json["supports_images"]
    with real.open("POST", CHAT, b"", {"Content-Length": "2000001"}) as response:
        assert response.status == 413
    assert not real.get("/info").json["supports_images"]


def test_a_model_that_cannot_see(real):
    reply = real.post(CHAT, {"messages": MESSAGES})
    assert reply.status == 422
    assert "`messages[0].content[0]` is an image, but this model takes only text" in reply.text
    tokens = real.post("/tokenize", {"inputs": "![](a.png)"}).json
    assert "".join(token["text"] for token in tokens) == "![](a.png)"


def test_a_bad_image_fails_its_own_request(server, expected):
    for image, problem in [(FILES[0][:100], "is a damaged PNG file"), ("a.png", "must be an http")]:
        reply = server.post(CHAT, {"messages": ask(image_part(URLS[0]), image_part(image))})
        assert reply.status == 422 and f"`messages[0].content[2]` {problem}" in reply.text
    typed = [{"role": "user", "content": image_marker("qwen")}]
    assert IMAGE_TOKEN_ID not in server.post("/tokenize", {"messages": typed}).json["tokens"]
    reply = server.post(CHAT, {"messages": MESSAGES, **GREEDY}).json
    assert reply["choices"][0]["message"]["content"] == expected[0]
    assert "Traceback" not in server.log


def test_too_many_tokens_of_images_are_a_context_error(client):
    content = [image_part(picture(64, 64))] * 32
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])
    assert caught.value.code == "context_length_exceeded"
