"""Images in a real server with two shards, against transformers."""

import asyncio
from itertools import islice

import pytest

from tests.front.media.prompts import encode_plain, encoder_of
from tests.models.compare import TOLERANCE
from tests.models.vision.prompts import ImagePrompt, oracle_logprobs
from tests.support.completions import at_once, generate, stream, tokens_of
from tests.support.images import data_url, picture
from tests.support.server import serve
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_two_shards_match_transformers_and_outlive_a_death(tmp_path, name):
    folder, oracle = make_tiny_vision(tmp_path, name)
    write_vision_tokenizer(folder, name)
    urls = [data_url(picture(40, 24, seed)) for seed in range(3)]
    texts = [f"Is ![]({urls[0]}) like ![]({urls[1]})?", f"![]({urls[2]})Well?"]
    encoder = asyncio.run(encoder_of(folder, inline_images=True))
    flags = ["--device", "cpu", "--dtype", "float32", "--num-shard", 2, "--inline-images", "true"]
    with serve(folder, *flags, "--max-batch-prefill-tokens", 16, "--max-batch-size", 4) as server:
        *answers, _ = at_once(lambda text: generate(server, text, 10), [*texts, "Only text"])
        for text, answer in zip(texts, answers, strict=True):
            prompt = ImagePrompt(*asyncio.run(encode_plain(encoder, text)))
            tokens, logprobs = map(list, zip(*answer, strict=True))
            expected = oracle_logprobs(oracle, name, prompt, tokens)[len(prompt.ids) - 1 : -1]
            assert expected.amax(1).tolist() == pytest.approx(logprobs, abs=TOLERANCE)

        expected, events = generate(server, texts[0], 400), stream(server, texts[0], 400)
        head = list(islice(events, 3))
        server.shards()[1].kill()
        assert tokens_of([*head, *events]) == expected
        assert generate(server, texts[0], 10) == answers[0]
        metrics = server.metrics()
        assert (metrics["tgi_shard_restart_count"], metrics["tgi_image_encode_count"]) == (1, 5)
