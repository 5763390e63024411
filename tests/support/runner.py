"""Runs a `ModelWorker` under the real scheduler, in this process and with no server.

driver = Driver(folder, kernels="reference")
[out] = driver.generate([[1, 2, 3]], 8, chunk=2, logprob_options=LogprobOptions(top_n=2))

`Driver.generate` runs one batch to its end. A `SchedulerLoop` lets a test act between steps.
"""

import math
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import chain, islice

from msgspec.structs import replace

from tests.support.loading import load_on, prepare_load
from tgi_py.front.scheduler.scheduler import Scheduler
from tgi_py.front.scheduler.sequence import Sequence
from tgi_py.protocol.request import Request
from tgi_py.protocol.step import NO_ADAPTER
from tgi_py.shard.worker import ModelWorker

_SHUFFLED_BLOCKS = 32  # block ids are permuted within runs of this many


@dataclass
class Generated:
    """All that one request has produced so far."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    prompt_top: list = field(default_factory=list)
    finish: str | None = None
    error: str | None = None

    def extend(self, row):
        assert not (self.finish or self.error), "a request went on after its end"
        self.tokens += row.tokens
        self.logprobs += row.logprobs
        self.top += row.top or []
        self.finish, self.error = row.finish, row.error


class Driver:
    """A loaded model in a worker, with counts of what has happened to its requests.

    `adjust(model)` may change the model before its first step. `ops` overrides the back end.
    """

    def __init__(self, folder, adjust=None, ops=None, **flags):
        self.load, self.tokenizer = prepare_load(folder, **flags)
        self.model = load_on(self.load, ops)
        if adjust:
            adjust(self.model)
        self.worker = ModelWorker()
        self.capabilities = self.worker.init_runtime(self.model, self.load, lambda progress: None)
        self.steps = 0  # plans that had a row
        self.num_planned_ahead = 0  # plans made while an earlier result was still out
        self.num_draft_tokens = 0
        self.num_accepted_drafts = 0
        self.num_cached_tokens = 0
        self.num_preemptions = 0
        self.num_encodes = 0  # images that went through the vision tower, to its end

    def generate(
        self, prompts, new_tokens, *, chunk=None, each=None, repeats=0, blocks=None, **fields
    ):
        """Runs the prompts together, starting from an empty prefix cache.

        `chunk` lowers a step's token budget, and `blocks` the size of the KV pool. `repeats` is
        how many extra decode steps one plan may run. `fields` apply to all prompts and `each` has
        a dict of them per prompt: see `_add`.
        """
        budget = self.capabilities.max_step_tokens
        loop = SchedulerLoop(
            self,
            max_step_tokens=min(chunk or budget, budget),
            max_extra_steps=repeats,
            blocks=blocks or self.capabilities.blocks,
        )
        outs = [
            _add(loop, list(prompt), new_tokens, **fields | own_fields)
            for prompt, own_fields in zip(prompts, each or [{}] * len(prompts), strict=True)
        ]
        loop.finish()
        assert all(out.finish or out.error for out in outs), "a request does not fit the pool"
        return outs


def _add(
    loop,
    prompt,
    new_tokens,
    *,
    tokens=None,
    eos_token_ids=(),
    adapter_slot=NO_ADAPTER,
    **request_fields,
):
    """`tokens` resumes a request: it is the prompt and what had been generated."""
    request = Request(prompt=prompt, max_new_tokens=new_tokens, **request_fields)
    return loop.add(request, adapter_slot, eos_token_ids, tokens)


class SchedulerLoop:
    """The engine's step loop without its event loop: it plans before the last result is in.

    `limits` override the `Capabilities` that the scheduler is given.
    """

    def __init__(self, driver, **limits):
        self.driver, self.worker = driver, driver.worker
        self.in_flight = deque()
        capabilities = replace(driver.capabilities, **limits)
        self._scheduler = Scheduler(capabilities)
        self._sequences = {}  # by the id of their `Generated`
        self._encode = None  # the image in the vision tower, and its slices
        size = min(capabilities.blocks, _SHUFFLED_BLOCKS)
        self._block_order = random.Random(0).sample(range(size), size)
        self._num_shuffled = capabilities.blocks // size * size

    def add(self, request, adapter_slot=NO_ADAPTER, eos_token_ids=(), tokens=None):
        """Returns the `Generated` that later steps fill in."""
        if grammar := request.grammar:  # as the engine does first, but with no sandbox
            self.worker.grammars.put(0, grammar, self.worker.grammars.compiler.compile(grammar))
        out = Generated()
        sequence = Sequence(
            out,
            request,
            len(request.prompt) + request.max_new_tokens,
            eos_token_ids=eos_token_ids,
            adapter_slot=adapter_slot,
            adapter_key=b"" if adapter_slot == NO_ADAPTER else adapter_slot.to_bytes(2),
        )
        sequence.tokens[:] = tokens or request.prompt
        # The scheduler gathers these itself, and starts them again after a preemption.
        out.prompt_logprobs, out.prompt_top = sequence.prompt_logprobs, sequence.prompt_top
        self._scheduler.add(sequence)
        self._sequences[id(out)] = sequence
        return out

    def cancel(self, out):
        self._scheduler.remove(self._sequences[id(out)])

    def step(self):
        """Sends the next plan, or with none waits for those in flight. False once idle."""
        driver, step = self.driver, self._scheduler.plan()
        busy = bool(step or self.in_flight or len(self._scheduler.images))
        for result in self._send(step) if step else self.worker.flush():
            driver.num_draft_tokens += result.num_draft_tokens
            for out, row in self._scheduler.commit(self.in_flight.popleft(), result):
                driver.num_accepted_drafts += row.accepted_drafts
                out.extend(row)
        self._encode_slices()
        return busy

    def finish(self):
        while self.step():
            pass

    def crash(self):
        """As a restart of the shards: results in flight are lost, and so is every state.

        Returns the `Generated` of the request that was blamed and dropped, if one was.
        """
        self.worker.flush()
        self.in_flight.clear()
        self.worker.image_cache.by_digest.clear()
        self._encode = None
        if self.driver.capabilities.states:
            for tensor in chain.from_iterable(self.driver.model.caches.states.values()):
                tensor.fill_(math.nan)
        lost = {run.sequence for run in self._scheduler.running}
        culprit = self._scheduler.requeue_after_crash(lost, has_other_cause=False)
        return culprit and culprit.owner

    def _encode_slices(self, count=8):
        """As the engine's `ImageLoop` and the shard's thread: a few slices between two steps."""
        images = self._scheduler.images
        if not (self._encode and images.is_wanted(self._encode[0])):
            image = images.next_encode()
            self._encode = image and (image, self.worker.encode_image(images.message(image)))
        if self._encode and len(list(islice(self._encode[1], count))) < count:
            images.add(self._encode[0])
            self.driver.num_encodes += 1
            self._encode = None

    def _send(self, step):
        driver, plan = self.driver, step.plan
        driver.steps += bool(plan.rows)
        driver.num_planned_ahead += bool(self.in_flight)
        driver.num_preemptions += step.preempted
        driver.num_cached_tokens += sum(admit.num_cached_tokens for admit in plan.admits)
        self.in_flight.append(step)
        new_blocks = [(slot, self._shuffled(block)) for slot, block in plan.new_blocks]
        seconds = 60 if plan.seconds else 0  # so that the machine's speed ends no repeat
        plan = replace(plan, new_blocks=new_blocks, seconds=seconds)
        # Reversed, so that a layer which took another group's table would not find its blocks.
        last = {window: count - 1 for window, count in driver.capabilities.window_blocks.items()}
        plan.new_window_blocks = {
            window: [(slot, index, last[window] - block) for slot, index, block in cells]
            for window, cells in plan.new_window_blocks.items()
        }
        return self.worker.step(plan)

    def _shuffled(self, block):
        """A fresh pool hands out 0, 1, 2..., which would hide a kernel that ignores the table."""
        if block >= self._num_shuffled:
            return block
        offset = block % len(self._block_order)
        return block - offset + self._block_order[offset]
