"""A scheduler wired straight to a fake shard, with its invariants checked at every plan."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.support.fake_shard import Fake, FakeWorker
from tgi_py.front.scheduler.scheduler import Scheduler
from tgi_py.front.scheduler.sequence import Sequence
from tgi_py.protocol.packing import pack, unpack_plan
from tgi_py.protocol.request import LogprobOptions, Request


@dataclass(eq=False)
class Job:
    """The owner of a test's sequence, which collects what was delivered to it."""

    sequence: Sequence = None
    tokens: list = field(default_factory=list)
    num_cached_tokens: list = field(default_factory=list)  # at each admission
    ended: bool = False


class Rig:
    """A scheduler and a fake shard, with `depth` steps in flight between them."""

    def __init__(self, depth=2, **fake):
        self.depth = depth
        self.worker = FakeWorker(Fake(**{"audits": True} | fake))
        self.scheduler = Scheduler(self.worker.capabilities)
        self.in_flight = deque()
        self.steps = []

    def add(self, prompt, new, adapter=-1, key=None, scores=False, eos_token_ids=(), **fields):
        job = Job()
        options = LogprobOptions(prompt_logprobs=scores)
        request = Request(prompt=prompt, logprob_options=options, **fields)
        key = key or bytes([adapter + 1])
        job.sequence = Sequence(job, request, len(prompt) + new, eos_token_ids, adapter, key)
        self.scheduler.add(job.sequence)
        return job

    def tick(self):
        """Fills the pipeline and commits one step. Returns whether there was one."""
        while len(self.in_flight) < self.depth and (step := self.scheduler.plan()):
            self.in_flight.append(step)
            self.steps.append(step)
            for sequence, admit in zip(step.admitted, step.plan.admits, strict=True):
                sequence.owner.num_cached_tokens.append(admit.num_cached_tokens)
            self.audit()
        if not self.in_flight:
            return False
        step = self.in_flight.popleft()
        (result,) = self.worker.step(unpack_plan(pack(step.plan)))
        for job, row in self.scheduler.commit(step, result):
            assert not job.ended
            job.tokens += row.tokens
            job.ended = bool(row.finish or row.error)
        return True

    def finish(self, max_steps=20_000):
        for _ in range(max_steps):
            if not self.tick():
                break
        assert not self.scheduler.waiting and not self.scheduler.running
        assert self.scheduler.kv_cache.usage == 0
        assert not self.worker.slots

    def crash(self):
        self.in_flight.clear()
        self.worker = FakeWorker(self.worker.fake)
        lost = {run.sequence for run in self.scheduler.running}
        culprit = self.scheduler.requeue_after_crash(lost, has_other_cause=False)
        return culprit and culprit.owner

    def audit(self):
        """No block or state is lost, and none that may still be written is shared."""
        running, cache = self.scheduler.running, self.scheduler.kv_cache
        size = self.worker.fake.block_size
        ref_counts = audit_pool(cache.pool, [block for run in running for block in run.kv.blocks])
        assert len({run.slot for run in running}) == len(running)
        for run in running:
            assert run.kv.capacity <= len(run.kv.blocks) * size
            num_generated = 0 if run.num_prompt_left else len(run.sequence.tokens) - 1
            unwritten = run.kv.blocks[max(run.num_scheduled, num_generated) // size :]
            assert all(ref_counts[block] == 1 for block in unwritten)
        for index, group in enumerate(cache.windows):
            audit_pool(group.pool, [b for run in running for b in run.kv.windows[index].blocks])
        if cache.states:
            entries = list(cache.states.unwritten)
            for held in (run.kv.states for run in running):
                entries += [held.live, held.latest, *(order.state for order in held.ordered)]
            ref_counts = audit_pool(cache.states.pool, [e for e in entries if e is not None])
            assert set(ref_counts.values()) <= {1}

    def run(self, prompt, new=4, **options):
        """Runs one request to its end."""
        job = self.add(prompt, new, **options)
        self.finish()
        return job

    def prompt_tokens(self):
        return sum(step.num_prefill_tokens for step in self.steps)


def audit_pool(pool, references):
    ref_counts = Counter(references)
    assert ref_counts == pool._ref_counts
    blocks = [*ref_counts, *pool._free, *pool._evictable, *pool._expendable]
    assert sorted(blocks) == list(range(pool._num_ever_used))
    return ref_counts


def share_of_turns_hit(rig, num_chats):
    """Runs chats side by side, whose template drops the generation prompt and the reasoning."""
    rng, hits = random.Random(0), []

    def ask(history, turn):
        prompt = history + rng.choices(range(99), k=40)
        return rig.add([*prompt, 7, 7], rng.randint(30, 150)), prompt, turn

    chats = [ask(rng.choices(range(99), k=60), 0) for _ in range(num_chats)]
    while chats:
        rig.tick()
        for job, prompt, turn in [chat for chat in chats if chat[0].ended]:
            chats.remove((job, prompt, turn))
            if turn:  # within two blocks of the last prompt's end
                hits.append(job.num_cached_tokens[0] >= len(prompt) - 50 - 32)
            if turn < 3:
                chats.append(ask(prompt + job.tokens[-10:], turn + 1))
    return sum(hits) / len(hits)
