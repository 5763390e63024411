"""Encoding beside the steps of a real shard process, with a fake model in it."""

import pytest
from PIL import Image

from tests.support.completions import body, generate, send
from tests.support.fake_shard import BROKEN, ENDLESS, FATAL, Fake
from tests.support.images import data_url, image_part, picture
from tests.support.server import serve, wait_for
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer


def prompt(shade, side=32):
    return f"![]({data_url(Image.new('L', (side, side), shade))})What is this?"


@pytest.fixture(scope="module")
def tower_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("tower") / "log"
    path.touch()
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory, tower_log):
    folder, _ = make_tiny_vision(tmp_path_factory.mktemp("qwen"), "qwen2_vl")
    write_vision_tokenizer(folder, "qwen2_vl")
    with serve(folder, fake=Fake(image_cache_bytes=40, tower_log=str(tower_log))) as server:
        yield server


def growth(server, before, *names):
    after = server.metrics()
    return [after[f"tgi_{name}"] - before[f"tgi_{name}"] for name in names]


def test_a_second_question_encodes_nothing(server):
    before = server.metrics()
    answers = [generate(server, text, 8) for text in (prompt(1), "So. " + prompt(1), prompt(2))]
    assert answers[0] != answers[2]
    names = "image_cache_query_count", "image_cache_hit_count", "image_encode_count"
    assert growth(server, before, *names) == [3, 1, 2]
    assert server.metrics()["tgi_image_cache_bytes"] == 32


def test_text_runs_during_an_encoding_which_stops_when_its_caller_leaves(server, tower_log):
    with send(server, "/generate", body(prompt(ENDLESS), 1)):
        wait_for(lambda: "started" in tower_log.read_text())
        assert len(generate(server, "Hello", 5)) == 5
        assert server.metrics()["tgi_queue_size"] == 1
    wait_for(lambda: "stopped" in tower_log.read_text())
    assert len(generate(server, prompt(3), 5)) == 5


def test_an_image_that_cannot_be_encoded_fails_only_its_request(server):
    before = server.metrics()
    reply = server.post("/generate", body(prompt(BROKEN), 1))
    assert reply.status == 424
    assert "an image could not be encoded: A shard ran out of memory" in reply.json["error"]
    assert len(generate(server, prompt(4), 5)) == 5
    assert growth(server, before, "image_encode_failure", "shard_restart_count") == [1, 0]


def test_images_that_outgrow_the_cache_are_refused(server):
    reply = server.post("/generate", body(prompt(5, side=64), 1))
    assert reply.status == 422 and "--image-cache-size" in reply.json["error"]
    messages = [{"role": "user", "content": [image_part(picture(64, 64))]}]
    assert "--image-cache-size" in server.post("/v1/chat/completions", {"messages": messages}).text


def test_an_image_that_kills_the_shard_is_blamed_and_others_are_sent_again(server):
    expected, before = generate(server, prompt(6), 8), server.metrics()
    reply = server.post("/generate", body(prompt(FATAL), 1))
    assert reply.status == 424 and "crashed the model" in reply.json["error"]
    assert generate(server, prompt(6), 8) == expected
    assert growth(server, before, "image_encode_count", "shard_restart_count") == [1, 3]
