"""The command lines that people bring, through the real server on small real weights."""

import pytest

from tests.support.server import serve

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
