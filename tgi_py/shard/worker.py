"""The `Worker` that serves a real model: it loads it, warms it up, and passes plans on."""

import gc
import threading
import time
from collections.abc import Generator

import torch

from tgi_py.models.load import load_model
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.request import Grammar
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities, LoadProgress, ProgressCallback
from tgi_py.shard.executor import FollowerExecutor, LeaderExecutor
from tgi_py.shard.grammars.store import GrammarStore
from tgi_py.shard.images.cache import ImageCache
from tgi_py.shard.lora import LoraLoader
from tgi_py.shard.sizing import BatchLimits, max_cached_blocks, max_cached_states
from tgi_py.shard.speculation.load import load_proposer
from tgi_py.shard.speculation.ngram import NgramProposer
from tgi_py.shard.speculation.speculator import Speculator
from tgi_py.shard.tensor_parallel import TensorParallelGroup
from tgi_py.shard.warm_up import warm_up
from tgi_py.specs.pooling import TaskKind
from tgi_py.specs.vision.spec import SpanAttention

# For `Capabilities.min_weight_bytes_per_second`, by where the weights are.
_HOST_WEIGHT_BYTES_PER_SECOND, _GPU_WEIGHT_BYTES_PER_SECOND = 5e9, 5e12


class ModelWorker:
    """One rank's model, executor, adapters and grammars. `protocol.worker.Worker` has its API."""

    _executor: LeaderExecutor | FollowerExecutor
    grammars: GrammarStore
    _adapters: LoraLoader
    image_cache: ImageCache
    _stepped_recently = True

    def load(self, load: LoadRequest, report: ProgressCallback) -> Capabilities:
        torch.set_grad_enabled(False)
        model = load_model(load, report)
        capabilities = self.init_runtime(model, load, report)
        if num_threads := model.ops.runtime.policy.torch_threads:
            torch.set_num_threads(num_threads)
        gc.freeze()  # else each full collection walks all of torch, in the middle of a step
        if load.rank == 0 and model.task.generates and not load.settings.disable_grammar_support:
            threading.Thread(target=self._warm_up_grammars_when_idle, daemon=True).start()
        return capabilities

    def init_runtime(
        self, model: LoadedModel, load: LoadRequest, report: ProgressCallback
    ) -> Capabilities:
        """Joins the other ranks and warms up a loaded model, after which it can run steps."""
        ops, policy = model.ops, model.ops.runtime.policy
        self.proposer = load_proposer(model, load, report)
        if load.world_size > 1:
            report(LoadProgress("joining the other shards"))
        group = TensorParallelGroup(load, ops.device)
        limits = BatchLimits.of(model, load.settings)
        self._adapters = LoraLoader(model, limits.num_adapter_slots, load.settings)
        self.grammars = GrammarStore(load.tokenizer, model.vocab_size, load.eos_token_ids)

        warmed = warm_up(model, load, limits, group, report, self.proposer)
        self.image_cache = warmed.model_runner.image_cache
        if group.is_leader:
            proposers = NgramProposer(policy.ridge_tokens), self.proposer
            speculator = Speculator([each for each in proposers if each], limits.max_drafts)
            self._executor = LeaderExecutor(
                warmed.model_runner, warmed.sampler, self.grammars, group, speculator
            )
        else:
            self._executor = FollowerExecutor(warmed.model_runner, group)
        needs_every_token = model.takes_whole_prompts or model.task.kind is TaskKind.CLASSIFY_TOKENS
        return Capabilities(
            device=ops.device.type,
            dtype=str(ops.dtype).removeprefix("torch."),
            summary=model.summary,
            vocab_size=model.vocab_size,
            block_size=ops.block_size,
            blocks=warmed.pools.blocks,
            window_blocks=dict(warmed.pools.window_blocks),
            states=warmed.pools.states,
            slots=warmed.num_slots,
            max_length=warmed.max_length,
            max_step_tokens=limits.max_step_tokens,
            min_prefill_tokens=policy.min_prefill_tokens,
            max_drafts=limits.max_drafts,
            # A follower runs each plan exactly once, so only a lone shard may take extra steps.
            max_extra_steps=policy.max_extra_steps if load.world_size == 1 else 0,
            prefix_caching=model.paged and not needs_every_token,
            chunked_prefill=not model.takes_whole_prompts,
            max_cached_blocks=max_cached_blocks(model, warmed.max_length),
            max_cached_states=max_cached_states(model, load.settings),
            rope_fixed_until=model.rope_fixed_until,
            adapter_slots=limits.num_adapter_slots,
            adapter_bytes=warmed.adapter_bytes,
            takes_images=model.image_token_bytes > 0,
            image_cache_bytes=warmed.image_cache_bytes,
            image_token_bytes=model.image_token_bytes,
            span_attention=model.vision.span_attention if model.vision else SpanAttention.CAUSAL,
            weight_bytes=model.weight_bytes,
            min_weight_bytes_per_second=(
                _HOST_WEIGHT_BYTES_PER_SECOND
                if policy.host_visible
                else _GPU_WEIGHT_BYTES_PER_SECOND
            ),
        )

    def step(self, plan: StepPlan) -> list[StepResult]:
        self._stepped_recently = True
        return self._executor.step(plan)

    def ready(self) -> bool:
        return self._executor.ready()

    def flush(self) -> list[StepResult]:
        return self._executor.flush()

    def encode_image(self, image: EncodeImage) -> Generator[None, None, None]:
        return self.image_cache.encode(image)

    async def compile_grammar(self, id: int, grammar: Grammar) -> int:
        return await self.grammars.add(id, grammar)

    def evict_grammar(self, id: int) -> None:
        self.grammars.evict(id)

    def load_adapter(self, slot: int, adapter: bytes) -> int:
        return self._adapters.load(slot, adapter)

    def evict_adapter(self, slot: int) -> None:
        self._adapters.evict(slot)

    def _warm_up_grammars_when_idle(self) -> None:
        """Waits for a second with no step, so that neither start-up nor a stream is delayed."""
        while self._stepped_recently:
            self._stepped_recently = False
            time.sleep(1)
        self.grammars.warm_up()
