"""A shard with no model. It keeps a real paged cache, so a wrong block gives wrong tokens.

`python -m tests.support.fake_shard serve ...` is `tgi-py serve` on such shards.
"""

import os
import signal
import sys
import threading
import time
from array import array
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from tests.support.fake_groups import FakeGroups, FakeRow
from tgi_py.errors import InvalidRequest
from tgi_py.protocol.media import bidirectional_ranges
from tgi_py.protocol.request import FinishReason
from tgi_py.protocol.step import Admit, RowResult, StepResult
from tgi_py.protocol.worker import Capabilities, LoadProgress
from tgi_py.specs.vision.spec import SpanAttention

VARIABLE = "FAKE_SHARD"
FIRST_ID, ID_COUNT = 300, 16  # plain tokens, in the tiny tokenizer too
# An image whose first byte is one of these is never done, cannot be encoded, or kills the shard.
ENDLESS, BROKEN, FATAL = 251, 252, 253


class Fake(msgspec.Struct, kw_only=True):
    """How the fake behaves. Without a script, its tokens are those of `continuation`."""

    # (cue, answer): a prompt that holds the cue's ids gets the answer, then an end token.
    scripts: list[tuple[list[int], list[int]]] = []
    step_seconds: float = 0.0
    block_size: int = 16
    blocks: int = 4096
    window_blocks: dict[int, int] = {}
    states: int = 0
    slots: int = 256
    max_length: int = 4096
    max_step_tokens: int = 512
    min_prefill_tokens: int = 0
    max_drafts: int = 0
    max_extra_steps: int = 0  # it takes them as drafts
    prefix_caching: bool = True
    rope_fixed_until: int | None = None
    adapter_slots: int = 0
    holds_back: bool = False  # keeps one result back, as a GPU does
    audits: bool = False  # checks every cached token at every row
    crash_on: int | None = None  # a token id that kills the shard which computes it
    hang_on: int | None = None
    exhaust_on: int | None = None  # raises MemoryError
    fail_on: int | None = None  # a token id that fails its row
    image_cache_bytes: int = 0  # it takes images if this is set; a token of one takes a byte
    span_attention: SpanAttention = SpanAttention.CAUSAL
    image_faults: bool = True  # whether `ENDLESS`, `BROKEN` and `FATAL` have their effects
    tower_log: str = os.devnull  # gets a line when an `ENDLESS` image starts, and when it stops
    load_gate: str = ""  # a load waits for as long as this path exists
    load_signal: int | None = None  # the shard gets this signal while it loads,
    load_signal_if: str = "/"  # if this path exists


def _mix(state, token):
    return (state * 6364136223846793005 + token + 1) % (1 << 61)


def _image_value(admit, position):
    """What an image adds to the token at a position, so that another's KV gives wrong tokens."""
    inside = (span for span in admit.images if span.start <= position < span.end)
    return sum(int.from_bytes(span.digest[:6]) for span in inside) if admit.images else 0


def _sample(state, seed=0):
    return FIRST_ID + (_mix(state, seed) * 2654435761 >> 40) % ID_COUNT


def continuation(prompt, count, salt=0, seed=0):
    """The tokens that follow a prompt. `salt` is the adapter slot + 1, plus any RoPE length."""
    state, tokens = salt, list(prompt)
    for position in range(len(prompt) + count - 1):
        state = _mix(state, tokens[position])
        if position == len(tokens) - 1:
            tokens.append(_sample(state, seed))
    return tokens[len(prompt) :]


@dataclass
class _Slot:
    """The state of the request in one batch slot."""

    admit: Admit
    salt: int
    script: list | None
    computed: int
    written: int = 0  # the end of its last row, rejected drafts included
    table: list = field(default_factory=list)
    halted: bool = False


class FakeWorker:
    """A worker whose next token is a hash of what its paged cache holds."""

    def __init__(self, fake):
        self.fake = fake
        self.slots = {}
        self.images = {}  # the bytes of each resident one, by digest
        self._cache = {}
        self._grammars = {}
        self._groups = FakeGroups(fake.block_size, fake.window_blocks, fake.states)
        self._pending = []
        self._drafted = 0
        self._eos_token_ids = (0,)
        self._rank = 0
        self._task = None
        self.capabilities = Capabilities(
            device="cpu",
            dtype="float32",
            summary="A fake shard",
            vocab_size=1 << 16,
            block_size=fake.block_size,
            blocks=fake.blocks,
            window_blocks=fake.window_blocks,
            states=fake.states,
            slots=fake.slots,
            max_length=min(fake.max_length, fake.blocks * fake.block_size),
            max_step_tokens=fake.max_step_tokens,
            min_prefill_tokens=fake.min_prefill_tokens,
            max_drafts=fake.max_drafts,
            max_extra_steps=fake.max_extra_steps,
            prefix_caching=fake.prefix_caching,
            rope_fixed_until=fake.rope_fixed_until,
            adapter_slots=fake.adapter_slots,
            adapter_bytes=1 << 30,
            takes_images=fake.image_cache_bytes > 0,
            image_cache_bytes=fake.image_cache_bytes,
            image_token_bytes=1,
            span_attention=fake.span_attention,
        )

    def load(self, load, report):
        report(LoadProgress("loading weights"))
        while os.path.exists(self.fake.load_gate):
            time.sleep(0.02)
        if self.fake.load_signal and Path(self.fake.load_signal_if).exists():
            time.sleep(0.5)  # for the report to get out
            signal.signal(signal.SIGILL, signal.SIG_DFL)  # nothing on stderr
            os.kill(os.getpid(), self.fake.load_signal)
        self._eos_token_ids, self._rank = load.eos_token_ids, load.rank
        self._task = load.spec and load.spec.task
        vocab_size = (load.spec or self.capabilities).vocab_size
        return msgspec.structs.replace(self.capabilities, vocab_size=vocab_size)

    def step(self, plan):
        fake, start_time = self.fake, time.perf_counter()
        for slot in plan.freed_slots:
            del self.slots[slot]
        for admit in plan.admits:
            self._admit(admit)
        for slot, block in plan.new_blocks:
            assert 0 <= block < fake.blocks
            self.slots[slot].table.append(block)
        tokens = sum(max_tokens for _, max_tokens in plan.rows)
        assert tokens <= fake.max_step_tokens
        self._drafted = 0
        rows = self._run_rows(plan)
        if fake.step_seconds:
            time.sleep(fake.step_seconds)
        results = self.flush()
        self._pending = [
            StepResult(
                rows=rows, seconds=time.perf_counter() - start_time, num_draft_tokens=self._drafted
            )
        ]
        return results if fake.holds_back else self.flush()

    def ready(self):
        return True

    def flush(self):
        pending, self._pending = self._pending, []
        return pending

    def encode_image(self, image):
        self.images = {digest: self.images[digest] for digest in image.keep}
        yield
        fault = image.pixels.data[0] if self.fake.image_faults else None
        if fault == FATAL:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == BROKEN:
            raise MemoryError
        if fault == ENDLESS:
            with open(self.fake.tower_log, "a", buffering=1) as log:
                log.write("started\n")
                try:
                    while True:
                        yield time.sleep(0.005)
                finally:
                    log.write("stopped\n")
        self.images[image.pixels.digest] = image.num_tokens
        assert sum(self.images.values()) <= self.fake.image_cache_bytes

    async def compile_grammar(self, id, grammar):
        if "nope" in grammar.text:
            raise InvalidRequest("the grammar is not valid", field="grammar")
        names_a_file = grammar.text.startswith("/") and os.path.isfile(grammar.text)
        if "crash" in grammar.text or names_a_file:
            os.kill(os.getpid(), signal.SIGKILL)
        self._grammars[id] = grammar
        return len(grammar.text)

    def evict_grammar(self, id):
        self._grammars.pop(id, None)

    def load_adapter(self, slot, adapter):
        return len(adapter)

    def evict_adapter(self, slot):
        pass

    def _run_rows(self, plan):
        slots = [self.slots[index] for index, _ in plan.rows]
        for slot, (_, max_tokens) in zip(slots, plan.rows, strict=True):
            if spans := slot.admit.images:
                ranges = bidirectional_ranges(
                    self.fake.span_attention, spans, slot.admit.prompt_length
                )
                assert not any(slot.computed + max_tokens in each[1:] for each in ranges)
        if not (self.fake.window_blocks or self.fake.states):
            return [self._run(slot, row[1]) for slot, row in zip(slots, plan.rows, strict=True)]
        results, ran = [], []
        for slot, (index, max_tokens) in zip(slots, plan.rows, strict=True):
            start, halted = slot.computed, slot.halted
            is_decode = start == len(slot.admit.tokens) - 1
            results.append(self._run(slot, max_tokens))
            if not halted:
                end = max(slot.computed, slot.written)
                ran.append(FakeRow(index, start, end, is_decode, partial(self._value, slot)))
        self._groups.apply(plan)
        self._groups.run(ran)
        return results

    def _value(self, slot, position):
        return self._cache[self._cell(slot, position)]

    def _admit(self, admit):
        assert admit.slot not in self.slots and 0 <= admit.slot < self.fake.slots
        assert admit.grammar is None or self._rank or admit.grammar in [*self._grammars.values()]
        assert admit.num_cached_tokens < len(admit.tokens) <= admit.max_length
        assert not (admit.num_cached_tokens and admit.logprob_options.prompt_logprobs)
        for span in admit.images:
            assert span.end <= admit.num_cached_tokens or span.digest in self.images
        prompt, salt = admit.tokens[: admit.prompt_length], admit.adapter_slot + 1
        if len(prompt) > (self.fake.rope_fixed_until or len(prompt)):
            salt += len(prompt)
        scripts = (
            answer
            for cue, answer in self.fake.scripts
            if any(prompt[at : at + len(cue)] == cue for at in range(len(prompt)))
        )
        self.slots[admit.slot] = _Slot(admit, salt, next(scripts, None), admit.num_cached_tokens)

    def _cell(self, slot, position):
        index, offset = divmod(position, self.fake.block_size)
        return slot.table[index] * self.fake.block_size + offset

    def _compute(self, slot):
        """Caches the next token, from the cell before it."""
        position = slot.computed
        token = slot.admit.tokens[position]
        if token == self.fake.crash_on:
            os.kill(os.getpid(), signal.SIGKILL)
        if token == self.fake.hang_on:
            threading.Event().wait()
        if token == self.fake.exhaust_on:
            raise MemoryError
        before = self._cache[self._cell(slot, position - 1)] if position else slot.salt
        token += _image_value(slot.admit, position)
        state = self._cache[self._cell(slot, position)] = _mix(before, token)
        slot.computed += 1
        return state

    def _audit(self, slot):
        state = slot.salt
        for position in range(slot.computed):
            state = _mix(state, slot.admit.tokens[position] + _image_value(slot.admit, position))
            assert self._cache[self._cell(slot, position)] == state

    def _run(self, slot, max_tokens):
        admit, row = slot.admit, RowResult([], [])
        if slot.halted:
            return row
        if self.fake.audits:
            self._audit(slot)
        tokens, start = admit.tokens, slot.computed
        count = min(max_tokens, len(tokens) - start)
        for _ in range(count):
            state = self._compute(slot)
        if admit.logprob_options.prompt_logprobs and start < admit.prompt_length:
            scored = range(start + 1, min(start + count + 1, admit.prompt_length))
            row.prompt_logprobs = [-position / 8 for position in scored]
            if admit.logprob_options.top_n:
                row.prompt_top = [self._top(admit, tokens[position]) for position in scored]
        if admit.pooling:
            is_per_token = admit.pooling.per_token or not self._task.pooling
            num_vectors = count if is_per_token else int(slot.computed == len(tokens))
            values = array("f", range(1, self._task.dimensions + 1))
            row.pooled = values.tobytes() * num_vectors
        if slot.computed < len(tokens):
            return row
        if self.fake.fail_on in tokens[start:]:
            row.error = "the row failed"
        elif len(tokens) == admit.max_length:
            row.finish = FinishReason.LENGTH
        else:
            self._decode(slot, state, min(max_tokens, admit.max_length - len(tokens)) - count, row)
        slot.halted = bool(row.finish or row.error)
        return row

    def _decode(self, slot, state, drafts, row):
        """Samples a token, then accepts some of the drafts. The others leave rubbish behind."""
        admit, first = slot.admit, slot.computed
        self._drafted += max(0, drafts)
        slot.written = first + drafts
        for position in range(first, first + drafts):
            self._cache[self._cell(slot, position)] = -1
        for accepted in range(1 + (state % (drafts + 1) if drafts > 0 else 0)):
            token = self._choose(slot, self._compute(slot) if accepted else state)
            admit.tokens.append(token)
            row.tokens.append(token)
            row.logprobs.append(-0.25)
            if len(admit.tokens) == admit.max_length:
                row.finish = FinishReason.LENGTH
            elif token in admit.eos_token_ids:
                row.finish = FinishReason.EOS
                break
        row.accepted_drafts = len(row.tokens) - 1
        if admit.logprob_options.top_n:
            row.top = [self._top(admit, token) for token in row.tokens]

    def _choose(self, slot, state):
        admit = slot.admit
        if slot.script is None:
            return _sample(state, admit.sampling.seed if admit.sampling.temperature else 0)
        index = len(admit.tokens) - admit.prompt_length
        return slot.script[index] if index < len(slot.script) else self._eos_token_ids[0]

    def _top(self, admit, token):
        return [(token + rank, -0.25 - 2 * rank) for rank in range(admit.logprob_options.top_n)]


if __name__ == "__main__":
    if sys.argv[1].isdigit():  # a shard is given its socket
        from tgi_py.shard.__main__ import serve

        serve(lambda: FakeWorker(msgspec.json.decode(os.environ[VARIABLE], type=Fake)))
    else:
        from tgi_py.cli.main import main
        from tgi_py.front.shards import process

        process.SHARD_MODULE = "tests.support.fake_shard"
        main()
