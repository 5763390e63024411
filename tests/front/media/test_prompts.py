"""Images in chats and plain prompts: templates, typed tokens, truncation, limits and the cache."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from tests.front.media.prompts import encode_chat, encode_plain, encoder_of, fallback_encoder
from tests.support.images import data_url, file_of, picture
from tests.support.tiny_vision import IMAGE_TOKEN_ID, make_tiny_vision
from tests.support.vision_tokenizer import image_marker, write_vision_tokenizer
from tgi_py.errors import Fault, Forbidden, InvalidRequest, TemplateError
from tgi_py.front.chat.conversation import Call, ChatMessage, Conversation, ToolSpec
from tgi_py.front.chat.format import ChatFormat
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.media import loader
from tgi_py.front.media.source import ImageSource
from tgi_py.system.offload import keyless

TEMPLATES = Path(__file__).parents[4] / "shared" / "data" / "templates"
URLS = [data_url(picture(16 + 8 * index, 16, index)) for index in range(3)]
A, B, C = (ImageSource(url, name) for url, name in zip(URLS, "abc", strict=True))
MARKER = image_marker("qwen")
TOOL_CHAT = (
    ChatMessage("system", "Be brief."),
    ChatMessage("user", ("Compare", A)),
    ChatMessage("assistant", calls=(Call("1", "look", "{}"), Call("2", "look", "{}"))),
    ChatMessage("tool", ("First:", B), call_id="1"),
    ChatMessage("tool", (C,), call_id="2"),
)
TOOLS = (ToolSpec("look", "Takes a photo"),)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    for name in ("qwen2_vl", "gemma3"):
        write_vision_tokenizer(make_tiny_vision(root / name, name)[0], name)
    return root


@pytest.fixture
def qwen(folders):
    return folders / "qwen2_vl"


def shown(encoder, ids):
    """The prompt's text, with each run of image tokens as its length."""
    text = encoder.tokenizer.decode(ids, skip_special_tokens=False)
    for count in range(12, 0, -1):
        text = text.replace(MARKER.replace("<|image_pad|>", "<|image_pad|>" * count), f"[{count}]")
    return text


async def test_images_keep_their_places(qwen):
    encoder = await encoder_of(qwen)
    ids, images = await encode_chat(encoder, ChatMessage("user", ("x", A, B, "y", A)))
    assert shown(encoder, ids) == "<s><|turn|>user\nx[4][6]y[4]</s><|turn|>assistant\n"
    assert [ids[each.span.start : each.span.end] for each in images] == [
        [IMAGE_TOKEN_ID] * count for count in (4, 6, 4)
    ]
    assert images[0].span.digest == images[2].span.digest != images[1].span.digest


async def test_images_of_one_size_differ_in_digest_by_one_pixel(qwen):
    image, other = picture(16, 16), picture(16, 16)
    other.putpixel((15, 15), (1, 2, 3))
    sources = tuple(ImageSource(each, "") for each in (image, other, file_of(image)))
    _, (first, second, same) = await encode_chat(
        await encoder_of(qwen), ChatMessage("user", sources)
    )
    assert first.span.digest == same.span.digest != second.span.digest


@pytest.mark.parametrize(
    "message",
    [
        ChatMessage("user", f"Is {MARKER} an image?"),
        ChatMessage("user", ("Is <|image_", "pad|> an image?")),
        ChatMessage("system", "Write <|image_pad|>."),
        ChatMessage("assistant", "It is <|image_pad|>."),
        ChatMessage("tool", "<|image_pad|>", call_id="1"),
    ],
    ids=range(5),
)
async def test_a_typed_image_token_stays_text(qwen, message):
    encoder = await encoder_of(qwen)
    ids, (image,) = await encode_chat(encoder, message, ChatMessage("user", (A,)))
    assert ids.count(IMAGE_TOKEN_ID) == image.span.end - image.span.start == 4
    assert "<|image_pad|>" in encoder.tokenizer.decode(ids)  # which leaves special tokens out


async def test_so_it_does_in_a_plain_prompt_whose_other_markup_is_kept(qwen):
    encoder = await encoder_of(qwen)
    ids, _ = await encode_plain(encoder, f"<|turn|><|image_pad|>![]({URLS[0]}) ![](")
    assert ids[:2] == [1, 3] and ids.count(IMAGE_TOKEN_ID) == 4
    assert shown(encoder, ids) == "<s><|turn|><|image_pad|>[4] ![]("
    assert await encoder.images.find_inline("![alt](a.png) and ![](", "inputs", True) is None


async def test_a_template_that_writes_images_of_its_own_is_refused(qwen):
    template = "{{ extra }}{% for message in messages %}{{ message.content }}{% endfor %}"
    encoder = await encoder_of(qwen, chat_template=template)
    with pytest.raises(TemplateError, match="2 placeholders for 1 images"):
        await encode_chat(encoder, ChatMessage("user", (A,)), template_kwargs={"extra": MARKER})


async def test_a_template_for_text_gets_the_markers_in_its_text(qwen):
    template = "{% for message in messages %}{{ message.role + ':' + message.content }}{% endfor %}"
    encoder = await encoder_of(qwen, chat_template=template)
    ids, _ = await encode_chat(encoder, ChatMessage("user", (A, "one", "two", B)))
    assert shown(encoder, ids) == "user:[4]one\ntwo[6]"


async def test_chats_with_images_use_the_processors_template(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = "Text: {{ messages[0].content }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    encoder = await encoder_of(folder)
    chat = Conversation(messages=(ChatMessage("user", "Hi"),))
    assert encoder.format_of(None).render(chat).text == "Text: Hi"
    ids, _ = await encode_chat(encoder, ChatMessage("user", (A,)))
    assert shown(encoder, ids).startswith("<s><|turn|>user\n[4]")


async def test_a_tools_images_reach_a_template_that_knows_no_tools(qwen):
    encoder = await encoder_of(qwen)
    ids, _ = await encode_chat(encoder, *TOOL_CHAT, tools=TOOLS)
    assert "The function returned: First:[6]\nThe function returned: [8]\n\n[{" in shown(
        encoder, ids
    )


async def test_a_tools_images_follow_results_that_cannot_hold_them(qwen):
    template = (
        "{{ tools }}{% for m in messages %}|{{ m.role }}:{% if m.role != 'user' %}{{ m.content }}"
        "{% elif m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{{{ p.text or '{MARKER}' }}}}{{% endfor %}}{{% endif %}}{{% endfor %}}"
    )
    encoder = await encoder_of(qwen, chat_template=template)
    ids, _ = await encode_chat(encoder, *TOOL_CHAT, ChatMessage("user", "Well?"), tools=TOOLS)
    note = "[An image, which the next message shows.]"
    assert shown(encoder, ids).endswith(
        f"|tool:First:\n{note}|tool:{note}|user:The function returned this:[6][8]Well?"
    )


@pytest.mark.slow
@pytest.mark.skipif(not TEMPLATES.is_dir(), reason="needs the published templates")
@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("*[Qq]wen3[._][56v]*", "qwen3_vl"),
        ("*qwen2_5_vl*", "qwen2_vl"),
        ("*gemma3*", "gemma3"),
        ("*gemma?4*", "gemma4"),
        ("*idefics3*", "idefics3"),
        ("*llava_next*", "llava_next"),
        ("*Ministral-3*", "mistral3"),
        ("*Mistral-Small-3.2*", "mistral3"),
    ],
)
async def test_published_templates_lose_no_image(tmp_path, pattern, name):
    write_vision_tokenizer(make_tiny_vision(tmp_path, name)[0], name)
    encoder = await encoder_of(tmp_path)
    processor = encoder.images.processor
    paths = sorted(TEMPLATES.glob(pattern))
    assert paths
    for path in paths:
        template = ChatTemplate({"chat_template.jinja": path.read_bytes()}).on_top_of(
            encoder.template
        )
        chat_format = ChatFormat(template, encoder.tokenizer, processor)
        assert chat_format.traits.writes_images, path.name
        for later in ((), (ChatMessage("user", "Well?"),)):
            prompt = chat_format.render(Conversation(messages=TOOL_CHAT + later, tools=TOOLS))
            assert prompt.text.count(processor.placeholder) == 3, path.name
            assert "First:" in prompt.text and prompt.sources == (A, B, C)


@pytest.mark.parametrize("role", ["system", "assistant"])
async def test_only_users_and_tools_send_images(qwen, role):
    with pytest.raises(InvalidRequest, match="`a` is an image, which only a user or a tool"):
        await encode_chat(await encoder_of(qwen), ChatMessage(role, (A,)))


async def test_truncation_keeps_an_image_whole_or_drops_it(qwen):
    encoder, text = await encoder_of(qwen), f"a![]({URLS[0]})b![]({URLS[1]})cd"
    seen = set()
    for limit in range(2, 22):
        ids, images = await encode_plain(encoder, text, limit)
        seen.add(shown(encoder, ids))
        assert len(ids) <= limit and all(each.pixels.data for each in images)
        covered = [n for each in images for n in range(each.span.start, each.span.end)]
        assert covered == [n for n, token in enumerate(ids) if token == IMAGE_TOKEN_ID]
    endings = ("d", "cd", "[6]cd", "b[6]cd", "[4]b[6]cd", "a[4]b[6]cd")
    assert seen == {f"<s>{ending}" for ending in endings}
    with pytest.raises(InvalidRequest, match="ends with an image that does not fit in the 5"):
        await encode_plain(encoder, f"a![]({URLS[0]})", 5)


async def test_truncation_between_images_that_share_a_token(tmp_path):
    write_vision_tokenizer(tmp_path, "idefics2")
    encoder = fallback_encoder(tmp_path, "idefics2", {"image_seq_len": 2})
    ids, (image,) = await encode_plain(encoder, f"![]({URLS[0]})![]({URLS[1]})", 6)
    boundary = "<fake_token_around_image>"
    assert shown(encoder, ids) == f"<s>{boundary}<image><image>{boundary}"
    assert (image.span.start, image.span.end) == (2, 4)


@pytest.fixture
def decoded(monkeypatch):
    """The files that are decoded."""
    files, decode = [], loader.decode
    monkeypatch.setattr(loader, "decode", lambda *args: files.append(args[0]) or decode(*args))
    return files


async def test_a_second_turn_decodes_nothing_while_the_cache_has_room(qwen, decoded):
    encoder = await encoder_of(qwen, image_pixel_cache_size=2600)  # of A and B, or of A and C
    counts = []
    for source in (A, B, A, C, A, B):
        await encode_chat(encoder, ChatMessage("user", (source,)))
        counts.append(len(decoded))
    assert counts == [1, 2, 2, 3, 3, 4]


async def test_limits_refuse_before_decoding(qwen, decoded):
    encoder = await encoder_of(qwen, max_images=2, max_image_bytes=100)
    with pytest.raises(InvalidRequest, match=r"`c` is one too many: .* 2 images \(--max-images\)"):
        await encode_chat(encoder, ChatMessage("user", (A, B, C)))
    with pytest.raises(InvalidRequest, match="Image 3 of `inputs` is one too many"):
        await encode_plain(encoder, "![](x)" * 100_000)
    for source in (A, ImageSource(bytes(101), "a")):
        with pytest.raises(InvalidRequest, match="`a` must have at most 100 bytes"):
            await encode_chat(encoder, ChatMessage("user", (source,)))
    token = keyless.set(True)
    with pytest.raises(Forbidden, match="needs the server's API key"):
        await encode_chat(encoder, ChatMessage("user", (A,)))
    keyless.reset(token)
    assert decoded == []


async def test_images_past_the_context_are_not_all_decoded(qwen, decoded):
    encoder = await encoder_of(qwen)
    text = "".join(f"![]({data_url(picture(16, 16, seed))})" for seed in range(20))
    prompt = await encoder.images.find_inline(text, "inputs", True)
    with pytest.raises(InvalidRequest, match="maximum context length allows 10 tokens"):
        await encoder.images.load(prompt, 10, may_exceed=False)
    assert len(decoded) == 4
    loaded = await encoder.images.load(prompt, 10)
    assert [bool(image.pixels.data) for image in loaded.images] == [False] * 18 + [True] * 2


async def test_files_are_never_read(qwen, tmp_path, decoded):
    picture(16, 16).save(path := tmp_path / "photo.png")
    encoder = await encoder_of(qwen)
    for url in (path, path.as_uri(), f"/{path}", ""):
        with pytest.raises(InvalidRequest, match="must be an http, https or data URL"):
            await encode_plain(encoder, f"![]({url})")
    assert decoded == []


async def test_gemma_3_reads_inline_images_only_under_the_flag(folders, qwen):
    async def reads(folder, **flags):
        encoder = await encoder_of(folder, **flags)
        return await encoder.images.find_inline(f"![]({URLS[0]})", "inputs", True) is not None

    gemma = folders / "gemma3"
    assert not await reads(gemma) and await reads(gemma, inline_images=True)
    assert await reads(qwen) and not await reads(qwen, inline_images=False)
    _, images = await encode_chat(await encoder_of(gemma), ChatMessage("user", (A,)))
    assert len(images) == 1


async def test_a_model_that_cannot_see_says_why(qwen, tiny_llama, tmp_path, caplog):
    partial = shutil.copytree(qwen, tmp_path / "model")
    (partial / "preprocessor_config.json").unlink()
    with caplog.at_level(logging.WARNING):
        reasons = {
            "this model takes only text": await encoder_of(tiny_llama),
            "the server has --max-images 0": await encoder_of(qwen, max_images=0),
            "this model is served for text alone": await encoder_of(partial),
        }
    assert "preprocessor_config.json" in caplog.text
    result = ChatMessage("tool", ("A file", ImageSource("", "b", substitute="[unseen]")))
    for reason, encoder in reasons.items():
        with pytest.raises(InvalidRequest, match=f"`a` is an image, but {reason}"):
            await encode_chat(encoder, ChatMessage("user", (A,)))
        assert await encoder.images.find_inline(f"![]({URLS[0]})", "inputs", True) is None
        admitted = encoder.images.admit(Conversation(messages=(result,)))
        assert admitted.messages[0].content == "A file\n[unseen]"


async def test_the_operator_overrides_the_processors_config(qwen, folders):
    encoder = await encoder_of(qwen, image_processor_kwargs='{"max_pixels": 256}')
    _, (image,) = await encode_plain(encoder, f"![]({data_url(picture(64, 64))})")
    assert image.pixels.shape == (1, 16, 16)
    for folder, overrides, problem in [
        (qwen, '{"fps": 1}', "cannot set fps: this model's processor takes .*max_pixels"),
        (qwen, '{"resample": 9}', "one of Pillow's filters"),
        (folders / "gemma3", '{"size": [32, 32]}', "the vision tower takes 16x16"),
    ]:
        with pytest.raises(Fault, match=problem):
            await encoder_of(folder, image_processor_kwargs=overrides)
