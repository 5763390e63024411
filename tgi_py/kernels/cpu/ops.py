"""The CPU's `Ops`: each op chooses its kernel and divides its work into tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch, SamplingBatch
from tgi_py.kernels.cpu import storage
from tgi_py.kernels.cpu.blocks import pack_blocks
from tgi_py.kernels.cpu.codec import CpuMatrixCodec
from tgi_py.kernels.cpu.compact_storage import is_compactable, pack_compact
from tgi_py.kernels.cpu.context_splits import ContextSplits, token_args
from tgi_py.kernels.cpu.encoder import CpuEncoderOps
from tgi_py.kernels.cpu.latent import CpuLatentOps
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import load
from tgi_py.kernels.cpu.memory import Arena
from tgi_py.kernels.cpu.native import attention as paged_attention
from tgi_py.kernels.cpu.native import linear, lora, rope, routing, rows, sampling
from tgi_py.kernels.cpu.native.cache import NO_WINDOW, LayerArgs
from tgi_py.kernels.cpu.native.constants import (
    BLOCK,
    INTEGER_ROWS,
    LINE_WORDS,
    SEGMENT,
    STAGED_ROWS,
    STAGED_WORDS,
    STRIP,
    TILE_ROWS,
    WIDENING_ROWS,
)
from tgi_py.kernels.cpu.pool import BASE_UNIT, shared_pool
from tgi_py.kernels.cpu.quantizer import CpuQuantizer
from tgi_py.kernels.cpu.recurrent import CpuRecurrentOps
from tgi_py.kernels.cpu.runtime import CpuRuntime
from tgi_py.kernels.cpu.storage import CpuKvCache, CpuLoraBank, CpuMatrix
from tgi_py.kernels.cpu.target import CpuTarget, host
from tgi_py.kernels.cpu.word_storage import WORDS_UNIT, pack_words
from tgi_py.kernels.operands import AttentionParams, Blocks, NormParams, RouterParams, Weight
from tgi_py.kernels.ops import Ops
from tgi_py.specs.activation import Activation

# A band is the row tiles of a matmul's input that stay in a core's L2 cache while all the
# weights are read. With fewer rows in it, the weights would come from memory too often.
_BAND_BYTES = 320 << 10
_MIN_BAND_ROWS = 40
_CHUNK_QUERIES = 96  # queries that share one pass over a KV head


def _norm_args(norm: NormParams) -> rows.NormArgs:
    weight, bias = (
        x if x is None or x.dim() == 2 else x.expand(2, -1)  # a stride of 0: heads share it
        for x in (norm.weight, norm.bias)
    )
    return rows.NormArgs(weight, bias, norm.weight.shape[-1], norm.eps, norm.centered)


def _layer_args(attention: AttentionParams, cache: CpuKvCache) -> LayerArgs:
    size = attention.head_size
    return LayerArgs(
        cache.blocks,
        cache.scales,
        attention.kv_heads,
        attention.heads // attention.kv_heads,
        size,
        size + -size % BLOCK,
        attention.scale,
        min(attention.window or NO_WINDOW, NO_WINDOW),
        attention.cap or 0,
        attention.slopes,
        attention.chunked,
        attention.sinks,
    )


def _sampling_args(batch: SamplingBatch) -> sampling.SamplingArgs:
    return sampling.SamplingArgs(
        batch.sampling_params, batch.slots, batch.lengths, batch.penalty_start, batch.history
    )


class CpuOps(CpuEncoderOps, CpuLatentOps, CpuRecurrentOps, Ops):
    """`Ops` on compiled CPU kernels, with fp32 activations."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    block_size = BLOCK

    def __init__(
        self,
        kv_dtype: torch.dtype,
        threads: int,
        target: CpuTarget | None = None,
        *,
        float32: bool = False,
    ) -> None:
        """`float32` is --dtype float32, which a 32-bit cache implies: no rounding to 16 bits."""
        self._float32 = float32 or kv_dtype == torch.float32
        self.kv_dtype = kv_dtype
        self.threads = threads
        self.target = target or host()
        self._basics = load(BASE_UNIT, self.target)
        self._launch = Launcher(shared_pool(self.target, threads))
        self.runtime = CpuRuntime(self._launch)
        self._arena = Arena()
        # Whether a matmul's inputs may be rounded to 16-bit integers, which gains nothing on NEON.
        self._uses_words = not self._float32 and self.target.tiling.isa != "neon"
        self.quantizer = CpuQuantizer(self.target, self._launch)
        self.matrix_codec = CpuMatrixCodec(self.target, self._uses_words)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> CpuMatrix:
        return self.pack_experts([weight], 1, bias)

    def pack_encoder(self, weight: Weight, bias: Tensor | None = None) -> CpuMatrix:
        if self._uses_words and isinstance(weight, Tensor):
            return pack_words(weight, bias, self.target, self._arena)
        return self.pack(weight, bias)

    def pack_experts(
        self, weights: Iterable[Weight], count: int, bias: Tensor | None = None
    ) -> CpuMatrix:
        rest: Any = iter(weights)  # all of the first one's type
        first = next(rest)
        arguments = chain([first], rest), count, bias, self.target, self._arena
        if isinstance(first, Blocks):
            return pack_blocks(*arguments, self._launch)
        if is_compactable(first, self.target):
            return pack_compact(*arguments, self._launch)
        return storage.pack(*arguments, words=self._uses_words)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int) -> CpuKvCache:
        return CpuKvCache(blocks, kv_heads, head_size, self.kv_dtype, self.target)

    def new_lora_bank(
        self, adapter_slots: int, inputs: int, outputs: int, max_rank: int
    ) -> CpuLoraBank:
        # Reading adapters bounds a mixed batch's speed, so they are narrow unless asked not to be.
        dtype = torch.float32 if self._float32 else torch.float16
        return CpuLoraBank(adapter_slots, outputs, max_rank, dtype, self.target)

    def all_reduce(self, x: Tensor) -> None:
        self._launch.in_python(partial(super().all_reduce, x))

    def all_gather_columns(
        self, x: Tensor, widths: Sequence[int], gathered: Tensor, out: Tensor | None
    ) -> None:
        self._launch.in_python(partial(super().all_gather_columns, x, widths, gathered, out))

    def read_tokens(self, batch: Batch, out: Tensor) -> None:
        arguments = batch.history, batch.slots, batch.positions, out
        self._launch(self._basics[rows.read_tokens], len(out), 1, *arguments)

    def lookup(
        self, table: CpuMatrix, ids: Tensor, out: Tensor, scale: float = 1.0, first: int = 0
    ) -> None:
        count, width = out.shape
        arguments = table.panels, ids, first, scale, width, out
        self._launch(table.library[linear.lookup], count, LINE_WORDS * width, *arguments)

    def gather(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        self._launch(self._basics[rows.gather], *out.shape, x, index, out.shape[1], out)

    def _tile_rows(self, matrix: CpuMatrix, count: int) -> int:
        """The most rows in a task, where about `count` rows use the matrix."""
        method, min_staged_rows = matrix.unit.method, matrix.unit.min_staged_rows(self.target)
        if min_staged_rows and count >= min_staged_rows:
            return STAGED_ROWS
        if method == "compact" or matrix.unit == WORDS_UNIT:
            return self.target.tiling.short_tile_rows
        if method == "integer":
            return INTEGER_ROWS
        return WIDENING_ROWS if matrix.unit.rounds_inputs else TILE_ROWS

    def _inputs(self, x: Tensor, matrix: CpuMatrix, experts: Tensor | None = None) -> Tensor:
        """x, reordered and quantised as the matrix needs. `experts` gives each row's expert."""
        count, depth = x.shape[0], matrix.panels.depth
        if matrix.columns is not None:
            ordered = self._launch.workspace("ordered", count, depth)
            arguments = x, matrix.columns, experts, depth, ordered
            self._launch(matrix.library[linear.reorder_inputs], count, depth, *arguments)
            x = ordered
        if matrix.unit.rounds_inputs:
            quantized = self._launch.workspace("quantized", count, matrix.rounded_input_words)
            self._launch(matrix.library[linear.quantize_inputs], count, depth, x, depth, quantized)
            x = quantized
        return x

    def linear(self, x: Tensor, matrix: CpuMatrix, out: Tensor) -> None:
        x = self._inputs(x, matrix)
        (count, width), tile = x.shape, self._tile_rows(matrix, len(x))
        tiles = -(-count // tile)
        band_rows = max(_BAND_BYTES // (4 * width), _MIN_BAND_ROWS)
        bands = -(-tiles // max(band_rows // tile, 1))
        band = -(-tiles // max(bands, 1))
        self._launch(
            matrix.library[linear.linear],
            tiles * -(-matrix.outputs // STRIP),
            STRIP * matrix.panels.depth,
            *(x, linear.RowTiling(count, tiles, band), matrix.panels, out),
            scratch=tile * STRIP + STAGED_WORDS,
            commit=matrix.library[linear.commit],
            weights=matrix.panels.weights,
        )

    def lora(self, x: Tensor, bank: CpuLoraBank, batch: Batch, out: Tensor) -> None:
        count, inputs = x.shape
        self._launch(
            bank.library[lora.lora],
            count * lora.PARTS,
            inputs + out.shape[1],
            *(x, inputs, bank.table, batch.adapters, out),
            scratch=bank.scratch,
        )

    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        self._launch(self._basics[rows.add], *out.shape, x, out.shape[1], scale, out)

    def norm(self, x: Tensor, norm: NormParams, out: Tensor) -> None:
        heads = x.shape[1] // norm.weight.shape[-1]
        self._launch(self._basics[rows.norm], *x.shape, x, _norm_args(norm), heads, out)

    def add_norm(
        self, x: Tensor, residual: Tensor, norm: NormParams, out: Tensor, scale: float = 1.0
    ) -> None:
        self._launch(
            self._basics[rows.add_norm], *x.shape, x, scale, residual, _norm_args(norm), out
        )

    def norm_heads(self, x: Tensor, norm: NormParams) -> None:
        self.norm(x, norm, x)

    def sum_squares(self, x: Tensor, scale: float, out: Tensor) -> None:
        self._launch(self._basics[rows.sum_squares], *x.shape, x, x.shape[1], scale, out)

    def norm_slice(self, mean_squares: Tensor, norm: NormParams, x: Tensor) -> None:
        self._launch(self._basics[rows.norm_slice], *x.shape, mean_squares, _norm_args(norm), x)

    def rescale(self, factor: Tensor, x: Tensor) -> None:
        self._launch(self._basics[rows.rescale], *x.shape, factor, x.shape[1], x)

    def activate(
        self, x: Tensor, activation: Activation, out: Tensor, limit: float | None = None
    ) -> None:
        width = out.shape[1]
        gated = x.shape[1] != width
        arguments = x, activation, gated, limit or 0, width, out
        self._launch(self._basics[rows.activate], *x.shape, *arguments)

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> None:
        self._launch(self._basics[rows.sigmoid_gate], *x.shape, gate, x.shape[1], x)

    def angles(
        self, frequencies: Tensor, batch: Batch, out: Tensor, axes: Tensor | None = None
    ) -> None:
        n = frequencies.shape[1] - 1
        arguments = frequencies, n, batch.slots, batch.positions, batch.rope_offsets, axes, out
        self._launch(self._basics[rows.angles], len(out), 4 * LINE_WORDS * n, *arguments)

    def rope_store(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        angles: Tensor | None,
        cache: CpuKvCache,
        batch: Batch,
    ) -> None:
        (count, width), layer = qkv.shape, _layer_args(attention, cache)
        n = 0 if angles is None else angles.shape[1] // 2
        kv_heads = (width // layer.size - attention.heads) // 2
        scaling = astuple(attention.query_scaling) if attention.query_scaling else (0, 1, 0)
        self._launch(
            cache.library[rope.rope_store],
            count,
            4 * width,
            *(qkv, layer, token_args(count, batch), attention.clip or 0),
            *(angles, n, attention.paired, rope.ScalingArgs(*scaling), kv_heads, cache.max_value),
            scratch=layer.padded,
        )

    def attend(
        self, q: Tensor, attention: AttentionParams, cache: CpuKvCache, batch: Batch, out: Tensor
    ) -> None:
        count, layer = q.shape[0], _layer_args(attention, cache)
        chunk, partial_size = max(_CHUNK_QUERIES // layer.group, 1), layer.padded + LINE_WORDS
        tasks = max(batch.shape.rows, -(-count // chunk)) * layer.kv_heads
        splits = ContextSplits(
            self._launch, self.threads, tasks, layer, batch, count, attention.sees_ahead
        )
        self._launch(
            cache.library[paged_attention.attend],
            layer.kv_heads * count * splits.count,
            SEGMENT * layer.size,
            *(q, layer, splits.tokens, chunk, splits.count, splits.saved, out),
            scratch=TILE_ROWS * (SEGMENT + LINE_WORDS + partial_size)
            + 2 * chunk * layer.group * partial_size,
        )
        splits.merge(cache.library, out)

    def route(self, logits: Tensor, router: RouterParams, experts: Tensor, weights: Tensor) -> None:
        tokens, count = logits.shape
        params = routing.RouterArgs(
            router.selection_bias, router.expert_scales, *astuple(router.routing)
        )
        arguments = logits, count, experts.shape[1], params, experts, weights
        self._launch(self._basics[routing.route], tokens, 4 * count, *arguments, scratch=3 * count)

    def expert_linear(self, x: Tensor, stack: CpuMatrix, experts: Tensor, out: Tensor) -> None:
        if not len(out):
            return
        (count, outputs), (tokens, k), workspace = out.shape, experts.shape, self._launch.workspace
        sources, row_experts = workspace("positions", 2, count, torch.int32)
        runs = workspace("runs", min(stack.experts, count), 3, torch.int32)
        arguments = experts, k, count, stack.experts, sources, row_experts, runs
        self._launch(self._basics[routing.sort_rows], 1, 1, *arguments, scratch=stack.experts)

        def by_expert(x: Tensor) -> Tensor:
            width = x.shape[1]
            grouped, gather = (
                workspace("grouped", count, width),
                self._basics[routing.gather_sorted],
            )
            self._launch(gather, count, width, x, count // len(x), sources, width, grouped)
            return grouped

        if stack.columns is None:  # so a token is quantised once, and not for each of its experts
            x = by_expert(self._inputs(x, stack))
        else:
            x = self._inputs(by_expert(x), stack, row_experts)
        order = linear.ExpertRows(runs, sources, self._tile_rows(stack, count // len(runs)), tokens)
        self._launch(
            stack.library[linear.expert_linear],
            len(runs) * -(-outputs // STRIP),
            STRIP * stack.panels.depth,
            *(x, order, stack.panels, out),
            scratch=tokens * STRIP + STAGED_WORDS,
            commit=stack.library[linear.expert_commit],
        )

    def moe_combine(self, x: Tensor, weights: Tensor | None, out: Tensor) -> None:
        arguments = x, out.shape[1], weights, len(x) // max(len(out), 1), out
        self._launch(self._basics[rows.moe_combine], *out.shape, *arguments)

    def add_gated(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        self._launch(self._basics[rows.add_gated], *out.shape, x, out.shape[1], gate, out)

    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        arguments = logits, logits.shape[1], scale, cap or 0
        self._launch(self._basics[rows.scale_logits], *logits.shape, *arguments)

    def penalize(self, logits: Tensor, sampling_batch: SamplingBatch) -> None:
        entry, width = self._basics[sampling.penalize], logits.shape[1]
        self._launch(entry, *logits.shape, logits, _sampling_args(sampling_batch), scratch=width)

    def apply_token_mask(self, logits: Tensor, allowed: Tensor) -> None:
        self._launch(
            self._basics[sampling.apply_token_mask], *logits.shape, logits, logits.shape[1], allowed
        )

    def sample(
        self, logits: Tensor, sampling_batch: SamplingBatch, tokens: Tensor, logprobs: Tensor
    ) -> None:
        count, width = logits.shape
        arguments = logits, width, sampling_batch.sampling_params, tokens, logprobs
        scratch = 2 * (width + sampling.ROW_PADDING)
        self._launch(self._basics[sampling.sample], count, width, *arguments, scratch=scratch)

    def write_tokens(self, tokens: Tensor, sampling_batch: SamplingBatch) -> None:
        self._launch(
            self._basics[sampling.write_tokens],
            len(tokens),
            1,
            tokens,
            _sampling_args(sampling_batch),
        )
