"""SmolVLM's real weights in a real server, against transformers in fp32, and through clients."""

import io
import json
import subprocess
from contextlib import ExitStack
from functools import cache

import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from PIL import Image, ImageDraw, ImageFont

from tests.front.api.test_clients import OLD_PYTHON
from tests.support.completions import body
from tests.support.images import data_url, file_of, image_part, picture, text_part
from tests.support.server import serve

NEW_TOKENS = 12
TOLERANCE = 0.05
QUESTION = "Describe what you see."
GREEDY = {"temperature": 0, "max_tokens": NEW_TOKENS}
ONE_TILE = 512  # as the processor's longest edge
LORAX_CLIENT = """
import json, sys, lorax
client, asked = lorax.Client(sys.argv[1], timeout=300), json.load(sys.stdin)
stream = "".join(event.token.text for event in client.generate_stream(**asked))
print(json.dumps([client.generate(**asked).generated_text, stream]))
"""


def sign(width, height, text, colour="red"):
    image = Image.new("RGB", (width, height), "white")
    draw, side = ImageDraw.Draw(image), min(width, height)
    draw.ellipse((side // 8, side // 2, side // 2, side * 7 // 8), fill=colour)
    draw.text((side // 8, side // 8), text, "black", ImageFont.load_default(side // 4))
    return image


STOP = file_of(sign(320, 240, "STOP"))
# The processor's longest edge, and the image files of one message.
CASES = {
    "one tile": (ONE_TILE, lambda: [STOP]),
    "a tall grey one": (ONE_TILE, lambda: [file_of(sign(90, 300, "42").convert("L"))]),
    "a CMYK JPEG": (ONE_TILE, lambda: [file_of(sign(640, 480, "Exit").convert("CMYK"), "JPEG")]),
    "two": (
        ONE_TILE,
        lambda: [file_of(picture(200, 200), "WEBP"), file_of(sign(200, 200, "B"), "GIF")],
    ),
    "the default size": (2048, lambda: [file_of(sign(1600, 380, "Open 9 to 5", "green"), "JPEG")]),
}


def chat(files):
    return [{"role": "user", "content": [*map(image_part, files), text_part(QUESTION)]}]


def plain_prompt(files):
    images = "".join(f"![]({data_url(file)})" for file in files)
    return f"<|im_start|>User:{images}{QUESTION}<end_of_utterance>\nAssistant:"


@pytest.fixture(scope="module")
def oracle(smolvlm):
    auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(smolvlm, dtype=torch.float32)


@pytest.fixture(scope="module")
def server_for(smolvlm):
    """server_for(edge) gives a server whose processor has that longest edge."""
    with ExitStack() as exits:

        @cache
        def start(edge):
            size = json.dumps({"size": {"longest_edge": edge}})
            flags = ["--device", "cpu", "--mode", "lorax", "--image-processor-kwargs", size]
            return exits.enter_context(serve(smolvlm, *flags))

        yield start


@pytest.mark.parametrize(
    "case", [c if c == "one tile" else pytest.param(c, marks=pytest.mark.slow) for c in CASES]
)
def test_tokens_and_logprobs_are_those_of_transformers(smolvlm, oracle, server_for, case):
    edge, make_files = CASES[case]
    server, files = server_for(edge), make_files()
    prompt = server.post("/tokenize", {"messages": chat(files)}).json["tokens"]
    asked = body(plain_prompt(files), NEW_TOKENS, top_n_tokens=5)
    reply = server.post("/generate", asked).json
    tokens = [token["id"] for token in reply["details"]["tokens"]]

    processor = transformers.AutoProcessor.from_pretrained(smolvlm, backend="pil")
    processor.image_processor.size.longest_edge = edge
    content = [*({"type": "image"} for _ in files), {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [Image.open(io.BytesIO(file)) for file in files]
    inputs = processor(text=text, images=images, return_tensors="pt")
    assert prompt == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        ids, pixels = torch.tensor([prompt + tokens[:-1]]), inputs["pixel_values"]
        logits = oracle(ids, pixel_values=pixels, logits_to_keep=NEW_TOKENS).logits
    expected = logits[0].log_softmax(-1)

    pairs = zip(expected, reply["details"]["top_tokens"], strict=True)
    worst = max(abs(row[each["id"]] - each["logprob"]) for row, top in pairs for each in top)
    best, likeliest = expected.topk(2)
    same = torch.tensor(tokens) == likeliest[:, 0]
    print(f"{worst:.4f}, {same.sum()} tokens alike: {reply['generated_text']!r}")
    assert worst < TOLERANCE
    assert same[best[:, 0] - best[:, 1] > TOLERANCE].all()


def test_two_images_of_one_size_share_no_kv_and_a_second_turn_encodes_nothing(server_for):
    server = server_for(ONE_TILE)

    def ask(messages):
        reply = server.post("/v1/chat/completions", {"messages": messages, **GREEDY}).json
        num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["message"], num_cached

    first, _ = ask(chat([STOP]))
    other, num_cached = ask(chat([file_of(sign(320, 240, "SLOW", "blue"))]))
    assert num_cached == 0 and other != first

    num_encodes = server.metrics()["lorax_image_encode_count"]
    assert ask(chat([STOP])) == (first, 64)
    assert ask([*chat([STOP]), first, {"role": "user", "content": "Which colour?"}])[1] >= 64
    assert server.metrics()["lorax_image_encode_count"] == num_encodes


def test_clients_send_images_unmodified(smolvlm, server_for):
    from langchain_openai import ChatOpenAI

    server, messages, prompt = server_for(ONE_TILE), chat([STOP]), plain_prompt([STOP])
    text = server.post("/generate", body(prompt, NEW_TOKENS)).json["generated_text"]
    connection = {"base_url": f"{server.url}/v1", "api_key": "none"}
    options = {"model": str(smolvlm), **GREEDY}
    reply = openai.OpenAI(**connection).chat.completions.create(messages=messages, **options)
    hub = InferenceClient(base_url=server.url)
    answers = [
        reply.choices[0].message.content,
        hub.chat_completion(messages, **options).choices[0].message.content,
        hub.text_generation(prompt, max_new_tokens=NEW_TOKENS),
        ChatOpenAI(**connection, **options).invoke(messages).text,
    ]
    assert [answer.strip() for answer in answers] == [text.strip()] * 4


def test_so_does_loraxs_client(server_for):
    if not OLD_PYTHON.exists():
        pytest.skip("the old clients are not installed: run `make clients`")
    server, prompt = server_for(ONE_TILE), plain_prompt([STOP])
    asked = json.dumps({"prompt": prompt, "max_new_tokens": 4}).encode()
    output = subprocess.check_output([OLD_PYTHON, "-c", LORAX_CLIENT, server.url], input=asked)
    text = server.post("/generate", body(prompt, 4)).json["generated_text"]
    assert json.loads(output) == [text] * 2
