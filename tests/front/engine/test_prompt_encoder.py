import asyncio
import threading

from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.engine.prompt_encoder import (
    HUGE_TEXT_CHARACTERS,
    MAX_CONCURRENT_HUGE_TEXTS,
    PromptEncoder,
)


async def test_huge_prompts_hold_up_neither_the_loop_nor_a_chat(smollm, monkeypatch):
    names = ("tokenizer.json", "tokenizer_config.json")
    prompts = PromptEncoder({name: (smollm / name).read_bytes() for name in names})
    started, release, real = [], threading.Event(), prompts.tokenizer.encode

    def encode(text, **options):
        if len(text) <= HUGE_TEXT_CHARACTERS:
            return real(text, **options)
        started.append(text)
        return [release.wait(60)]

    monkeypatch.setattr(prompts.tokenizer, "encode", encode)
    huge = asyncio.gather(*(prompts.encode("a" * (HUGE_TEXT_CHARACTERS + 1)) for _ in range(40)))
    try:
        async with asyncio.timeout(30):
            while len(started) < MAX_CONCURRENT_HUGE_TEXTS:
                await asyncio.sleep(0.01)
            conversation = Conversation(messages=(ChatMessage("user", "word " * 1000),))
            chat = await asyncio.to_thread(prompts.chat_format.render, conversation)
            assert await prompts.encode_chat(chat) == real(chat.text)
        assert len(started) == MAX_CONCURRENT_HUGE_TEXTS
    finally:
        release.set()
    assert await huge == [[True]] * 40
