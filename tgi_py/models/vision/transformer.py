"""Runs a tower's layers over an image, in slices that may be smaller than a layer."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.encoder import Segments
from tgi_py.kernels.ops import Ops
from tgi_py.models.buffers import Buffers
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.bidirectional import BidirectionalSelfAttention
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.stack import Stack
from tgi_py.models.vision.clipped import ClippedWeights
from tgi_py.models.vision.grid import PatchGrid
from tgi_py.models.vision.job import Slicer, Slices
from tgi_py.models.vision.positions import rope_angles
from tgi_py.specs.layers.bidirectional import ROWS
from tgi_py.specs.pieces import Piece
from tgi_py.specs.vision.layout import WINDOWS, tower_stack
from tgi_py.specs.vision.spec import VisionSpec


class TowerLayers:
    """The weights of a tower's layers, in the stack that every model shares."""

    def __init__(self, spec: VisionSpec, loaded: Mapping[Piece, Any], ops: Ops) -> None:
        described = tower_stack(spec)
        assert spec.transformer and described
        self.spec, self.ops = spec.transformer, ops
        weights = (ClippedWeights if self.spec.clipped else LoadedWeights)(loaded, ops.device)
        self.stack, self.ropes = Stack(*described, weights), described[0].ropes

        attention, mlp = self.spec.attention, self.spec.mlp
        self.q_width = attention.heads * attention.head_size
        self.qkv_width = self.q_width + 2 * attention.kv_heads * attention.head_size
        # FLOPs for each patch, apart from attention's own.
        self.qkv_cost = 2 * spec.hidden * self.qkv_width
        self.rest_cost = 2 * spec.hidden * (self.q_width + (2 + mlp.gated) * mlp.width)

    def run_on_zeros(self, ops: Ops, tokens: int) -> None:
        """Calls every op of the layers, to compile its kernel or to trace it."""
        buffers, segments = (
            Buffers(ops, tokens, self.stack.scratch),
            _segments([tokens], ops.device),
        )
        buffers.view(self.stack.input, tokens).zero_()
        zeros = torch.zeros(tokens, self.spec.attention.head_size, device=ops.device)
        by_name, angles = dict.fromkeys((ROWS, WINDOWS), segments), dict.fromkeys(self.ropes, zeros)
        self.stack(ForwardContext.cacheless(ops, buffers, tokens, by_name, angles))


class LayersPass:
    """Some tiles of one image on their way through the layers.

    A layer first projects every patch's Q, K and V. After that no patch needs another's result,
    so attention and the MLP go through the patches a slice at a time too.
    """

    def __init__(
        self, layers: TowerLayers, grid: PatchGrid, residual: Tensor, slicer: Slicer
    ) -> None:
        self._layers, self._grid, self._slicer = layers, grid, slicer
        self._residual, self._normed = residual, torch.empty_like(residual)
        ops, patches = layers.ops, len(residual)
        self._qkv = residual.new_empty(patches, layers.qkv_width)
        # The stack's buffers for what is whole here would go unused.
        scratch = (s for s in layers.stack.scratch if s.name not in ("residual", "normed"))
        scratch = (s._replace(width=0) if s.name == "qkv" else s for s in scratch)
        self._buffers = Buffers(ops, min(patches, max(slicer.max_patches, slicer.block)), scratch)
        self._angles = residual.new_empty(
            patches, layers.spec.attention.head_size * len(layers.ropes), dtype=torch.float32
        )
        tiles = patches // len(grid)
        self._segments = {
            name: _segments(lengths * tiles, ops.device)
            for name, lengths in ((ROWS, [len(grid)]), (WINDOWS, grid.window_lengths))
        }

    def run(self, index: int) -> Slices[None]:
        """Runs layer `index`, which must be the next, on the residual stream."""
        layers, residual, normed = self._layers, self._residual, self._normed
        layer = layers.stack.layers[index]
        attention = layer.first
        assert isinstance(attention, BidirectionalSelfAttention)
        for rows, cost in self._slicer(len(residual), layers.qkv_cost):
            yield cost
            if index == 0:
                self._enter(rows)
            attention.project(self._context(rows), normed[rows], self._qkv[rows])
        keys = self._segments[attention.spec.segments].longest
        for rows, cost in self._slicer(len(residual), layers.rest_cost + 4 * keys * layers.q_width):
            yield cost
            step = replace(self._context(rows), projected=(self._qkv, rows.start))
            layer(step, residual[rows], normed[rows])

    def _enter(self, rows: slice) -> None:
        layers = self._layers
        assert layers.stack.entry_norm
        layers.ops.norm(self._residual[rows], layers.stack.entry_norm, self._normed[rows])
        if layers.ropes:
            tokens = torch.arange(rows.start, rows.stop) % len(self._grid)
            self._angles[rows] = rope_angles(layers.spec, self._grid, tokens)

    def _context(self, rows: slice) -> ForwardContext:
        angles = dict.fromkeys(self._layers.ropes, self._angles[rows])
        return ForwardContext.cacheless(
            self._layers.ops, self._buffers, rows.stop - rows.start, self._segments, angles
        )


def _segments(lengths: list[int], device: torch.device) -> Segments:
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return Segments(starts, max(lengths))
