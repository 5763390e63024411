"""No body on any route of a language model gets a 500, a broken stream, or an error in the log."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.fuzz import requests
from tests.fuzz.server import FuzzedServer
from tests.support.notations import tokenizer_files, trl_template

_SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"type": "string"}, {"enum": [1]}]}}}
_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
_USER = {"role": "user", "content": "Hi"}
_RICH_EXAMPLES = {
    "/v1/chat/completions": {
        "messages": [
            _USER,
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
    "/v1/messages": {
        "messages": [
            _USER,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA, "strict": True}],
        "max_tokens": 4,
    },
    "/v1/responses": {
        "input": [
            _USER,
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": _SCHEMA}],
    },
    "/generate": {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": _SCHEMA}}},
}


def seeds():
    routes = requests.ROUTES.items()
    examples = [(path, each) for path, route in routes for each in requests.examples_of(route)]
    return [requests.join(*each) for each in (*examples, *_RICH_EXAMPLES.items())]


mutate = requests.mutate


def check(data):
    _SERVER.check(*requests.split(data))


def _write_model(folder):
    """A Llama of zeros with Qwen3's template. It needs no torch."""
    for name, data in tokenizer_files(trl_template("qwen3")).items():
        (folder / name).write_bytes(data)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 320, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    layer = "model.layers.0"
    shapes = {"model.embed_tokens": (320, 32), "model.norm": (32,)}
    shapes |= {f"{layer}.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": np.zeros(shape, "f2") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


_SERVER = FuzzedServer(_write_model)
close = _SERVER.close
