import asyncio
import threading

import pytest

from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.engine.prompt_encoder import PromptEncoder, TooManyTokens
from tgi_py.system.offload import LARGE_SIZE


@pytest.fixture(scope="module")
def prompts(smollm):
    names = ("tokenizer.json", "tokenizer_config.json")
    return PromptEncoder({name: (smollm / name).read_bytes() for name in names})


async def test_huge_prompts_hold_up_neither_the_loop_nor_a_chat(prompts, monkeypatch):
    started, release, real = [], threading.Event(), prompts.tokenizer.encode

    def encode(text, **options):
        if len(text) <= LARGE_SIZE:
            return real(text, **options)
        started.append(text)
        return [release.wait(60)]

    monkeypatch.setattr(prompts.tokenizer, "encode", encode)
    huge = asyncio.gather(*(prompts.encode("a" * (LARGE_SIZE + 1)) for _ in range(40)))
    try:
        async with asyncio.timeout(30):
            while not started:
                await asyncio.sleep(0.01)
            conversation = Conversation(messages=(ChatMessage("user", "word " * 1000),))
            chat = await asyncio.to_thread(prompts.chat_format.render, conversation)
            assert await prompts.encode_chat(chat) == real(chat.text)
        assert len(started) == 1
    finally:
        release.set()
    assert await huge == [[True]] * 40


async def test_a_text_far_over_the_limit_is_refused_after_its_first_piece(prompts, monkeypatch):
    seen, real = [], prompts.tokenizer.encode
    monkeypatch.setattr(
        prompts.tokenizer, "encode", lambda text, **kw: seen.append(len(text)) or real(text, **kw)
    )
    with pytest.raises(TooManyTokens, match="less than 4096 tokens"):
        await prompts.encode("7" * 2_000_000, max_tokens=4096)
    assert sum(seen) < 50_000


async def test_a_long_text_that_just_fits_gets_the_ids_of_one_pass(prompts):
    text = "Überraschung, 猫! " * 9000
    expected = prompts.tokenizer.encode(text)
    assert await prompts.encode(text, max_tokens=len(expected)) == expected
