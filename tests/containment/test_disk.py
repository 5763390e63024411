"""A disk may stall, so no request makes the front's event loop use one."""

import pytest

from tests.fuzz.requests import examples_of
from tests.support.adapters import write_random
from tests.support.caps import MIB, serve_capped
from tests.support.completions import body, generate
from tests.support.fake_shard import Fake
from tests.support.hub import fake_hub
from tests.support.images import image_part, picture
from tests.support.tiny import CONFIGS
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer
from tests.support.watched_disk import MARK
from tgi_py.front.api.http.routes import GROUPS

pytestmark = pytest.mark.timeout(400)

WATCHED = {"module": "tests.support.watched_disk", "max_bytes": 600 * MIB}
ADMIN = {"Authorization": "Bearer the-admin"}


def uses(server, start=0):
    return [line for line in server.log[start:].splitlines() if MARK in line]


def test_no_route_and_no_adapter_makes_the_loop_use_the_disk(tiny_llama, tmp_path):
    config = CONFIGS["llama"] | {"model_type": "llama"}
    local, remote = (write_random(tmp_path / name, config, len(name)) for name in ("a/a", "remote"))
    flags = ("--allow-adapters-from", f"hub,{tmp_path / 'a'}", "--admin-key", "the-admin")
    flags += ("--huggingface-hub-cache", tmp_path / "cache")
    with fake_hub() as hub:
        hub.add("org/a", remote)
        options = {"env": {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": None}, **WATCHED}
        with serve_capped(tiny_llama, *flags, fake=Fake(adapter_slots=1), **options) as server:
            assert uses(server)  # by the start, which holds nobody up
            start = len(server.log)
            for adapter in (str(local), "org/a"):
                assert generate(server, "a", 2, adapter_id=adapter)
                assert (
                    server.post("/generate", body("a", 1, adapter_id=adapter + "x")).status == 424
                )
            named = {"id": "named", "location": str(local)}
            assert server.post("/adapters", named, ADMIN).status == 200
            for route in (route for group in GROUPS.values() for route in group):
                if route.path != "/adapters":  # whose example names a bucket
                    example = next(iter(examples_of(route)), None)
                    reply = server.request(route.method, route.path, example, ADMIN)
                    assert reply.status < 500, route.line
            assert not uses(server, start)


def test_no_image_makes_the_loop_use_the_disk(tmp_path):
    make_tiny_vision(tmp_path, "qwen2_5_vl")
    write_vision_tokenizer(tmp_path, "qwen2_5_vl")
    fake = Fake(image_cache_bytes=2048, image_faults=False)
    with serve_capped(tmp_path, fake=fake, **WATCHED) as server:
        start, message = len(server.log), {"role": "user", "content": [image_part(picture(6, 4))]}
        reply = server.post("/v1/chat/completions", {"messages": [message], "max_tokens": 2})
        assert reply.status == 200 and not uses(server, start)
