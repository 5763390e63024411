"""The LoRA adapter and the grammar that each request holds on the shards, through restarts too."""

from collections.abc import Callable, Container

from tgi_py.errors import RequestError
from tgi_py.front.engine.generation import Cancelled, Generation
from tgi_py.front.engine.grammar_cache import CachedGrammar, GrammarCache
from tgi_py.front.lora.registry import LoraRegistry
from tgi_py.front.lora.slots import LoraLease, MergedLora

_MAX_FAILED_RESTORES = 2

_Held = int | CachedGrammar  # an adapter's slot, or a grammar


class Leases:
    """Keeps each generation's adapter and grammar from being evicted until it has ended."""

    def __init__(self, adapters: LoraRegistry, grammars: GrammarCache) -> None:
        self._adapters, self._grammars = adapters, grammars
        self._adapter_leases: dict[Generation, LoraLease] = {}
        self._grammar_leases: dict[Generation, CachedGrammar] = {}
        self._last_restored: set[_Held] = set()  # at most one
        self._num_failed_restores = 0  # in a row, because the shards died

    async def acquire_grammar(self, generation: Generation) -> None:
        """Waits until the request's grammar is compiled, if it has one. Raises `RequestError`."""
        if not generation.request.grammar:
            return
        grammar = await self._grammars.acquire(generation.request.grammar)
        if generation.error:  # the engine stopped meanwhile
            self._grammars.release(grammar)
            raise generation.error
        self._grammar_leases[generation] = grammar

    async def acquire_adapter(self, generation: Generation, lora: MergedLora | None) -> None:
        """Waits for a LoRA slot, if the request has an adapter. Raises `RequestError`."""
        lease = await self._adapters.acquire(generation.request.adapter, lora)
        if generation.error:  # the engine stopped meanwhile
            if lease:
                lease.release()
            raise generation.error
        if lease:
            self._adapter_leases[generation] = lease
            generation.sequence.adapter_slot = lease.slot
            generation.sequence.adapter_key = lease.digest

    def detach(self, generation: Generation) -> Callable[[], None]:
        """Forgets a generation that has ended. Call the result once no step has its rows."""
        lease = self._adapter_leases.pop(generation, None)
        grammar = self._grammar_leases.pop(generation, None)
        if grammar and generation.error and not isinstance(generation.error, Cancelled):
            self._grammars.mark_stale(grammar)  # the failure may have ended its sandbox

        def release() -> None:
            if lease:
                lease.release()
            if grammar:
                self._grammars.release(grammar)

        return release

    async def restore(self) -> None:
        """Gives new shards the adapters and grammars in use, and fails the requests of any lost.

        If that keeps killing the shards, the requests of the one that was being loaded end, and
        not the server.
        """

        def note(loading: _Held) -> None:
            self._last_restored = {loading}

        if self._num_failed_restores >= _MAX_FAILED_RESTORES:
            self._fail(self._last_restored, "loading an adapter or a grammar crashed the model")
        self._num_failed_restores += 1
        lost_slots = await self._adapters.restore(note)
        lost_grammars = await self._grammars.restore(note)
        self._num_failed_restores = 0
        self._fail(lost_slots, "the adapter could not be loaded after a restart")
        self._fail(lost_grammars, "the grammar could not be compiled after a restart")

    def _fail(self, lost: Container[_Held], message: str) -> None:
        """Ends each generation that holds one of `lost`."""
        holders = {each for each, lease in self._adapter_leases.items() if lease.slot in lost}
        holders |= {each for each, grammar in self._grammar_leases.items() if grammar in lost}
        for generation in holders:
            generation.end(RequestError(message))
