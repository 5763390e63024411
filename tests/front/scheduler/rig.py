"""A scheduler wired straight to a fake shard, with its invariants checked at every plan."""

from collections import Counter, deque
from dataclasses import dataclass, field

from tests.support.fake_shard import Fake, FakeWorker
from tgi_py.front.scheduler.scheduler import Scheduler
from tgi_py.front.scheduler.sequence import Sequence
from tgi_py.protocol.packing import pack, unpack_plan
from tgi_py.protocol.request import LogprobOptions, Request


@dataclass(eq=False)
class Job:
    sequence: Sequence = None
    tokens: list = field(default_factory=list)
    num_cached_tokens: list = field(default_factory=list)  # at each admission
    ended: bool = False


class Rig:
    def __init__(self, depth=2, **fake):
        self.depth = depth
        self.worker = FakeWorker(Fake(audits=True, **fake))
        self.scheduler = Scheduler(self.worker.capabilities)
        self.flights = deque()
        self.steps = []

    def add(self, prompt, new, adapter=-1, key=None, scores=False, eos_token_ids=()):
        job = Job()
        request = Request(prompt=prompt, logprob_options=LogprobOptions(prompt_logprobs=scores))
        key = key or bytes([adapter + 1])
        job.sequence = Sequence(job, request, len(prompt) + new, eos_token_ids, adapter, key)
        self.scheduler.add(job.sequence)
        return job

    def tick(self):
        """Fills the pipeline and lands one step. Returns whether there was one."""
        while len(self.flights) < self.depth and (step := self.scheduler.plan()):
            self.flights.append(step)
            self.steps.append(step)
            for sequence, admit in zip(step.admitted, step.plan.admits, strict=True):
                sequence.owner.num_cached_tokens.append(admit.num_cached_tokens)
            self.audit()
        if not self.flights:
            return False
        step = self.flights.popleft()
        (result,) = self.worker.step(unpack_plan(pack(step.plan)))
        for job, row in self.scheduler.commit(step, result):
            assert not job.ended
            job.tokens += row.tokens
            job.ended = bool(row.finish or row.error)
        return True

    def finish(self, most_steps=20_000):
        for _ in range(most_steps):
            if not self.tick():
                break
        assert not self.scheduler.waiting and not self.scheduler.running
        assert self.scheduler.pool.held == 0
        assert not self.worker.slots

    def crash(self):
        self.flights.clear()
        self.worker = FakeWorker(self.worker.fake)
        culprit = self.scheduler.crashed()
        return culprit and culprit.owner

    def audit(self):
        """No block is lost, and none that may still be written has two holders."""
        running, pool = self.scheduler.running, self.scheduler.pool
        holders = Counter(block for run in running for block in run.blocks)
        assert holders == pool._holders
        assert sorted([*holders, *pool._free, *pool._idle]) == list(range(pool._touched))
        assert len({run.slot for run in running}) == len(running)
        for run in running:
            unwritten = run.blocks[run.filled // self.worker.fake.block_size :]
            assert all(holders[block] == 1 for block in unwritten)

    def prompt_tokens(self):
        return sum(step.prompt_tokens for step in self.steps)
