"""Grammars that crash, or whose masks are slow, against real sandbox processes."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.support.notations import tokenizer_files
from tgi_py.errors import InvalidRequest
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.shard.grammars import matcher as matchers
from tgi_py.shard.grammars.matcher import MaskRequest, fill_masks
from tgi_py.shard.grammars.messages import QUICK_CPU_SECONDS
from tgi_py.shard.grammars.sandbox import SandboxMatcher
from tgi_py.shard.grammars.store import GrammarStore

TOKENIZER = Tokenizer(tokenizer_files(""))
DIGITS = Grammar(GrammarKind.REGEX, "[0-9]+")


@pytest.fixture
def store():
    return GrammarStore(TOKENIZER.json, TOKENIZER.vocab_size, TOKENIZER.eos_token_ids)


def masks_of(*each):
    masks = np.zeros((len(each), -(-TOKENIZER.vocab_size // 32)), np.int32)
    fill_masks([MaskRequest(matcher, (), row) for row, matcher in enumerate(each)], masks)
    return masks


async def test_a_crash_in_native_code_refuses_that_grammar_alone(store):
    links = {f"d{i}": {"properties": {"x": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(3000)}
    chain = json.dumps({"$ref": "#/$defs/d0", "$defs": links | {"d3000": {}}})
    with pytest.raises(InvalidRequest, match="crashed the grammar engine"):
        await store.add(0, Grammar(GrammarKind.JSON_SCHEMA, chain))
    await store.add(1, DIGITS)
    assert masks_of(store.matcher(DIGITS, [])).any()


async def test_a_grammar_in_its_sandbox_gives_the_masks_of_one_in_the_shard(store):
    grammar = Grammar(GrammarKind.LARK, 'start: "(" start* ")"')
    await store.add(0, grammar)
    ids = TOKENIZER.encode("(()(()))")
    there, here = store.matcher(grammar, ids[:2]), store.compiler.compile(grammar).matcher(ids[:2])
    assert isinstance(there, SandboxMatcher)
    for token in ids[2:]:
        for matcher in (there, here):
            matcher.advance([token])
        assert np.array_equal(*masks_of(there, here))
    assert there.problem is None and list(there.eos_token_ids) == list(here.eos_token_ids)


async def test_a_killed_parent_of_sandboxes_is_replaced(store):
    await store.add(0, Grammar(GrammarKind.LARK, 'start: "a"'))
    parent, _ = store._factory._parent
    parent.kill()
    parent.wait()
    await store.add(1, DIGITS)
    assert masks_of(store.matcher(DIGITS, [])).any()


async def test_a_small_grammar_that_a_busy_machine_delays_does_not_wait_for_slow_ones(store):
    store.warm_up()
    parent = psutil.Process(store._factory._parent[0].pid)
    async with store._slow_lane:
        parent.suspend()
        asyncio.get_running_loop().call_later(2 * QUICK_CPU_SECONDS, parent.resume)
        await store.add(0, DIGITS)
    assert masks_of(store.matcher(DIGITS, [])).any()


async def test_a_grammar_with_two_ids_stays_until_both_are_evicted(store):
    for id in range(2):
        await store.add(id, DIGITS)
    store.evict(1)
    assert store.matcher(DIGITS, [])
    store.evict(0)
    with pytest.raises(KeyError):
        store.matcher(DIGITS, [])


def test_among_masks_that_are_filled_together_only_the_slow_one_fails(store, monkeypatch):
    """On a clock that only the slow matcher's masks advance, by 0.3 s each."""
    *others, slow = (store.compiler.compile(DIGITS).matcher([]) for _ in range(5))
    seconds, states = [0.0], slow.states

    def slow_states(drafts):
        seconds[0] += 0.3
        return states(drafts)

    clock = SimpleNamespace(thread_time=lambda: seconds[0], perf_counter=lambda: seconds[0])
    monkeypatch.setattr(matchers, "time", clock)
    monkeypatch.setattr(slow, "states", slow_states)
    problems = []
    for _ in range(5):  # one to notice it, and four to spend its second
        masks_of(*others, slow)
        problems.append(slow.problem)
    assert problems == [None] * 4 + [matchers.TOO_SLOW]
    assert not any(matcher.problem or matcher.may_be_slow for matcher in others)
