"""Every API on a quantised GGUF file, against transformers on the file's values."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoTokenizer

from tests.front.api.test_grpc import channel_to, pb, stubs  # noqa: F401
from tests.support.adapters import make_adapter
from tests.support.gguf_files import with_values_of, write
from tests.support.server import serve

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CHAT, LENGTH = [{"role": "user", "content": "Hello there"}], 6


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_api_gives_the_greedy_text(llama, tmp_path, stubs, pb, shards):  # noqa: F811
    file = write(tmp_path / "a.gguf", llama.metadata, llama.tensors, lambda _: Type.Q8_0)
    base = with_values_of(llama.model, llama.file, file)
    adapted = make_adapter(tmp_path / "adapter", base)
    tokenizer = AutoTokenizer.from_pretrained(llama.folder)
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])

    def greedy(model):
        tokens = model.generate(input_ids=ids, max_new_tokens=LENGTH, do_sample=False)
        return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)

    text, adapted_text = greedy(base), greedy(adapted)
    assert text and adapted_text != text

    flags = ["--device", "cpu", "--kernels", "reference", "--dtype", "float32"]
    flags += ["--num-shard", shards, "--lora-adapters", f"tuned={tmp_path / 'adapter'}"]
    with serve(file, *flags, grpc=True) as server:

        def post(path, **body):
            reply = server.post(path, body)
            assert reply.status == 200, reply.text
            return reply.json

        limit, fields = {"max_new_tokens": LENGTH}, {"max_tokens": LENGTH, "temperature": 0}
        assert post("/generate", inputs=prompt, parameters=limit)["generated_text"] == text
        assert post("/v1/completions", prompt=prompt, **fields)["choices"][0]["text"] == text
        for model, expected in (("tgi", text), ("tuned", adapted_text)):
            reply = post("/v1/chat/completions", model=model, messages=CHAT, **fields)
            assert reply["choices"][0]["message"]["content"] == expected
        reply = post("/v1/messages", model="tgi", messages=CHAT, **fields)
        assert reply["content"][0]["text"] == text
        reply = post("/v1/responses", input=CHAT, max_output_tokens=LENGTH, temperature=0)
        assert reply["output"][0]["content"][0]["text"] == text
        with channel_to(server) as channel:
            request = pb.GenerateRequest(inputs=prompt, parameters=limit)
            assert stubs.TextGenerationStub(channel).Generate(request).generated_text == text
