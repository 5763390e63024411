"""The CPU back end: each op chooses its kernel and cuts its work into tasks."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch, SamplingBatch
from tgi_py.kernels.cpu import storage
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import load
from tgi_py.kernels.cpu.memory import Arena
from tgi_py.kernels.cpu.native import attention as paged
from tgi_py.kernels.cpu.native import linear, lora, rope, routing, rows, sampling
from tgi_py.kernels.cpu.native.cache import Layer, Tokens
from tgi_py.kernels.cpu.native.constants import (
    BLOCK,
    INTEGER_ROWS,
    LINE,
    SEGMENT,
    SPAN,
    SPAN_WORDS,
    STRIP,
    TILE_ROWS,
)
from tgi_py.kernels.cpu.pool import BASICS, shared_pool
from tgi_py.kernels.cpu.runtime import CpuRuntime
from tgi_py.kernels.cpu.storage import AdapterBank, PackedMatrix, PagedCache
from tgi_py.kernels.cpu.target import Target, host
from tgi_py.kernels.operands import AttentionParams, NormParams, Weight
from tgi_py.kernels.ops import Ops
from tgi_py.specs.activation import Activation

_BAND_BYTES = 320 << 10  # of inputs that stay in a core's L2 cache while the weights pass
_LEAST_BAND = 8  # tiles; with fewer, the weights would come from memory too often
_CHUNK_QUERIES = 96  # that share one pass over a KV head
_TASKS_A_THREAD = 4  # with fewer, attention splits the context too
_NO_WINDOW = 2**31 - 1


def _scaling(norm: NormParams) -> rows.Scaling:
    weight, bias = (
        x if x is None or x.dim() == 2 else x.expand(2, -1)  # a stride of 0: heads share it
        for x in (norm.weight, norm.bias)
    )
    return rows.Scaling(weight, bias, norm.weight.shape[-1], norm.eps, norm.centered)


def _layer(attention: AttentionParams, cache: PagedCache) -> Layer:
    size = attention.head_size
    return Layer(
        cache.blocks,
        cache.scales,
        attention.kv_heads,
        attention.heads // attention.kv_heads,
        size,
        size + -size % BLOCK,
        attention.scale,
        min(attention.window or _NO_WINDOW, _NO_WINDOW),
        attention.cap or 0,
        attention.slopes,
    )


def _tokens(count: int, batch: Batch) -> Tokens:
    return Tokens(count, batch.slots, batch.positions, batch.block_table)


def _rows(c: SamplingBatch) -> sampling.Rows:
    return sampling.Rows(c.sampling_params, c.slots, c.lengths, c.penalty_start, c.history)


def _tile_rows(matrix: PackedMatrix) -> int:
    return INTEGER_ROWS if matrix.unit.method == "integer" else TILE_ROWS


class CpuOps(Ops):
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    block_size = BLOCK

    def __init__(self, kv_dtype: torch.dtype, threads: int, target: Target | None = None) -> None:
        self.kv_dtype = kv_dtype
        self.threads = threads
        self.target = target or host()
        self._basics = load(BASICS, self.target)
        self._launch = Launcher(shared_pool(self.target, threads))
        self.runtime = CpuRuntime(self._launch)
        self._arena = Arena()

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PackedMatrix:
        return storage.pack([weight], 1, bias, self.target, self._arena)

    def pack_experts(self, weights: Iterable[Weight], count: int) -> PackedMatrix:
        return storage.pack(weights, count, None, self.target, self._arena)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int) -> PagedCache:
        return PagedCache(blocks, kv_heads, head_size, self.kv_dtype, self.target)

    def new_lora_bank(self, slots: int, inputs: int, outputs: int, max_rank: int) -> AdapterBank:
        # Reading adapters bounds a mixed batch's speed, so they are as narrow as the cache is.
        dtype = torch.float32 if self.kv_dtype == torch.float32 else torch.float16
        return AdapterBank(slots, outputs, max_rank, dtype, self.target)

    def all_reduce(self, x: Tensor) -> None:
        self._launch.in_python(partial(super().all_reduce, x))

    def read_tokens(self, batch: Batch, out: Tensor) -> None:
        arguments = batch.history, batch.slots, batch.positions, out
        self._launch(self._basics[rows.read_tokens], len(out), 1, *arguments)

    def lookup(self, table: PackedMatrix, ids: Tensor, out: Tensor, scale: float = 1.0) -> None:
        cost = LINE * out.shape[1]
        self._launch(table.library[linear.lookup], len(out), cost, table.panels, ids, scale, out)

    def gather(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        self._launch(self._basics[rows.gather], *out.shape, x, index, out.shape[1], out)

    def _inputs(self, x: Tensor, matrix: PackedMatrix, experts: Tensor | None = None) -> Tensor:
        """x as the matrix's tiles read it. `experts` gives each row's, in a stack."""
        count, depth = x.shape[0], matrix.panels.depth
        if matrix.columns is not None:
            ordered = self._launch.workspace("ordered", count, depth)
            arguments = x, matrix.columns, experts, depth, ordered
            self._launch(matrix.library[linear.reorder_inputs], count, depth, *arguments)
            x = ordered
        if matrix.unit.method == "integer":
            rounded = self._launch.workspace("rounded", count, depth // SPAN * SPAN_WORDS)
            self._launch(matrix.library[linear.round_inputs], count, depth, x, depth, rounded)
            x = rounded
        return x

    def linear(self, x: Tensor, matrix: PackedMatrix, out: Tensor) -> None:
        x = self._inputs(x, matrix)
        (count, width), tile = x.shape, _tile_rows(matrix)
        tiles = -(-count // tile)
        bands = -(-tiles // max(_BAND_BYTES // (4 * width * tile), _LEAST_BAND))
        band = -(-tiles // max(bands, 1))
        self._launch(
            matrix.library[linear.linear],
            tiles * -(-matrix.outputs // STRIP),
            STRIP * matrix.panels.depth,
            *(x, linear.Cut(count, tiles, band), matrix.panels, out),
            scratch=TILE_ROWS * STRIP,
            deliver=matrix.library[linear.deliver],
            streams=matrix.panels.weights,
        )

    def lora(self, x: Tensor, bank: AdapterBank, batch: Batch, out: Tensor) -> None:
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
        self._launch(self._basics[rows.norm], *x.shape, x, _scaling(norm), heads, out)

    def add_norm(
        self, x: Tensor, residual: Tensor, norm: NormParams, out: Tensor, scale: float = 1.0
    ) -> None:
        self._launch(self._basics[rows.add_norm], *x.shape, x, scale, residual, _scaling(norm), out)

    def norm_heads(self, x: Tensor, norm: NormParams) -> None:
        self.norm(x, norm, x)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        width = out.shape[1]
        gated = x.shape[1] != width
        self._launch(self._basics[rows.activate], *x.shape, x, activation, gated, width, out)

    def angles(self, frequencies: Tensor, batch: Batch, out: Tensor) -> None:
        n = frequencies.shape[1] - 1
        arguments = frequencies, n, batch.slots, batch.positions, out
        self._launch(self._basics[rows.angles], len(out), 4 * LINE * n, *arguments)

    def rope_store(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        angles: Tensor | None,
        cache: PagedCache,
        batch: Batch,
    ) -> None:
        (count, width), layer = qkv.shape, _layer(attention, cache)
        n = 0 if angles is None else angles.shape[1] // 2
        self._launch(
            cache.library[rope.rope_store],
            count,
            4 * width,
            *(qkv, layer, _tokens(count, batch), attention.clip or 0),
            *(angles, n, attention.paired, cache.most),
            scratch=layer.padded,
        )

    def attend(
        self, q: Tensor, attention: AttentionParams, cache: PagedCache, batch: Batch, out: Tensor
    ) -> None:
        count, layer = q.shape[0], _layer(attention, cache)
        tokens, part = _tokens(count, batch), layer.padded + LINE
        chunk = max(_CHUNK_QUERIES // layer.group, 1)
        chunks = max(batch.shape.rows, -(-count // chunk))
        splits, saved = 1, None
        if self.threads > 1 and chunks * layer.kv_heads < _TASKS_A_THREAD * self.threads:
            splits = 2 * self.threads
            segments = -(-batch.block_table.shape[1] * BLOCK // SEGMENT)
            saved = self._launch.workspace("parts", count * attention.heads, segments * part)
        self._launch(
            cache.library[paged.attend],
            layer.kv_heads * count * splits,
            SEGMENT * layer.size,
            *(q, layer, tokens, chunk, splits, saved, out),
            scratch=TILE_ROWS * (SEGMENT + LINE + part) + 2 * chunk * layer.group * part,
        )
        if saved is not None:
            merge = cache.library[paged.merge]
            self._launch(merge, len(saved), 4 * part, layer, tokens, saved, out, scratch=part)

    def route(self, logits: Tensor, renormalize: bool, experts: Tensor, weights: Tensor) -> None:
        tokens, count = logits.shape
        arguments = logits, count, experts.shape[1], renormalize, experts, weights
        self._launch(self._basics[routing.route], tokens, LINE * count, *arguments, scratch=count)

    def expert_linear(self, x: Tensor, stack: PackedMatrix, experts: Tensor, out: Tensor) -> None:
        if not len(out):
            return
        (count, outputs), inputs, space = out.shape, x.shape[1], self._launch.workspace
        places, owners = space("places", 2, count, torch.int32)
        runs = space("runs", min(stack.experts, count), 3, torch.int32)
        arguments = experts, experts.shape[1], count, stack.experts, places, owners, runs
        self._launch(self._basics[routing.sort_rows], 1, 1, *arguments, scratch=stack.experts)
        grouped, results = space("grouped", count, inputs), space("results", count, outputs)
        scatter = self._basics[routing.scatter]
        self._launch(scatter, count, inputs, x, count // len(x), places, inputs, grouped)
        self._launch(
            stack.library[linear.expert_linear],
            len(runs) * -(-outputs // STRIP),
            STRIP * inputs,
            *(self._inputs(grouped, stack, owners), runs, _tile_rows(stack), stack.panels, results),
            scratch=TILE_ROWS * STRIP,
        )
        self.gather(results, places, out)

    def moe_combine(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        arguments = x, out.shape[1], weights, weights.shape[1], out
        self._launch(self._basics[rows.moe_combine], *out.shape, *arguments)

    def add_gated(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        self._launch(self._basics[rows.add_gated], *out.shape, x, out.shape[1], gate, out)

    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        arguments = logits, logits.shape[1], scale, cap or 0
        self._launch(self._basics[rows.scale_logits], *logits.shape, *arguments)

    def penalize(self, logits: Tensor, choices: SamplingBatch) -> None:
        entry, width = self._basics[sampling.penalize], logits.shape[1]
        self._launch(entry, *logits.shape, logits, _rows(choices), scratch=width)

    def apply_token_mask(self, logits: Tensor, allowed: Tensor) -> None:
        self._launch(
            self._basics[sampling.apply_token_mask], *logits.shape, logits, logits.shape[1], allowed
        )

    def sample(
        self, logits: Tensor, choices: SamplingBatch, tokens: Tensor, logprobs: Tensor
    ) -> None:
        count, width = logits.shape
        arguments = logits, width, choices.sampling_params, tokens, logprobs
        scratch = 2 * (width + sampling.ROW_PADDING)
        self._launch(self._basics[sampling.sample], count, width, *arguments, scratch=scratch)

    def write_tokens(self, tokens: Tensor, choices: SamplingBatch) -> None:
        self._launch(self._basics[sampling.write_tokens], len(tokens), 1, tokens, _rows(choices))
