"""Drives a `ModelWorker` in this process, with no server.

driver = Driver(folder, kernels="reference")
[out] = driver.generate([[1, 2, 3]], 8, chunk=2, report=Report(prompt_logprobs=True))

`Driver.generate` writes its own plans. `Scheduled` takes them from the real scheduler.
"""

import random
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from tests.support.loading import load_on, prepare_load
from tgi_py.front.scheduler.scheduler import Scheduler
from tgi_py.front.scheduler.sequence import Sequence
from tgi_py.protocol.step import NO_ADAPTER, Admit, StepPlan
from tgi_py.shard.worker import ModelWorker


@dataclass
class Generated:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    prompt_top: list = field(default_factory=list)
    finish: str | None = None
    error: str | None = None

    def take(self, row):
        for name in ("tokens", "logprobs", "top", "prompt_logprobs", "prompt_top"):
            getattr(self, name).extend(getattr(row, name) or [])
        self.finish, self.error = self.finish or row.finish, self.error or row.error


class Driver:
    """`adjust(model)` may change the model before its first step. `ops` overrides the back end."""

    def __init__(self, folder, adjust=None, ops=None, **flags):
        self.load, self.tokenizer = prepare_load(folder, **flags)
        self.model = load_on(self.load, ops)
        if adjust:
            adjust(self.model)
        self.worker = ModelWorker()
        self.capabilities = self.worker.init_runtime(self.model, self.load, lambda progress: None)
        self.steps = self.num_draft_tokens = 0

    def generate(self, prompts, new_tokens, *, chunk=None, each=None, repeats=0, **fields):
        """Runs the prompts as one batch, on shuffled blocks, a plan ahead of the results.

        `fields` are `Admit`'s for all prompts, and `each` has a dict of them for each one.
        """
        can = self.capabilities
        admits = [
            Admit(
                **{
                    "slot": slot,
                    "tokens": list(prompt),
                    "prompt_length": len(prompt),
                    "num_cached_tokens": 0,
                    "max_length": len(prompt) + new_tokens,
                    "eos_token_ids": (),
                }
                | fields
                | (each[slot] if each else {})
            )
            for slot, prompt in enumerate(prompts)
        ]
        owners = [a.slot for a in admits for _ in range(0, a.max_length, can.block_size)]
        blocks = random.Random(0).sample(range(len(owners)), len(owners))
        assert len(blocks) <= can.blocks
        plan = StepPlan(admits=admits, new_blocks=list(zip(owners, blocks, strict=True)))
        outs = [Generated() for _ in admits]
        unplanned = {a.slot: len(a.tokens) for a in admits}
        in_flight = []
        while unplanned:
            budget, streaming = can.max_step_tokens, not any(unplanned.values())
            for slot, left in unplanned.items():
                if most := min(min(left, chunk or left) or 1 + can.max_drafts + repeats, budget):
                    plan.rows.append((slot, most))
                    unplanned[slot] = max(0, left - most)
                    budget -= most
            plan.seconds = 60 if repeats and streaming else 0
            in_flight.append(plan)
            for result in self.worker.step(plan):
                self._take(in_flight.pop(0), result, outs, unplanned)
            plan = StepPlan()
        for result in self.worker.flush():
            self._take(in_flight.pop(0), result, outs, unplanned)
        return outs

    def _take(self, plan, result, outs, unplanned):
        self.steps += 1
        self.num_draft_tokens += result.num_draft_tokens
        for (slot, _), row in zip(plan.rows, result.rows, strict=True):
            outs[slot].take(row)
            if row.finish or row.error:
                assert slot in unplanned, "a slot ended twice"
                del unplanned[slot]


class Scheduled:
    """A driver's worker under the real scheduler, which plans before the last result is in."""

    def __init__(self, driver):
        self.worker = driver.worker
        self.scheduler = Scheduler(driver.capabilities)
        self.in_flight = deque()
        self.planned_ahead = self.preempted = self.num_draft_tokens = self.accepted = (
            self.num_cached_tokens
        ) = 0

    def add(self, request, adapter_slot=NO_ADAPTER):
        """Returns the `Generated` that later steps fill in."""
        out, length = Generated(), len(request.prompt) + request.max_new_tokens
        key = b"" if adapter_slot == NO_ADAPTER else bytes([adapter_slot])
        sequence = Sequence(out, request, length, adapter_slot=adapter_slot, adapter_key=key)
        out.prompt_logprobs, out.prompt_top = sequence.prompt_logprobs, sequence.prompt_top
        self.scheduler.add(sequence)
        return out

    def step(self):
        """Sends the next plan, or with none waits for those in flight. False once idle."""
        step = self.scheduler.plan()
        busy = bool(step or self.in_flight)
        if step:
            self.planned_ahead += bool(self.in_flight)
            self.preempted += step.preempted
            self.num_cached_tokens += sum(admit.num_cached_tokens for admit in step.plan.admits)
            self.in_flight.append(step)
        for result in self.worker.step(step.plan) if step else self.worker.flush():
            self.num_draft_tokens += result.num_draft_tokens
            for out, row in self.scheduler.commit(self.in_flight.popleft(), result):
                self.accepted += row.accepted_drafts
                out.take(replace(row, prompt_logprobs=None, prompt_top=None))  # in the sequence
        return busy

    def finish(self):
        while self.step():
            pass
