"""Shards that die, hang or loop, and servers that are told to stop: all real processes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests.support.completions import body, generate, send, stream, tokens_of
from tests.support.fake_shard import Fake
from tests.support.server import Server, is_alive, serve, wait_for
from tgi_py.front.shards.exit_diagnosis import explain_exit
from tgi_py.front.shards.process import Exit

DOLLAR, PERCENT = 3, 4  # GPT-2's ids
GIB = 1 << 30


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("load") / "gate"


@pytest.fixture(scope="module")
def server(gpt2, gate):
    fake = Fake(step_seconds=0.003, max_drafts=2, crash_on=DOLLAR, exhaust_on=PERCENT)
    fake.load_gate = str(gate)
    with serve(gpt2, "--prefix-caching", "false", fake=fake) as server:
        yield server


def restarts(server):
    return server.metrics()["tgi_shard_restart_count"]


def test_a_stream_carries_on_through_a_killed_shard(server, gate):
    expected, before = generate(server, "a", 400), restarts(server)
    events = stream(server, "a", 400)
    head = list(islice(events, 10))
    gate.touch()
    server.shards()[0].kill()
    wait_for(lambda: server.get("/health").status == 503)
    assert server.get("/live").status == 200
    gate.unlink()
    assert tokens_of([*head, *events]) == expected
    wait_for(server.healthy)
    assert restarts(server) == before + 1
    assert "SIGKILL (killed) while serving" in server.log


def test_prefix_caching_stays_off_after_a_restart(server):
    if not restarts(server):
        server.shards()[0].kill()
    for _ in range(2):
        generate(server, " a" * 40, 1)
    assert server.metrics()["tgi_prefix_cache_hit_tokens"] == 0


def test_only_the_request_that_crashes_the_shard_is_failed(server):
    expected = [generate(server, text, 200) for text in "ab"]
    streams = [stream(server, text, 200) for text in "ab"]
    heads = [next(events) for events in streams]
    reply = server.post("/generate", body("$", 5))
    assert reply.status == 424 and "crashed the model" in reply.json["error"]
    got = [tokens_of([head, *events]) for head, events in zip(heads, streams, strict=True)]
    assert got == expected
    assert server.metrics()["tgi_kv_cache_usage"] == 0


def test_an_error_in_a_step_is_told_with_its_remedy(server):
    with send(server, "/generate", body("%", 1)):
        wait_for(lambda: "[shard-out-of-memory]" in server.log)
    assert "--max-batch-total-tokens" in server.log
    wait_for(lambda: not server.num_in_scheduler())
    assert generate(server, "a", 1)


def test_a_grammar_waits_for_the_new_shard(server):
    wait_for(server.healthy)
    server.shards()[0].kill()
    assert len(generate(server, "a", 3, grammar={"type": "regex", "value": "a+"})) == 3


def test_a_shard_that_is_frozen_or_stuck_in_a_step_is_replaced(gpt2):
    with serve(gpt2, "--shard-timeout", 5, fake=Fake(hang_on=PERCENT)) as server:
        expected, (frozen,) = generate(server, "a", 5), server.shards()
        frozen.suspend()
        assert generate(server, "a", 5) == expected
        assert not is_alive(frozen) and "gave no answer for 5 s" in server.log

        (stuck,) = server.shards()
        with send(server, "/generate", body("%", 1)):
            wait_for(lambda: server.metrics()["tgi_batch_current_size"])
        assert generate(server, "a", 5) == expected
        assert not is_alive(stuck) and "A step was more than 5 s late" in server.log


def test_a_crash_loop_fails_its_requests_and_exits_with_the_cause(gpt2, tmp_path):
    mark = tmp_path / "broken"
    fake = Fake(step_seconds=0.1, load_signal=signal.SIGILL, load_signal_if=str(mark))
    with serve(gpt2, fake=fake) as server:
        events = stream(server, "a", 5000)
        next(events)
        mark.touch()
        server.shards()[0].kill()
        assert "SIGILL" in list(events)[-1]["error"]
        assert server.wait() == 1
        assert "[crash-loop]" in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("number", "words"),
    [(signal.SIGKILL, "SIGKILL (killed)"), (signal.SIGILL, "SIGILL (illegal instruction)")],
)
def test_a_shard_that_dies_in_silence_while_loading_is_explained(gpt2, tmp_path, number, words):
    (gate := tmp_path / "gate").touch()
    with Server(gpt2, fake=Fake(load_gate=str(gate), load_signal=number)) as server:
        wait_for(lambda: "Loading weights" in server.log)
        gate.unlink()
        assert server.wait() == 1
    line = server.log.splitlines()[-1]
    assert f"{words} while loading weights" in line and "against a limit of" in line
    assert "--quantize" not in line and "Traceback" not in server.log


def test_memory_advice_is_only_for_a_kill_near_the_limit():
    def advice(code, peak):
        return (
            "--quantize"
            in explain_exit("Shard 0", "loading", Exit(code, peak), peak, 8 * GIB).remedy
        )

    assert advice(-signal.SIGKILL, 7 * GIB)
    assert not advice(-signal.SIGKILL, GIB)
    assert not advice(-signal.SIGILL, 7 * GIB)


def test_sigterm_lets_a_stream_finish_and_refuses_new_requests(gpt2):
    flags = ("--graceful-termination-timeout", 3600, "--shard-timeout", 3600)
    with ThreadPoolExecutor(1) as pool, serve(gpt2, *flags, fake=Fake()) as server:
        with server.paused():
            events = pool.submit(list, stream(server, "a", 30))
            wait_for(server.num_in_scheduler)
            for process in (server.process, *server.shards()):  # as systemd does
                process.terminate()
            wait_for(lambda: server.get("/health").status == 503)
            assert server.post("/generate", body("c", 1)).status == 503
        assert events.result()[-1]["details"]["generated_tokens"] == 30
        assert server.wait() == 0 and "Restarting" not in server.log


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(gpt2):
    with serve(gpt2, "--graceful-termination-timeout", 0.1, fake=Fake(step_seconds=0.1)) as server:
        events = stream(server, "b", 5000)
        next(events)
        server.process.terminate()
        assert "shutting down" in list(events)[-1]["error"]
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("number", "ready"), [(signal.SIGINT, True), (signal.SIGINT, False), (signal.SIGKILL, True)]
)
def test_no_process_is_left_behind(gpt2, number, ready):
    with Server(gpt2, "--num-shard", 2, fake=Fake()) as server:
        wait_for(server.healthy if ready else lambda: len(server.shards()) == 2)
        shards = server.shards()
        server.process.send_signal(number)
        server.wait(60)
        wait_for(lambda: not any(map(is_alive, shards)), 60)
    assert "Traceback" not in server.log
