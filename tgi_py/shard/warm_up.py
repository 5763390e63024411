"""Warm-up: compiles kernels, captures CUDA graphs, and gives the memory left to the caches.

Every step shape runs twice. A profiling pass on pools of one block shows how much memory the
kernels and graphs leave. Then the real pools are allocated, and the graphs are captured on them.
"""

from dataclasses import dataclass, replace

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.decoder import Decoder
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress, ProgressCallback
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.pooling import warm_up_pooler
from tgi_py.shard.pools import PoolPlanner
from tgi_py.shard.sampling.sampler import Sampler
from tgi_py.shard.sizing import BatchLimits, image_cache_size, max_sequence_length, spare_memory
from tgi_py.shard.speculation.model_proposer import ModelProposer
from tgi_py.shard.tensor_parallel import TensorParallelGroup
from tgi_py.shard.transfer import reserve_staging
from tgi_py.specs.caches import PoolSizes
from tgi_py.specs.pooling import TaskKind


@dataclass(frozen=True, slots=True)
class WarmedModel:
    """A model runner and sampler that are ready for steps, with the sizes that all ranks share."""

    model_runner: ModelRunner
    sampler: Sampler
    pools: PoolSizes
    num_slots: int
    max_length: int
    adapter_bytes: int
    image_cache_bytes: int


def warm_up(
    model: LoadedModel,
    load: LoadRequest,
    limits: BatchLimits,
    group: TensorParallelGroup,
    report: ProgressCallback,
    proposer: ModelProposer | None = None,
) -> WarmedModel:
    """Every rank must call it, since it has collectives. Raises `Fault` if memory is short."""
    settings, runtime = load.settings, model.ops.runtime
    shapes = runtime.warm_up_shapes(limits.num_slots, limits.max_step_tokens, 1 + limits.max_drafts)
    has_adapters = limits.num_adapter_slots > 0 and load.may_load_adapters
    shapes = [shape for shape in shapes if has_adapters or not shape.adapters]
    if model.vision:  # image steps run eagerly, so one row of each length covers their kernels
        lone_rows = (shape for shape in shapes if shape.rows == 1 and not shape.adapters)
        shapes += dict.fromkeys([shape._replace(images=True) for shape in lone_rows])

    costs = model.cache_costs
    if proposer:
        costs = replace(costs, token_bytes=costs.token_bytes + proposer.kv_token_bytes)
    planner = PoolPlanner(
        costs=costs,
        settings=settings,
        block_size=model.ops.block_size,
        max_length=model.max_length,
        num_slots=limits.num_slots,
        max_step_tokens=limits.max_step_tokens,
    )

    # The input buffers are allocated before the pool, so an estimate of it bounds their length.
    estimate = planner.plan(spare_memory(model, planner, load.local_size, 0)).blocks
    max_length = max_sequence_length(model, settings, group.all_reduce_min(max(estimate, 1)))
    model_runner = ModelRunner(
        model,
        limits.max_shape(shapes),
        limits.num_slots,
        max_length,
        group.is_leader,
        group.broadcast_features,
    )
    sampler = Sampler(model_runner, settings)

    model.allocate_cache(PoolSizes())
    _run_shapes(model_runner, shapes, report, "warming up kernels")
    if proposer:
        proposer.reserve(model_runner, limits.max_shape(shapes))
        proposer.allocate_cache(1)
        proposer.warm_up(shapes)
    if shapes:
        warm_up_pooler(model_runner, limits.max_step_tokens, has_adapters)
        model_runner.warm_up_matmuls()
    _warm_up_other_ops(model_runner, sampler, group)

    spare = spare_memory(model, planner, load.local_size, model_runner.logits.nbytes)
    image_cache_bytes = image_cache_size(model, settings, spare)
    if group.is_leader and not runtime.policy.host_visible:  # on a CPU, `spare` leaves room
        spare = max(0, spare - image_cache_bytes - model.image_scratch_bytes)
    adapter_bytes = int(spare * settings.adapter_memory_fraction) if has_adapters else 0
    pools = _smallest_of_ranks(planner.plan(spare - adapter_bytes), group)
    planner.check(pools)

    model_runner.drop_captures()  # they hold the addresses of the profiling pools
    model.allocate_cache(pools)
    _run_shapes(model_runner, shapes, report, "recording steps")
    if proposer:
        proposer.allocate_cache(pools.blocks)
        proposer.warm_up(shapes)
    _reserve_staging(model_runner, max_length)
    return WarmedModel(
        model_runner,
        sampler,
        pools,
        planner.usable_slots(pools),
        min(max_length, pools.blocks * model.ops.block_size),
        group.all_reduce_min(adapter_bytes),
        image_cache_bytes,
    )


def _smallest_of_ranks(pools: PoolSizes, group: TensorParallelGroup) -> PoolSizes:
    return PoolSizes(
        group.all_reduce_min(pools.blocks),
        {window: group.all_reduce_min(count) for window, count in pools.window_blocks.items()},
        group.all_reduce_min(pools.states),
    )


def _run_shapes(
    model_runner: ModelRunner, shapes: list[BatchShape], report: ProgressCallback, phase: str
) -> None:
    for done, shape in enumerate(shapes):
        report(LoadProgress(phase, done, len(shapes)))
        model_runner.warm_up(shape)


def _warm_up_other_ops(
    model_runner: ModelRunner, sampler: Sampler, group: TensorParallelGroup
) -> None:
    """Runs what a step does around its forward pass, so that this memory is measured too."""
    model_runner.inputs.fill([])
    model_runner.inputs.write(model_runner.inputs.block_table, [(0, 0, 0)])
    if isinstance(model := model_runner.model, Decoder) and model.tower:
        model.tower.warm_up()
    if not model.task.generates:
        return
    if group.is_leader:
        sampler.warm_up()
    group.broadcast_tokens(model_runner.tokens[:1])  # NCCL takes its memory on first use
    model_runner.append_sampled(1)


def _reserve_staging(model_runner: ModelRunner, max_length: int) -> None:
    """On an asynchronous device, pins buffers for the largest copy that a step can make."""
    runtime, vocab_size = model_runner.ops.runtime, model_runner.model.vocab_size
    logits = model_runner.logits
    if event := runtime.record_event():
        event.synchronize()  # so that the warm-up's own staging buffers are free again
        mask_words = len(logits) * -(-logits.shape[1] // 32)
        max_words = max(model_runner.inputs.num_words, max_length, vocab_size, mask_words)
        if (task := model_runner.model.task).kind is not TaskKind.GENERATE:
            max_words = max(max_words, len(model_runner.tokens) * task.dimensions)
        reserve_staging(runtime, max_words)
