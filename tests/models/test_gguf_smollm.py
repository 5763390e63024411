"""SmolLM2, as llama.cpp converts and quantises it, against the original and through a server."""

import os
from operator import attrgetter
from pathlib import Path

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from tests.front.text.test_gguf import assert_tokenizes_like, original_of
from tests.models.compare import TOLERANCE, distance, serve
from tests.support import llama_cpp, server
from tests.support.gguf_files import llama_on
from tests.support.loading import prepare_load
from tgi_py.weights.checkpoint import open_checkpoint

pytestmark = [pytest.mark.slow, llama_cpp.needs_llama_cpp]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def file(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "SmolLM2.gguf"
    return llama_cpp.quantize(llama_cpp.convert(smollm, path, "bf16"), "Q4_K_M")


def assert_matches_transformers(original, file):
    load, tokenizer = prepare_load(file)
    assert_tokenizes_like(tokenizer, original_of(original))
    oracle = llama_on(file, AutoConfig.from_pretrained(original))
    with open_checkpoint(load.checkpoint) as checkpoint:
        assert len(checkpoint.names) == len(gguf.GGUFReader(file).tensors)
        for name in checkpoint.names:
            assert torch.equal(checkpoint.read(name), attrgetter(name)(oracle)), name
    prompts = [tokenizer.encode("The capital of France is Paris, and of Italy")]
    assert distance(oracle, prompts, serve(file, prompts, 1)) < TOLERANCE


def test_tensors_token_ids_and_logprobs(smollm, file):
    assert_matches_transformers(smollm, file)


@pytest.mark.skipif("SMOLLM2_1_7B_GGUF" not in os.environ, reason="SMOLLM2_1_7B_GGUF is not set")
def test_those_of_the_model_that_is_wide_enough_for_k_quants():
    """Its file takes minutes to make, so this is given one that the benchmarks use."""
    repo = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    original = snapshot_download(repo, allow_patterns="*.json")
    assert_matches_transformers(Path(original), Path(os.environ["SMOLLM2_1_7B_GGUF"]))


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
