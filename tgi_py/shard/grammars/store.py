"""The grammars that a shard holds. The front adds and evicts them, so that no step compiles one.

A new grammar is compiled in a sandbox first. If that was cheap, the shard compiles it too, for the
fastest masks. A costly one stays in its sandbox, and so does any that could turn costly later:
llguidance builds its lexer as the text goes, and one step of a long regular expression can take
minutes and gigabytes.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from tgi_py.errors import Overloaded
from tgi_py.protocol.request import Grammar, GrammarKind
from tgi_py.protocol.turn_grammar import MAX_PATTERN_LENGTH, TurnGrammar
from tgi_py.shard.grammars import messages
from tgi_py.shard.grammars.compiler import CompiledGrammar, GrammarCompiler
from tgi_py.shard.grammars.matcher import Matcher
from tgi_py.shard.grammars.sandbox import Sandbox, SandboxFactory, SandboxLost

_MAX_SLOW = 48  # fewer than the calls that the front keeps open, so that a new one gets through
_MAX_CHEAP_CPU_SECONDS, _MAX_CHEAP_BYTES = 0.5, 32 << 20
_MAX_REUSED_BYTES = 4 << 20  # a sandbox that has grown more would overstate later grammars' sizes
_SANDBOX_BYTES = 8 << 20  # what a process takes besides its grammar


class GrammarStore:
    """`add` and `evict` run on the gRPC thread's event loop, and `matcher` in a step."""

    def __init__(self, tokenizer: bytes, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self.compiler = GrammarCompiler(tokenizer, vocab_size, eos_token_ids)
        self._factory = SandboxFactory(
            messages.Vocabulary(tokenizer, vocab_size, tuple(eos_token_ids))
        )
        self._spare: Sandbox | None = None
        self._by_id: dict[int, Grammar] = {}
        self._compiled: dict[Grammar, CompiledGrammar | Sandbox] = {}
        self._quick_lane, self._slow_lane = asyncio.Lock(), asyncio.Lock()
        self._num_slow = 0

    def warm_up(self) -> None:
        """Does the first grammar's set-up early. It holds the GIL for tenths of a second."""
        self._factory.start()
        self.compiler.index_vocabulary()

    async def add(self, id: int, grammar: Grammar) -> int:
        """Compiles a grammar, and returns a bound on its bytes. Raises `InvalidRequest`.

        Cancelling it ends the sandbox.
        """
        try:
            sandbox, trial = await self._try(grammar)
        except SandboxLost:  # perhaps it was killed while it was idle
            sandbox, trial = await self._try(grammar)
        is_costly = trial.cpu_seconds > _MAX_CHEAP_CPU_SECONDS or trial.num_bytes > _MAX_CHEAP_BYTES
        if is_costly or _may_turn_costly(grammar):
            self.put(id, grammar, sandbox)
            return trial.num_bytes + _SANDBOX_BYTES
        if trial.num_bytes <= _MAX_REUSED_BYTES:
            self._spare = sandbox
        self.put(id, grammar, await asyncio.to_thread(self.compiler.compile, grammar))
        return trial.num_bytes

    def put(self, id: int, grammar: Grammar, compiled: CompiledGrammar | Sandbox) -> None:
        self._by_id[id], self._compiled[grammar] = grammar, compiled

    def evict(self, id: int) -> None:
        """A grammar that was compiled again has two ids, and stays until both are evicted."""
        if (grammar := self._by_id.pop(id, None)) and grammar not in self._by_id.values():
            del self._compiled[grammar]

    def matcher(self, grammar: Grammar, generated: list[int]) -> Matcher:
        """A new matcher that has consumed the tokens which a resumed request already has."""
        return self._compiled[grammar].matcher(generated)

    async def _try(self, grammar: Grammar) -> tuple[Sandbox, messages.Compiled]:
        """At most two compiles run: the latest arrival's, and one that has proved slow."""
        async with self._quick_lane:
            proved_slow: asyncio.Future[Any] = asyncio.Future()
            sandbox, trial = self._start_trial(grammar, proved_slow)
            try:
                await asyncio.wait([trial, proved_slow], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                trial.cancel()
                raise
        if trial.done():
            return sandbox, trial.result()
        if must_wait := self._slow_lane.locked():
            trial.cancel()
        self._num_slow += 1
        try:
            if self._num_slow > _MAX_SLOW:
                raise Overloaded("Too many grammars that are slow to compile are waiting")
            async with self._slow_lane:
                if must_wait:
                    sandbox, trial = self._start_trial(grammar, asyncio.Future())
                return sandbox, await trial
        finally:
            self._num_slow -= 1
            trial.cancel()

    def _start_trial(
        self, grammar: Grammar, proved_slow: asyncio.Future[Any]
    ) -> tuple[Sandbox, asyncio.Future[messages.Compiled]]:
        sandbox, self._spare = self._spare or Sandbox(self._factory), None

        def close_if_failed(trial: asyncio.Future[messages.Compiled]) -> None:
            if trial.cancelled() or trial.exception():
                sandbox.close()

        loop = asyncio.get_running_loop()
        on_slow = partial(loop.call_soon_threadsafe, proved_slow.set_result, None)
        trial = loop.run_in_executor(None, sandbox.compile, grammar, on_slow)
        trial.add_done_callback(close_if_failed)
        return sandbox, trial


def _may_turn_costly(grammar: Grammar) -> bool:
    """Whether a caller wrote a long regular expression in it, or Lark, which can build one.

    The front bounds the patterns in schemas.
    """
    if grammar.kind is GrammarKind.TURN:
        answer = TurnGrammar.from_grammar(grammar).answer
        return answer is not None and _may_turn_costly(answer)
    is_long_regex = grammar.kind is GrammarKind.REGEX and len(grammar.text) > MAX_PATTERN_LENGTH
    return is_long_regex or grammar.kind is GrammarKind.LARK
