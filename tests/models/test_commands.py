"""The command lines that people bring, through the real server on small weights."""

import pytest

from tests.models.test_published import gpt_oss_in_mxfp4, upload
from tests.support.server import Command, serve
from tests.support.tiny import oracle_logprobs

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.mark.parametrize(
    "flags", [("--quantize", "bitsandbytes-nf4"), ("--quantize", "eetq", "--num-shard", 2)]
)
def test_a_quantised_or_sharded_model_answers(smollm, flags):
    with serve(smollm, "--device", "cpu", *flags) as server:
        reply = server.post("/v1/chat/completions", QUESTION | {"max_tokens": 12, "temperature": 0})
        assert "Paris" in reply.json["choices"][0]["message"]["content"]
        assert f"quantised as {flags[1]}" in server.log


def test_an_encoder_decoder_answers_through_transformers(flan_t5):
    parameters = {"max_new_tokens": 12, "details": True, "decoder_input_details": True}
    body = {"inputs": "Translate to German: The house is old.", "parameters": parameters}
    with serve(flan_t5, "--device", "cpu") as server:
        reply = server.post("/generate", body).json
        assert "through transformers: slower" in server.log
    assert reply["generated_text"].strip().startswith("Das Haus ist ")
    assert reply["details"]["finish_reason"] == "eos_token"
    assert {token["logprob"] for token in reply["details"]["prefill"]} == {None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Qwen3.6-NVFP4", ()),
        ("Gemma-4-E2B", ()),
        ("gpt-oss", ()),
        ("Kimi-K2.5", ("--num-shard", 2)),
        ("Nemotron-3-NVFP4", ("--num-shard", 2)),
        ("Llama-4-FP8", ()),
    ],
)
def test_a_published_form_passes_doctor_and_is_served(tiny, tmp_path, name, flags):
    is_mxfp4 = name == "gpt-oss"
    folder, oracle = gpt_oss_in_mxfp4(tiny, tmp_path) if is_mxfp4 else upload(tiny, tmp_path, name)
    with Command("doctor", folder, *flags) as doctor:
        assert doctor.wait() == 0
    print(doctor.log)
    parameters = {"max_new_tokens": 4, "details": True, "decoder_input_details": True}
    body = {"inputs": "Once upon a time there was a model", "parameters": parameters}
    with serve(folder, "--device", "cpu", *flags) as server:
        details = server.post("/generate", body).json["details"]
        assert server.post("/v1/chat/completions", QUESTION | {"max_tokens": 2}).status == 200
    print(server.log)
    assert "through transformers" not in server.log
    tokens = details["prefill"] + details["tokens"]
    ids = [token["id"] for token in tokens]
    expected = oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]].tolist()
    # The default KV cache has 16 bits.
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(expected, abs=0.02)
