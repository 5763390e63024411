"""Real templates through one server, each as the template that an adapter was saved with."""

import json
from enum import Enum
from pathlib import Path

import numpy as np
import pydantic
import pytest
from safetensors.numpy import save_file

from tests.front.api.chat_client import answer, calls_of
from tests.front.api.scripts import ask
from tests.support.notations import trl_template
from tests.support.scripted import cue, serve_scripted

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}}
FUNCTION = {"name": "count", "description": "Counts", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
SCRIPTS = {
    "tagged": [
        *("<tool_call>", "\n<function=count>\n<parameter=n>\n7\n</parameter>\n</function>\n"),
        *("</tool_call>", "<|im_end|>", " and more"),
    ],
    "bye": ["Bye", "<|im_end|>", " and more"],
    "channel": ["<|channel|>", "final json", "<|message|>", "{}", " | ", "rest"],
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
}
SPECIAL = ["<|im_end|>", "<|channel|>", "<|message|>", *SCRIPTS["lfm2"]]
TEMPLATES = {
    **{name: trl_template(name) for name in ("llama3_1", "lfm2", "qwen3_8", "qwen3_vl")},
    **{
        name: trl_template(template) + "{{ '" + cue(name) + "' if cued }}"
        for name, template in [("tagged", "qwen3_coder"), ("bye", "qwen2_5"), ("channel", "gptoss")]
    },
}
CUED = {"extra_body": {"chat_template_kwargs": {"cued": True}}}


def write_adapter(folder, template):
    """An adapter that changes no weight."""
    folder.mkdir()
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {f"{module}.lora_A.weight": (1, 64), f"{module}.lora_B.weight": (64, 1)}
    tensors = {name: np.zeros(shape, "f") for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<|im_end|>"}')
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")
    named = ",".join(f"{name}={write_adapter(root / name, t)}" for name, t in TEMPLATES.items())
    flags = ["--lora-adapters", named]
    with serve_scripted(root, SCRIPTS, *flags, special=SPECIAL) as server:
        yield server


def prompt_of(server, model, messages, **fields):
    """The prompt's text, once a chat and `/chat_tokenize` are seen to agree on its tokens."""
    asked = {"model": model, "messages": messages, "max_tokens": 1, **fields}
    rendered = server.post("/chat_tokenize", asked).json
    usage = server.post("/v1/chat/completions", asked).json["usage"]
    assert usage["prompt_tokens"] == len(rendered["tokenize_response"])
    return rendered["templated_text"]


def two_calls(arguments=json.dumps):
    calls = [
        {"id": f"id{n}", "function": {"name": "count", "arguments": arguments({"n": n})}}
        for n in (11, 22)
    ]
    return [
        *ask("a number"),
        {"role": "assistant", "content": "", "reasoning_content": "Easy", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "id11", "content": "eleven"},
        {"role": "tool", "tool_call_id": "id22", "content": "twenty-two"},
    ]


def test_an_adapter_calls_in_its_own_notation(server):
    choice = answer(server, "it", model="tagged", tools=TOOLS, **CUED)
    assert calls_of(choice) == [{"name": "count", "arguments": {"n": 7}}]
    assert not calls_of(answer(server, "tagged", tools=TOOLS))


def test_an_adapter_stops_at_its_own_end_token(server):
    assert answer(server, "it", model="bye", **CUED).message.content == "Bye"
    assert answer(server, "bye").message.content == "Bye and more"


def test_tokens_are_counted_with_the_adapters_template(server):
    text = prompt_of(server, "llama3_1", ask("it"))
    messages = server.post(
        "/v1/messages/count_tokens", {"model": "llama3_1", "messages": ask("it")}
    )
    responses = server.post("/v1/responses/input_tokens", {"model": "llama3_1", "input": "Say it"})
    assert messages.json["input_tokens"] == responses.json["input_tokens"] == len(text)


def test_the_prompt_is_that_of_transformers(server):
    from transformers.utils.chat_template_utils import render_jinja_template

    kwargs = {"preserve_thinking": True}
    [expected], _ = render_jinja_template(
        [two_calls(dict)],
        tools=TOOLS,
        chat_template=TEMPLATES["qwen3_8"],
        add_generation_prompt=True,
        reasoning_effort="low",
        **kwargs,
    )
    fields = {"tools": TOOLS, "reasoning_effort": "low", "chat_template_kwargs": kwargs}
    assert "Easy" in expected
    assert prompt_of(server, "qwen3_8", two_calls(), **fields) == expected


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("llama3_1", ['{"n": 11}', "eleven", '{"n": 22}', "twenty-two"]),
        ("lfm2", ["[count(n=11), count(n=22)]", "eleven", "twenty-two"]),
    ],
)
def test_two_past_calls_reach_a_template_that_cannot_write_them(server, model, words):
    text = prompt_of(server, model, two_calls(), tools=TOOLS)
    assert sorted(words, key=text.index) == words


@pytest.mark.parametrize(
    ("model", "joined"), [("tgi", "First\nSecond"), ("qwen3_vl", "FirstSecond")]
)
def test_parts_go_to_a_template_that_takes_them(server, model, joined):
    parts = [{"type": "text", "text": text} for text in ("First", "Second")]
    assert joined in prompt_of(server, model, [{"role": "user", "content": parts}])


def test_a_refusal_and_an_empty_reply_are_taken_back(server):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never"}]}
    empty = {"role": "assistant", "content": None, "tool_calls": None}
    assert "Never" in prompt_of(server, "tgi", [*ask("a"), refused, *ask("b"), empty, *ask("c")])


def test_a_channels_header_is_neither_text_nor_a_stop(server):
    assert answer(server, "it", model="channel", stop="|", **CUED).message.content == "{} "


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("pattern", {"type": "string", "pattern": "^(?!x)"}),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"not": {"const": 1}}),
        (None, {"type": "string", "format": "url"}),
    ],
)
def test_an_unused_tool_with_a_keyword_that_cannot_be_enforced(server, keyword, schema):
    odd = {"name": "odd", "parameters": {"type": "object", "properties": {"a": schema}}}
    asked = {"model": "tagged", "messages": ask("it"), "tools": [*TOOLS, {"function": odd}]}
    asked |= CUED["extra_body"]
    assert server.post("/v1/chat/completions", asked).json["choices"][0]["message"]["tool_calls"]
    odd["strict"] = True
    reply = server.post("/v1/chat/completions", asked)
    assert reply.status == (422 if keyword else 200)
    assert not keyword or ("'odd'" in reply.text and f"`{keyword}`" in reply.text)


@pytest.mark.parametrize("model", ["tgi", "tagged"])
def test_pydantics_types_are_served(server, model):
    class Arguments(pydantic.BaseModel):
        path: Path
        id: pydantic.UUID4
        data: bytes
        secret: pydantic.SecretStr
        tags: set[str]
        counts: dict[Enum("Colour", {"red": "red"}), int]

    parameters = Arguments.model_json_schema()
    parameters["properties"]["either"] = {"oneOf": [{"type": "string"}, {"type": "integer"}]}
    tools = [{"function": {"name": "save", "parameters": parameters}}]
    assert "secret" in prompt_of(server, model, ask("it"), tools=tools)
