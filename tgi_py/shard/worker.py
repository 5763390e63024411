"""A shard that serves a real model: it loads, sizes and warms it, then hands over to a runner."""

import gc
import threading
import time
from collections.abc import Callable

import torch

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.load import load_model
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities, LoadProgress
from tgi_py.shard.lora import LoraLoader
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.runner import Follower, Runner
from tgi_py.shard.sampling.grammars import GrammarCompiler
from tgi_py.shard.sampling.sampler import Sampler
from tgi_py.shard.sizing import Limits, longest_sequence, pool_blocks, spare_memory
from tgi_py.shard.tensor_parallel import TensorParallelGroup
from tgi_py.shard.transfer import reserve_staging

Report = Callable[[LoadProgress], None]


class ModelWorker:
    """A `core.worker.Worker`."""

    _runner: Runner | Follower
    _grammars: GrammarCompiler
    _adapters: LoraLoader
    _stepped = True

    def load(self, load: LoadRequest, report: Report) -> Capabilities:
        torch.set_grad_enabled(False)
        model = load_model(load, report)
        capabilities = self.init_runtime(model, load, report)
        if num_threads := model.ops.runtime.policy.torch_threads:
            torch.set_num_threads(num_threads)
        gc.freeze()  # else each full collection walks all of torch, in the middle of a step
        if load.rank == 0 and not load.settings.disable_grammar_support:
            threading.Thread(target=self._prepare_grammars, daemon=True).start()
        return capabilities

    def init_runtime(self, model: LoadedModel, load: LoadRequest, report: Report) -> Capabilities:
        """Readies a loaded model for steps."""
        settings, ops = load.settings, model.ops
        if load.world_size > 1:
            report(LoadProgress("joining the other shards"))
        group = TensorParallelGroup(load, ops.device)
        limits = Limits.of(model, settings)
        self._adapters = LoraLoader(model, limits.adapter_slots, settings)
        self._grammars = GrammarCompiler(load.tokenizer, model.vocab_size, load.eos_token_ids)

        shapes = ops.runtime.warm_up_shapes(limits.slots, limits.step_tokens, 1 + limits.drafts)
        shapes = [shape for shape in shapes if limits.adapter_slots or not shape.adapters]
        # The tables come before the pool, so a first estimate of it bounds their length.
        roughly = spare_memory(model, settings, load.local_size, 0) // model.block_bytes
        length = longest_sequence(model, settings, group.least(max(roughly, 1)))
        model_runner = ModelRunner(
            model, limits.largest_step(shapes), limits.slots, length, group.leads
        )
        sampler = Sampler(model_runner, settings)

        # A trial of every step and graph on a pool of one block, to measure what they leave.
        model.allocate_cache(1)
        _rehearse(model_runner, shapes, report, "warming up kernels")
        if shapes:
            model_runner.warm_matmuls()
        model_runner.inputs.fill([])
        model_runner.inputs.write(model_runner.inputs.block_table, [(0, 0, 0)])
        if group.leads:
            sampler.rehearse()
        group.share_tokens(model_runner.tokens[:1])  # NCCL takes its memory on first use
        model_runner.feed(1)

        spare = spare_memory(model, settings, load.local_size, model_runner.logits.nbytes)
        adapter_bytes = int(spare * settings.adapter_memory_fraction) if limits.adapter_slots else 0
        affordable = group.least((spare - adapter_bytes) // model.block_bytes)
        blocks = pool_blocks(model, settings, limits.slots, affordable)
        model_runner.drop_recordings()  # they hold the addresses of the trial's pool
        model.allocate_cache(blocks)
        _rehearse(model_runner, shapes, report, "recording steps")
        if event := ops.runtime.record_event():
            event.synchronize()  # the warm-up's staging buffers are free again
            mask_words = len(model_runner.logits) * -(-model.vocab_size // 32)
            reserve_staging(
                ops, max(model_runner.inputs.words, length, model.vocab_size, mask_words)
            )

        if group.leads:
            self._runner = Runner(model_runner, sampler, self._grammars, group, limits.drafts)
        else:
            self._runner = Follower(model_runner, group)
        return Capabilities(
            device=ops.device.type,
            dtype=str(ops.dtype).removeprefix("torch."),
            summary=model.summary,
            vocab_size=model.vocab_size,
            block_size=ops.block_size,
            blocks=blocks,
            slots=limits.slots,
            max_length=min(length, blocks * ops.block_size),
            max_step_tokens=limits.step_tokens,
            max_drafts=limits.drafts,
            max_extra_steps=ops.runtime.policy.max_extra_steps if load.world_size == 1 else 0,
            prefix_caching=model.paged,
            rope_fixed_until=model.rope_fixed_until,
            adapter_slots=limits.adapter_slots,
            adapter_bytes=group.least(adapter_bytes),
            weight_bytes=model.weight_bytes,
        )

    def step(self, plan: StepPlan) -> list[StepResult]:
        self._stepped = True
        return self._runner.step(plan)

    def ready(self) -> bool:
        return self._runner.ready()

    def flush(self) -> list[StepResult]:
        return self._runner.flush()

    def compile_grammar(self, grammar: Grammar) -> None:
        self._grammars.compile(grammar)

    def load_adapter(self, slot: int, adapter: bytes) -> int:
        return self._adapters.load(slot, adapter)

    def evict_adapter(self, slot: int) -> None:
        self._adapters.evict(slot)

    def _prepare_grammars(self) -> None:
        """In the first quiet second: neither the start nor a stream should wait for it."""
        while self._stepped:
            self._stepped = False
            time.sleep(1)
        self._grammars.prepare()


def _rehearse(
    model_runner: ModelRunner, shapes: list[BatchShape], report: Report, phase: str
) -> None:
    for done, shape in enumerate(shapes):
        report(LoadProgress(phase, done, len(shapes)))
        model_runner.rehearse(shape)
