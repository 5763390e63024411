"""grpcio's client, with stubs made from proto/."""

import importlib
import json
import subprocess
import sys
from contextlib import contextmanager

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.front.api.scripts import ask
from tests.support import agent_model
from tests.support.server import ROOT, wait_for

KEY = [("authorization", "Bearer the-api-secret")]
PROMPT = "The capital of France is"
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    out = tmp_path_factory.mktemp("stubs")
    outputs = [f"--python_out={out}", f"--grpc_python_out={out}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    subprocess.run([*protoc, *outputs, "public.proto"], check=True)
    # Another test may have put the server's own copy of these messages in the default pool.
    module = out / "public_pb2.py"
    module.write_text(module.read_text().replace("pool.Default()", "pool.DescriptorPool()"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(out)
        return importlib.import_module("public_pb2_grpc")


@pytest.fixture(scope="module")
def pb(stubs):
    return sys.modules["public_pb2"]


def channel_to(server):
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)])


@pytest.fixture
def client(real, stubs):
    with channel_to(real) as channel:
        yield stubs.TextGenerationStub(channel)


@pytest.fixture
def slow(guarded, stubs):
    with channel_to(guarded) as channel:
        yield stubs.TextGenerationStub(channel)


@contextmanager
def fails(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code
    assert words in caught.value.details()


@pytest.mark.parametrize("model", ["", "first"])
def test_generate_agrees_with_http(real, client, pb, model):
    parameters = {"max_new_tokens": 4, "temperature": 0.9, "seed": 2**64 - 1}
    parameters["return_k_alternatives"] = 2
    over_http = parameters | {"details": True, "adapter_id": model}
    expected = real.post("/generate", {"inputs": PROMPT, "parameters": over_http}).json
    request = pb.GenerateRequest(inputs=PROMPT, parameters=parameters, model=model)
    whole = client.Generate(request)
    assert whole.generated_text == expected["generated_text"]
    assert list(whole.details.tokens) == [pb.Token(**t) for t in expected["details"]["tokens"]]
    events = list(client.GenerateStream(request))
    assert [event.token for event in events] == list(whole.details.tokens)
    assert [event.HasField("details") for event in events] == [False] * 3 + [True]
    assert (events[-1].generated_text, events[-1].details.seed) == (whole.generated_text, 2**64 - 1)


def test_chat_agrees_with_http(real, client, pb):
    asked = {"messages": ask("hello"), "max_tokens": 4, "temperature": 0, "logprobs": True}
    bias = {19556: -100}
    [expected] = real.post("/v1/chat/completions", asked | {"logit_bias": bias}).json["choices"]
    request = pb.ChatRequest(**asked, logit_bias=bias)
    whole = client.Chat(request)
    assert whole.choices[0].message.content == expected["message"]["content"]
    assert len(whole.choices[0].logprobs.content) == len(expected["logprobs"]["content"])
    *chunks, last = client.ChatStream(request)
    assert "".join(c.choices[0].delta.content for c in chunks) == expected["message"]["content"]
    assert last.usage.total_tokens == whole.usage.total_tokens > 4


def test_tools_and_grammars(client, pb):
    schema = json.dumps({"type": "object", "properties": {"on": {"const": 1}}, "required": ["on"]})
    tools = [pb.Tool(name="light", parameters=schema)]
    request = pb.ChatRequest(messages=ask("on"), tools=tools, tool_choice="light", temperature=0)
    reply = client.Chat(request)
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("light", '{"on": 1}')
    shaped = {"grammar": {"type": "json", "value": schema}}
    text = client.Generate(pb.GenerateRequest(inputs="JSON:", parameters=shaped)).generated_text
    assert json.loads(text) == {"on": 1}


@pytest.fixture
def ask_agent(agent, stubs, pb):
    """Gives the whole reply, once the stream is seen to join up to the same."""
    tools = [pb.Tool(name="get_weather", parameters=json.dumps(agent_model.CITY), strict=True)]
    key = [("authorization", "Bearer secret")]

    def said(messages):
        calls = [call.function for message in messages for call in message.tool_calls]
        return (
            "".join(message.reasoning_content for message in messages),
            "".join(message.content for message in messages),
            "".join(call.name + call.arguments for call in calls),
        )

    def chat(messages, tools=tools, **fields):
        request = pb.ChatRequest(messages=messages, tools=tools, **fields)
        whole = client.Chat(request, metadata=key)
        *chunks, last = client.ChatStream(request, metadata=key)
        assert said([each.choices[0].delta for each in chunks]) == said([whole.choices[0].message])
        assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
        assert last.usage.completion_tokens_details == whole.usage.completion_tokens_details
        return whole

    with channel_to(agent) as channel:
        client = stubs.TextGenerationStub(channel)
        yield chat


def test_a_tool_loop_with_reasoning(ask_agent, pb):
    first = ask_agent(ask("think"))
    said, [call] = first.choices[0].message, first.choices[0].message.tool_calls
    assert (said.reasoning_content, said.content) == (agent_model.THOUGHT, agent_model.PROSE)
    assert json.loads(call.function.arguments) == agent_model.ARGUMENTS
    assert first.usage.completion_tokens_details.reasoning_tokens == len(agent_model.THINKING)

    result = pb.Message(role="tool", tool_call_id=call.id, content=agent_model.RESULT)
    second = ask_agent([*ask("think"), said, result])
    assert second.choices[0].message.content == agent_model.ANSWER
    said.ClearField("reasoning_content")
    assert ask_agent([*ask("think"), said, result]).usage.prompt_tokens < second.usage.prompt_tokens
    result.content = ""
    assert ask_agent([*ask("think"), said, result]).choices[0].finish_reason == "tool_calls"


def test_the_fields_that_steer_reasoning_and_tools(ask_agent, pb):
    def reasoning(**fields):
        return ask_agent(ask("think"), **fields).choices[0].message.reasoning_content

    def prompt_tokens(**fields):
        return ask_agent(ask("answer"), **fields).usage.prompt_tokens

    assert reasoning(thinking_token_budget=1) == "I need"
    assert reasoning(thinking_token_budget=0) == reasoning(include_reasoning=False) == ""
    without_thinking = prompt_tokens(chat_template_kwargs='{"enable_thinking": false}')
    assert without_thinking == prompt_tokens(reasoning_effort="none") > prompt_tokens()
    assert prompt_tokens(tool_prompt="Be brief.") > prompt_tokens()
    with fails(Code.INVALID_ARGUMENT, "chat_template_kwargs"):
        prompt_tokens(chat_template_kwargs="[]")
    unique = json.dumps({"properties": {"a": {"type": "array", "uniqueItems": True}}})
    with fails(Code.INVALID_ARGUMENT, "uniqueItems"):
        prompt_tokens(tools=[pb.Tool(name="f", parameters=unique, strict=True)])


def test_the_requests_id_is_echoed_and_logged(real, client, pb):
    request = pb.ChatRequest(messages=ask("hello"), max_tokens=1, model="first")
    reply, call = client.Chat.with_call(request, metadata=[("x-request-id", "order-9")])
    assert ("x-request-id", "order-9") in call.initial_metadata()
    wait_for(lambda: f"request_id=order-9 adapter=first reply_id={reply.id}" in real.log)


def test_tokenize_and_info(client, pb, tokenizer):
    tokens = client.Tokenize(pb.TokenizeRequest(inputs=PROMPT)).tokens
    assert [token.id for token in tokens] == tokenizer.encode(PROMPT).ids
    assert client.Info(pb.InfoRequest()).max_total_tokens == 1024


def test_health_and_reflection_need_no_key(guarded):
    with channel_to(guarded) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        for name in ("", "tgi.v1.TextGeneration"):
            status = health.Check(health_pb2.HealthCheckRequest(service=name)).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "tgi.v1.TextGeneration" in database.get_services()
        service = descriptor_pool.DescriptorPool(database).FindServiceByName(
            "tgi.v1.TextGeneration"
        )
        assert "ChatStream" in service.methods_by_name


def test_refusals_have_their_status(slow, guarded, pb):
    def generate(metadata=KEY, inputs="Hi", model="", **parameters):
        request = pb.GenerateRequest(inputs=inputs, model=model, parameters=parameters)
        return slow.Generate(request, metadata=metadata)

    with fails(Code.UNAUTHENTICATED):
        generate([("authorization", "Bearer wrong")])
    with fails(Code.UNAUTHENTICATED):
        slow.Tokenize(pb.TokenizeRequest(inputs="Hi"))
    for field in ("temperature", "top_p", "repetition_penalty", "presence_penalty"):
        with fails(Code.INVALID_ARGUMENT, field):
            generate(**{field: float("nan")})
    with fails(Code.FAILED_PRECONDITION, "absent"):
        generate(model="absent")
    with fails(Code.FAILED_PRECONDITION, "absent"):  # whatever --strict-model-name says
        slow.Chat(pb.ChatRequest(messages=ask("hi"), model="absent"), metadata=KEY)
    with fails(Code.RESOURCE_EXHAUSTED, "--payload-limit"):
        generate(inputs="a" * 60_000)
    with channel_to(guarded) as channel, fails(Code.INVALID_ARGUMENT):
        channel.unary_unary("/tgi.v1.TextGeneration/Generate")(b"\xff\xff", metadata=KEY)
    assert "Traceback" not in guarded.log


def test_deadlines_and_cancellation_stop_the_work(slow, guarded, pb):
    def wait_until_idle():
        wait_for(lambda: guarded.metrics()["tgi_kv_cache_usage"] == 0)

    endless = pb.GenerateRequest(inputs="Hi")
    with fails(Code.DEADLINE_EXCEEDED):
        slow.Generate(endless, timeout=0.3, metadata=KEY)
    wait_until_idle()
    streams = [slow.GenerateStream(endless, metadata=KEY) for _ in range(2)]
    wait_for(lambda: guarded.num_in_scheduler() == 2)
    with fails(Code.RESOURCE_EXHAUSTED, "overloaded"):
        slow.Generate(endless, metadata=KEY)
    for stream in streams:
        stream.cancel()
    wait_until_idle()
    assert "Traceback" not in guarded.log


def test_embed(embedder, stubs, pb):
    expected = embedder.post("/v1/embeddings", {"input": ["a", "b"], "dimensions": 4}).json
    with channel_to(embedder) as channel:
        client = stubs.TextGenerationStub(channel)
        reply = client.Embed(pb.EmbedRequest(input=["a", "b"], dimensions=4))
        with pytest.raises(grpc.RpcError, match="at most 256 tokens"):
            client.Embed(pb.EmbedRequest(input=["a " * 300]))
        cut = client.Embed(pb.EmbedRequest(input=["a " * 300], options={"truncate": True}))
    assert [list(each.embedding) for each in reply.data] == [
        each["embedding"] for each in expected["data"]
    ]
    assert cut.usage.prompt_tokens == 256


def test_rerank_and_classify(reranker, stubs, pb):
    with channel_to(reranker) as channel:
        client = stubs.TextGenerationStub(channel)
        ranked = client.Rerank(pb.RerankRequest(query="sky", documents=["A cat.", "The sky."]))
        labelled = client.Classify(
            pb.ClassifyRequest(inputs=[{"text": "sky", "text_pair": "The sky."}])
        )
    assert [each.index for each in ranked.results] == [1, 0]
    assert labelled.results[0].predictions[0].score == ranked.results[0].relevance_score
