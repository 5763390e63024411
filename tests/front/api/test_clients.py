"""Hugging Face's, LangChain's and LoRAX's clients, unmodified."""

import json
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, ValidationError

from tests.front.api.scripts import SCRIPTS
from tests.support.server import ROOT

OLD_PYTHON = ROOT / ".tools" / "clients" / "bin" / "python"
PROMPT = "The capital of France is"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def generated(server, **parameters):
    asked = {"inputs": PROMPT, "parameters": {"max_new_tokens": 4, **parameters}}
    return server.post("/generate", asked).json["generated_text"]


@pytest.fixture(scope="module")
def expected(real):
    reply = real.post("/v1/chat/completions", {"messages": CHAT, "max_tokens": 9, "temperature": 0})
    text = generated(real)
    return {"whole": text, "stream": text, "chat": reply.json["choices"][0]["message"]["content"]}


@pytest.fixture(scope="module")
def old(request, real, adapters):
    if not OLD_PYTHON.exists():
        pytest.skip("the old clients are not installed: run `make clients`")
    urls = [real.url, request.getfixturevalue("lorax").url]
    script = Path(__file__).with_name("old_clients.py")
    done = subprocess.run([OLD_PYTHON, script, *urls, adapters / "first"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_inference_client(real, expected):
    client = InferenceClient(real.url)
    whole = client.text_generation(PROMPT, max_new_tokens=4, details=True)
    assert whole.generated_text == PROMPT + expected["whole"]
    assert (
        "".join(client.text_generation(PROMPT, max_new_tokens=4, stream=True)) == expected["stream"]
    )
    asked = {"max_tokens": 9, "temperature": 0}
    assert client.chat_completion(CHAT, **asked).choices[0].message.content == expected["chat"]
    chunks = client.chat_completion(CHAT, **asked, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected["chat"]

    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    shaped = client.chat_completion(CHAT, response_format=shape, temperature=0)
    assert json.loads(shaped.choices[0].message.content) == {"a": 1}
    with pytest.raises(ValidationError, match="top_p"):
        client.text_generation(PROMPT, top_p=2, stream=True)
    with pytest.raises(HfHubHTTPError, match="top_p"):
        client.chat_completion(CHAT, top_p=2)


def test_inference_client_streams_line_separators(faked):
    client = InferenceClient(faked.url)
    events = list(client.text_generation("Say separator", details=True, stream=True))
    assert events[-1].generated_text.endswith(SCRIPTS["separator"])


def test_text_generation(old, expected):
    assert old["text-generation"] == expected | {"others": 1, "refusal": "ValidationError"}


def test_old_inference_client(old, expected):
    assert old["huggingface_hub"] == expected


def test_langchain(old, expected):
    assert old["langchain"] == {"whole": expected["whole"], "stream": expected["stream"]}


def test_lorax_client(old, real, expected):
    adapted = generated(real, adapter_id="first")
    assert adapted != expected["whole"]
    assert old["lorax"] == {
        **{"whole": expected["whole"], "stream": expected["stream"], "alternatives": 2},
        **{"adapted": adapted, "adapted stream": adapted, "merged": 4},
        **{"shaped": {"a": 1}, "refusal": "GenerationError"},
    }
