"""Hostile grammars against a real shard: each harms its own request, and nobody else."""

from contextlib import suppress
from itertools import islice

import psutil
import pytest

from tests.support.adapters import write_random
from tests.support.caps import MIB, descendants, private_bytes, restarts, serve_capped
from tests.support.completions import body, generate, send, stream, tokens_of
from tests.support.server import is_alive, wait_for
from tests.support.tiny import CONFIGS
from tgi_py.front.engine.grammar_cache import MAX_IDLE_BYTES
from tgi_py.front.schemas.rewrite import MAX_SCHEMA_DEPTH

pytestmark = pytest.mark.timeout(400)

HUGE = "a?" * 30_000


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    adapter = write_random(tmp_path_factory.mktemp("a"), CONFIGS["llama"] | {"model_type": "llama"})
    flags = ("--max-batch-total-tokens", 4096, "--max-batch-size", 8, "--kernels", "reference")
    flags += ("--allow-adapters-from", adapter)
    with serve_capped(tiny_llama, *flags, "--dtype", "float32", max_bytes=1500 * MIB) as server:
        server.adapter = str(adapter)
        yield server


@pytest.fixture(autouse=True)
def nobody_else_notices(server):
    expected, before = generate(server, "Hello", 8), restarts(server)
    yield
    assert generate(server, "Hello", 8) == expected
    assert restarts(server) == before + getattr(server, "num_kills", 0)
    assert "Traceback" not in server.log
    server.num_kills = 0


def regex(pattern):
    return {"type": "regex", "value": pattern}


def chain(length):
    links = {
        f"d{i}": {"type": "object", "properties": {"x": {"$ref": f"#/$defs/d{i + 1}"}}}
        for i in range(length)
    }
    return {"type": "json", "value": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}}


def sandboxes(server):
    return [each for parent in server.shards()[0].children() for each in descendants(parent)]


def freeze_slow_compile(server):
    """Suspends the sandbox that has the turn among slow compiles, if there is one."""
    for sandbox in sandboxes(server):
        with suppress(psutil.NoSuchProcess):
            if any(
                psutil.Process(thread.id).nice() > sandbox.nice() for thread in sandbox.threads()
            ):
                sandbox.suspend()
                return sandbox
    return None


def test_a_long_chain_of_references_is_refused_and_the_deepest_allowed_is_served(server):
    reply = server.post("/generate", body("a", 4, grammar=chain(1000)))
    assert reply.status == 422, reply.text
    assert generate(server, "a", 2, grammar=chain(MAX_SCHEMA_DEPTH // 2 - 2))


def test_the_compiles_of_callers_who_hang_up_stop_and_hold_up_no_small_grammar_or_adapter(server):
    assert generate(server, "a", 2, grammar=regex("b+"))
    before = private_bytes(*server.shards())
    callers = [send(server, "/generate", body("a", 1, grammar=regex(HUGE + c))) for c in "bcdefg"]
    slow = wait_for(lambda: freeze_slow_compile(server))  # so that no caller's turn ever comes
    assert generate(server, "a", 2, grammar=regex("c+"))
    assert generate(server, "a", 2, adapter_id=server.adapter)
    for caller in callers:
        caller.close()
    wait_for(lambda: server.metrics()['tgi_request_failure{err="dropped"}'])
    with suppress(psutil.NoSuchProcess):
        slow.resume()
    wait_for(lambda: len(sandboxes(server)) <= 1)  # the idle one
    assert private_bytes(*server.shards()) < before + 50 * MIB


@pytest.mark.slow
def test_a_compile_past_its_limits_is_a_422(server):
    reply = server.post("/generate", body("a", 1, grammar=regex(HUGE)))
    assert reply.status == 422 and "`grammar` is too complex" in reply.json["error"]


def test_a_mask_that_is_slow_only_in_mid_answer_fails_its_own_request(server):
    late = regex("[0-9]{20}" + HUGE + "b")
    expected = generate(server, "b", 40)
    events, bystander = stream(server, "a", 40, grammar=late), stream(server, "b", 40)
    next(events), next(bystander)
    assert "the grammar cannot go on" in list(events)[-1]["error"]
    assert [id for id, _ in tokens_of(bystander)] == [id for id, _ in expected[1:]]
    assert len(generate(server, "a", 5, grammar=late)) == 5  # in a new sandbox


@pytest.mark.slow
def test_many_large_grammars_are_kept_within_a_bound_in_bytes(server):
    [shard] = server.shards()
    generate(server, "a", 1, grammar=regex("d+"))
    before = private_bytes(shard, *descendants(shard))
    for number in range(64):
        words = "|".join(f"{number}w{index * 7919:x}" for index in range(12_000))
        generate(server, "a", 1, grammar=regex(words))
    wait_for(lambda: private_bytes(shard, *descendants(shard)) < before + 2.5 * MAX_IDLE_BYTES)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["[a-z ]+", "[a-z ]+" + "|b" * 3000], ids=["shard", "sandbox"])
def test_a_request_keeps_its_grammar_through_a_restart(server, pattern):
    fields = {"grammar": regex(f"[a-z ]{{300}}({pattern})"), "do_sample": True, "seed": 1}
    expected = generate(server, "a", 100, **fields)
    events = stream(server, "a", 100, **fields)
    head = list(islice(events, 2))
    old = descendants(server.shards()[0])
    before, server.num_kills = restarts(server), 1
    server.shards()[0].kill()
    assert [id for id, _ in tokens_of([*head, *events])] == [id for id, _ in expected]
    wait_for(lambda: restarts(server) > before and server.healthy() and not any(map(is_alive, old)))
