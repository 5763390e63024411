import asyncio
import gc
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.fake_shard import continuation
from tests.support.server import is_alive, wait_for
from tgi_py import LLM, AsyncLLM, Fault, InvalidRequest, RequestError
from tgi_py.front.api.openai.request_types import ChatRequest, CompletionRequest
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.library.fields import ChatFields, CompletionFields

GREEDY = {"max_tokens": 5, "temperature": 0}
CHAT = [{"role": "user", "content": "Hi"}]
CRASH, FAIL = 7777, 7778


def shards():
    """The library's shards, and not the servers that other tests keep running from that module."""
    children = filter(is_alive, psutil.Process().children())
    return [each for each in children if re.search(r"fake_shard \d", " ".join(each.cmdline()))]


def total(llm, *metrics):
    async def count(handler):
        instruments = dict(handler.engine.metrics.instruments())
        return sum(value for name in metrics for *_, value in instruments[name].samples())

    return llm._engine.submit(count).result()


def running(llm):
    return total(llm, "tgi_queue_size", "tgi_batch_current_size")


@pytest.fixture(scope="module")
def expected(smollm):
    files = {path.name: path.read_bytes() for path in smollm.glob("*.json")}
    tokenizer = Tokenizer(files)
    return lambda ids: tokenizer.decode(continuation(ids, 5))


@pytest.fixture
def llm(smollm, use_fake_shard):
    use_fake_shard(crash_on=CRASH, fail_on=FAIL, step_seconds=0.002)
    with LLM(smollm, max_concurrent_requests=4) as llm:
        yield llm
    assert shards() == []


def test_more_prompts_than_the_engine_admits_come_back_in_order(llm, expected):
    prompts = [[1000 + index] * (1 + index % 7) for index in range(100)]
    outputs = llm.generate(iter(prompts), n=2, **GREEDY)
    assert [output.text for output in outputs] == list(map(expected, prompts))


def test_threads_share_one_engine_without_overloading_it(llm, expected):
    with ThreadPoolExecutor(12) as pool:
        outputs = pool.map(lambda id: llm.generate([[id]] * 3, **GREEDY)[2].text, range(1000, 1024))
        assert list(outputs) == [expected([id]) for id in range(1000, 1024)]


def test_every_form_of_input(llm, expected):
    for prompts in (
        [5, 6],
        (5, 6),
        [[5, 6]],
        np.array([5, 6]),
        np.array([[5, 6]]),
        [np.array([5, 6])],
    ):
        assert [output.text for output in llm.generate(prompts, **GREEDY)] == [expected([5, 6])]
    assert len(llm.generate("ab", **GREEDY)) == 1
    assert llm.generate([]) == llm.chat([]) == []
    [first] = llm.chat(CHAT, **GREEDY)
    longer, same = llm.chat([[*CHAT, first.choices[0].message, *CHAT], CHAT], **GREEDY)
    assert same.text == first.text and longer.usage.prompt_tokens > first.usage.total_tokens


@pytest.mark.parametrize(
    ("prompts", "fields", "message"),
    [
        ("a", {"max_new_tokens": 5}, "`max_new_tokens` is not a field.*try `max_tokens`"),
        ("a", {"stream": True}, r"call `stream\(\)`"),
        ("a", {"temperature": -1}, "`temperature` is not valid"),
        ("a", {"temperature": float("nan")}, "cannot be written as JSON"),
        ("a", {"stop": {"x"}}, "it holds a set"),
        (None, {}, "`prompts` must be a list"),
        (CHAT, {}, r"call `chat\(\)`"),
        ([CHAT], {}, r"call `chat\(\)`"),
        ([[["a"], ["b"]]], {}, "`prompt"),
        ([["a", "b"]], {}, "one prompt"),
        ("\ud800", {}, "surrogate"),
        (" a" * 5000, {}, "`prompt` may have at most 4095"),
        (" a" * 4090, {"max_tokens": 9}, "`prompt` has 4090, and `max_tokens` asks for 9 more"),
    ],
)
def test_a_bad_request_names_its_cause(llm, prompts, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(prompts, **fields)


@pytest.mark.parametrize("messages", ["Hi", ["Hi"]])
def test_text_in_place_of_messages_is_shown_their_form(llm, messages):
    with pytest.raises(InvalidRequest, match='"role": "user"'):
        llm.chat(messages)


def test_a_failure_cancels_the_call_unless_errors_are_returned(llm, expected):
    with pytest.raises(RequestError, match=r"(?s)the row failed.*In request 1"):
        llm.generate([[5], [FAIL], [6]], max_tokens=4000, ignore_eos=True)
    assert running(llm) == 0
    good, bad, empty = llm.generate([[5], [FAIL], ""], return_exceptions=True, **GREEDY)
    assert (good.text, bad.status, empty.field) == (expected([5]), 424, "prompt")


def test_a_dead_shard_is_replaced(llm, expected):
    good, bad = llm.generate([[5], [CRASH]], return_exceptions=True, **GREEDY)
    assert good.text == expected([5]) and "crashed the model" in bad.message


def test_a_stream_refuses_the_prompt_logprobs_that_it_could_not_carry(llm):
    with pytest.raises(InvalidRequest, match="`prompt_logprobs` cannot be used together"):
        next(llm.stream(CHAT, prompt_logprobs=1))


def test_closing_a_stream_cancels_it(smollm, use_fake_shard):
    use_fake_shard(step_seconds=0.05)
    with LLM(smollm) as llm:
        stream = llm.stream([5], max_tokens=4000, ignore_eos=True)
        assert next(stream).text and running(llm) == 1
        stream.close()
        wait_for(lambda: running(llm) == 0)
        assert total(llm, "tgi_request_failure") == 1


def test_a_stream_that_is_read_late_loses_nothing(smollm, use_fake_shard):
    use_fake_shard(max_length=8192)
    with LLM(smollm) as llm:
        stream = llm.stream([5], max_tokens=5000, ignore_eos=True)
        next(stream)
        wait_for(lambda: running(llm) == 0)
        assert len(list(stream)) == 4999


def test_closing_fails_the_calls_in_progress_and_later_ones(llm):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, [[5]] * 10, max_tokens=4000, ignore_eos=True)
        wait_for(lambda: running(llm))
        llm.close()
        assert call.exception().code == "llm-closed"
    with pytest.raises(Fault, match="llm-closed"):
        llm.generate("a")


def test_shards_that_cannot_restart_raise_their_fault(smollm, use_fake_shard, tmp_path):
    use_fake_shard(load_signal=9, load_signal_if=str(tmp_path / "broken"))
    with LLM(smollm) as llm:
        (tmp_path / "broken").touch()
        shards()[0].kill()
        for _ in range(2):
            with pytest.raises(Fault, match="crash-loop"):
                llm.generate([[5]] * 3, return_exceptions=True, **GREEDY)


def test_it_outlives_the_thread_that_made_it_and_ends_with_its_last_reference(
    smollm, use_fake_shard, expected
):
    use_fake_shard()
    made = []
    thread = threading.Thread(target=lambda: made.append(LLM(smollm)))
    thread.start()
    thread.join()
    before = shards()
    assert made[0].generate([5], **GREEDY)[0].text == expected([5])
    assert shards() == before != []
    made.clear()
    gc.collect()
    assert shards() == []


def test_it_can_be_closed_while_its_first_heartbeat_is_answered(smollm, use_fake_shard):
    use_fake_shard()
    for _ in range(5):
        LLM(smollm).close()
    assert shards() == []


def test_it_listens_on_no_port(smollm, use_fake_shard):
    def listening():
        connections = psutil.Process().net_connections("inet")
        return {each.laddr for each in connections if each.status == "LISTEN"}

    use_fake_shard()
    of_other_tests = listening()
    with LLM(smollm) as llm:
        llm.generate("a", **GREEDY)
        assert [shard.net_connections("inet") for shard in shards()] == [[]]
        assert listening() <= of_other_tests


async def test_it_blocks_inside_a_running_loop_as_in_a_notebook(smollm, use_fake_shard, expected):
    use_fake_shard()
    with LLM(smollm) as llm:
        assert "".join(chunk.text for chunk in llm.stream([5], **GREEDY)) == expected([5])


async def test_async_calls_gather_stream_and_cancel(smollm, use_fake_shard, expected):
    use_fake_shard(step_seconds=0.002)
    async with AsyncLLM(smollm, max_concurrent_requests=4) as llm:
        outputs = await asyncio.gather(*(llm.generate([id], **GREEDY) for id in range(5, 45)))
        assert [output.text for [output] in outputs] == [expected([id]) for id in range(5, 45)]
        [whole] = await llm.chat(CHAT, **GREEDY)
        assert "".join([chunk.text async for chunk in llm.stream(CHAT, **GREEDY)]) == whole.text
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.generate([[5]] * 9, max_tokens=4000, ignore_eos=True), 0.2)
        wait_for(lambda: running(llm) == 0)
        assert total(llm, "tgi_request_success") == 42
    assert shards() == []


async def test_a_failed_start_raises_its_fault_and_leaves_no_shard(tmp_path, use_fake_shard):
    use_fake_shard()
    with pytest.raises(Fault, match="folder-not-found") as raised:
        LLM(tmp_path / "absent")
    assert "check the path" in raised.value.remedy and shards() == []
    llm = AsyncLLM(tmp_path / "absent")
    with pytest.raises(Fault, match="folder-not-found"):
        await llm.generate("a")
    await llm.close()
    assert shards() == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantise": "int8"}, "no setting quantise: try quantize"),
        ({"quantize": "int7"}, "quantize cannot be 'int7'"),
        ({"max_batch_size": [1]}, "max_batch_size cannot be a list"),
        ({"model_id": "b"}, "one setting"),
        ({"ngrok": True}, "ngrok is refused"),
        ({"max_input_length": 9, "max_total_tokens": 9}, "is not less than"),
    ],
)
def test_a_wrong_keyword_is_refused_before_anything_starts(flags, message):
    with pytest.raises(Fault, match=message):
        LLM("a", **flags)


def test_keywords_without_effect_get_a_notice(smollm, use_fake_shard, caplog, monkeypatch):
    use_fake_shard()
    monkeypatch.setenv("WORLD_SIZE", "8")  # torchrun's
    handlers = list(logging.root.handlers)
    LLM(smollm, port=1, waiting_served_ratio=1, cuda_graphs=[1, 2], quantize=None).close()
    named = [message.partition(" has no effect")[0] for message in caplog.messages]
    assert named == ["waiting_served_ratio", "--port", "--cuda-graphs"]
    assert logging.root.handlers == handlers


@pytest.mark.parametrize(
    ("typed", "body"), [(CompletionFields, CompletionRequest), (ChatFields, ChatRequest)]
)
def test_the_typed_fields_are_the_routes(typed, body):
    untyped = {"prompt", "messages", "stream"}
    assert set(typed.__annotations__) == set(body.__struct_fields__) - untyped
