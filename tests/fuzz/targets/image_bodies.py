"""As `bodies`, for a model that takes images. Half of the changes are to an image's own bytes."""

import base64
import re

from tests.fuzz import requests
from tests.fuzz.server import FuzzedServer
from tests.fuzz.targets import mutate_bytes
from tests.support.images import data_url, file_of, image_part, picture, text_part
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer

_BASE64_FILE = re.compile(rb"(?:[A-Za-z0-9+/]{4}){12,}(?:[A-Za-z0-9+/]{2,3}={1,2})?")


def _write_model(folder):
    make_tiny_vision(folder, "qwen2_5_vl")
    write_vision_tokenizer(folder, "qwen2_5_vl")
    return folder


_SERVER = FuzzedServer(_write_model, image_cache_bytes=2048)
close = _SERVER.close


def seeds():
    formats = ("PNG", "JPEG", "WEBP", "GIF")
    png, jpeg, webp, gif = (data_url(file_of(picture(6, 4), each)) for each in formats)
    source = {"type": "base64", "media_type": "image/webp", "data": webp.partition(",")[2]}

    def chat(*parts):
        return [{"role": "user", "content": list(parts)}]

    examples = {
        "/v1/chat/completions": {"messages": chat(image_part(png), text_part("a"))},
        "/chat_tokenize": {"messages": chat(image_part(jpeg))},
        "/v1/messages": {"messages": chat({"type": "image", "source": source}), "max_tokens": 4},
        "/v1/responses": {"input": chat({"type": "input_image", "image_url": gif})},
        "/generate": {"inputs": f"a![]({png})b![]({jpeg})c", "parameters": {"truncate": 12}},
        "/v1/completions": {"prompt": f"![]({png})a", "echo": True, "logprobs": 1},
        "/tokenize": {"inputs": f"![]({webp})"},
    }
    inputs = [requests.join(*each) for each in examples.items()]
    assert [check(each) for each in inputs] == [200] * len(inputs)
    return inputs


def mutate(data, rng):
    files = list(_BASE64_FILE.finditer(data))
    if not files or rng.random() < 0.5:
        return requests.mutate(data, rng)
    file = rng.choice(files)
    changed = mutate_bytes(base64.b64decode(file[0] + b"=="), rng)
    return data[: file.start()] + base64.b64encode(changed) + data[file.end() :]


def check(data):
    return _SERVER.check(*requests.split(data))
