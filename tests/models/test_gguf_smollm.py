"""SmolLM2, as llama.cpp converts and quantises it, against the original and through a server."""

import gguf
import numpy as np
import pytest
import torch

from tests.front.text.test_gguf import assert_tokenizes_like, original_of
from tests.models.compare import TOLERANCE, distance, serve
from tests.support import llama_cpp, server
from tests.support.gguf_files import stored_values
from tests.support.loading import prepare_load
from tests.support.tiny import load_oracle
from tgi_py.weights.checkpoint import open_checkpoint

pytestmark = [pytest.mark.slow, llama_cpp.needs_llama_cpp]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def file(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "SmolLM2.gguf"
    return llama_cpp.quantize(llama_cpp.convert(smollm, path, "bf16"), "Q4_K_M")


def test_tensors_token_ids_and_logprobs(smollm, file):
    load, tokenizer = prepare_load(file)
    assert_tokenizes_like(tokenizer, original_of(smollm))
    oracle, stored = load_oracle(smollm), stored_values(file)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    with open_checkpoint(load.checkpoint) as checkpoint:
        assert len(checkpoint.names) == len(stored)
        for name, weight in oracle.named_parameters():
            values = np.array(stored[names.get_name(name, (".weight",))][1])
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, 32, 2, 576).swapaxes(1, 2).reshape(values.shape)
            weight.data = torch.from_numpy(values)
            assert torch.equal(checkpoint.read(name), weight.data), name
    prompts = [tokenizer.encode("The capital of France is Paris, and the capital of Italy is")]
    assert distance(oracle, prompts, serve(file, prompts, 2)) < TOLERANCE


def test_two_shards_answer_a_chat_and_follow_a_schema(file):
    chat = {"messages": QUESTION, "max_tokens": 40, "temperature": 0}
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
    schema |= {"required": ["city"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    with server.serve(file, "--device", "cpu", "--num-shard", 2) as running:
        (choice,) = running.post("/v1/chat/completions", chat).json["choices"]
        assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"
        reply = running.post("/v1/chat/completions", chat | {"response_format": wanted})
        assert '"Paris"' in reply.json["choices"][0]["message"]["content"]
        reply = running.post("/v1/messages", chat | {"model": "tgi"})
        assert "Paris" in reply.json["content"][0]["text"]
        reply = running.post("/v1/responses", {"input": QUESTION, "temperature": 0})
        assert "Paris" in reply.json["output"][0]["content"][0]["text"]
