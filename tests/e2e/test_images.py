"""SmolVLM's real weights on the default back end, against transformers in fp32; and two shards."""

import asyncio
import io
import json
from itertools import islice

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests.front.media.prompts import encode_chat, encode_plain, encoder_of
from tests.models.compare import TOLERANCE as FP32_TOLERANCE
from tests.models.vision.prompts import ImagePrompt, oracle_logprobs
from tests.support.completions import at_once, generate, stream, tokens_of
from tests.support.images import data_url, file_of, picture
from tests.support.runner import Driver, SchedulerLoop
from tests.support.server import serve
from tests.support.tiny_vision import make_tiny_vision
from tests.support.vision_tokenizer import write_vision_tokenizer
from tgi_py.front.chat.conversation import ChatMessage
from tgi_py.front.media.source import ImageSource

NEW_TOKENS = 12
TOLERANCE = 0.05


def sign(width, height, text, colour="red"):
    image = Image.new("RGB", (width, height), "white")
    draw, side = ImageDraw.Draw(image), min(width, height)
    draw.ellipse((side // 8, side // 2, side // 2, side * 7 // 8), fill=colour)
    draw.text((side // 8, side // 8), text, "black", ImageFont.load_default(side // 4))
    return image


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# The processor's longest edge, of which a tile has 512; and the image files of one message.
CASES = {
    "one tile": (512, lambda: [file_of(sign(320, 240, "STOP"))]),
    "a wide JPEG": (1536, lambda: [file_of(sign(1500, 400, "Platform 9", "blue"), "JPEG")]),
    "a tall grey one": (1024, lambda: [file_of(sign(90, 300, "42").convert("L"))]),
    "two": (512, lambda: [file_of(picture(200, 200), "WEBP"), file_of(sign(200, 200, "B"), "GIF")]),
    "the default size": (2048, lambda: [file_of(sign(1600, 380, "Open 9 to 5", "green"), "JPEG")]),
}


@pytest.fixture(scope="module")
def oracle(smolvlm):
    auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(smolvlm, dtype=torch.float32)


@pytest.fixture(scope="module")
def driver(smolvlm):
    return Driver(smolvlm, device="cpu", speculate=None)


@pytest.mark.parametrize("case", ["one tile", *map(slow, list(CASES)[1:])])
def test_smolvlms_tokens_and_logprobs(smolvlm, oracle, driver, case):
    edge, make_files = CASES[case]
    files, size, question = make_files(), {"longest_edge": edge}, "Describe what you see."
    encoder = asyncio.run(encoder_of(smolvlm, image_processor_kwargs=json.dumps({"size": size})))
    message = ChatMessage("user", (*(ImageSource(file, "") for file in files), question))
    prompt, loop = ImagePrompt(*asyncio.run(encode_chat(encoder, message))), SchedulerLoop(driver)
    out = loop.add(prompt.request(NEW_TOKENS))
    loop.finish()

    processor = transformers.AutoProcessor.from_pretrained(smolvlm, backend="pil")
    processor.image_processor.size.longest_edge = edge
    content = [*({"type": "image"} for _ in files), {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [Image.open(io.BytesIO(file)) for file in files]
    inputs = processor(text=text, images=images, return_tensors="pt")
    assert prompt.ids == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        ids, pixels = torch.tensor([prompt.ids + out.tokens[:-1]]), inputs["pixel_values"]
        logits = oracle(ids, pixel_values=pixels, logits_to_keep=NEW_TOKENS).logits
    expected = logits[0].log_softmax(-1)

    pairs = zip(expected, out.top, strict=True)
    worst = max(abs(row[token] - logprob) for row, top in pairs for token, logprob in top)
    best, likeliest = expected.topk(2)
    same = torch.tensor(out.tokens) == likeliest[:, 0]
    print(f"{worst:.4f}, {same.sum()} tokens alike: {driver.tokenizer.decode(out.tokens)!r}")
    assert worst < TOLERANCE
    assert same[best[:, 0] - best[:, 1] > TOLERANCE].all()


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
            assert expected.amax(1).tolist() == pytest.approx(logprobs, abs=FP32_TOLERANCE)

        expected, events = generate(server, texts[0], 400), stream(server, texts[0], 400)
        head = list(islice(events, 3))
        server.shards()[1].kill()
        assert tokens_of([*head, *events]) == expected
        assert generate(server, texts[0], 10) == answers[0]
        metrics = server.metrics()
        assert (metrics["tgi_shard_restart_count"], metrics["tgi_image_encode_count"]) == (1, 5)
