"""Reads the pieces of a layout from a checkpoint, and packs them for a back end."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.operands import NormParams, Weight
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.models.layers.linear import SplitMatrix
from tgi_py.models.self_check.samples import MatrixSamples
from tgi_py.specs.layout import Layout
from tgi_py.specs.pieces import (
    ExpertStack,
    HeadStack,
    NormKind,
    NormSource,
    Parameter,
    Piece,
)
from tgi_py.specs.projection import Projection, Role
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import tensors_of
from tgi_py.weights.experts import pack_alike
from tgi_py.weights.linear import WeightReader
from tgi_py.weights.raw_quantized import dequantize

log = logging.getLogger(__name__)

_COMPARED_ROWS = 4096  # of the head and the embedding, at a time


@dataclass(frozen=True, slots=True)
class Packer:
    """Packs one shard's pieces, each in the format that its op takes."""

    spec: DecoderSpec
    layout: Layout
    reader: WeightReader
    ops: Ops
    samples: MatrixSamples | None  # for the self-check, if there is to be one
    dequantized_dtype: torch.dtype  # of a quantised weight that an op needs dense
    is_encoder: bool = False  # its matrices only ever multiply many rows

    def download_order(self, piece: Piece) -> list[Any]:
        """A sort key: where the piece's last tensor is. A tied head follows the embedding."""
        checkpoint = self.reader.checkpoint
        sources = [piece]
        if self.spec.tied and piece is self.layout.head:
            sources.append(self.layout.embedding)
        names = dict(
            chain(*(tensors_of(source, self.spec, checkpoint.names) for source in sources))
        )
        positions = (checkpoint.position(name) for name in names if name in checkpoint)
        return sorted(positions, reverse=True)[:1]

    def is_tied(self, piece: Piece) -> bool:
        """Whether the piece is a head that shares the embedding's weights.

        A saved head that differs from the embedding in this shard's rows is used instead, as in
        transformers.
        """
        if not self.spec.tied or piece is not self.layout.head:
            return False
        checkpoint = self.reader.checkpoint
        head = f"{self.spec.names.head}.weight"
        embedding = f"{self.layout.embedding.parts[0].module}.weight"
        if head not in checkpoint or head == embedding:
            return True
        [own] = self.layout.embedding.parts[0].rows
        for start in own[::_COMPARED_ROWS]:
            rows = slice(start, min(start + _COMPARED_ROWS, own.stop))
            if not torch.equal(checkpoint.read(head, rows), checkpoint.read(embedding, rows)):
                log.warning(
                    "config.json ties %s to %s, but they differ: using both", head, embedding
                )
                return False
        return True

    def pack(self, piece: Piece) -> Matrix | NormParams | Tensor:
        if isinstance(piece, NormSource):
            return self._norm(piece)
        if isinstance(piece, Parameter):
            return self._parameter(piece)
        if isinstance(piece, ExpertStack):
            runs = zip(*map(self.reader.split_by_format, piece.experts), strict=True)
            stacks = tuple(map(self._experts, runs))
            return stacks[0] if len(stacks) == 1 else SplitMatrix(stacks)
        if isinstance(piece, HeadStack):
            return self._heads(piece)
        if len(fused := self.reader.split_by_format(piece)) > 1:
            return SplitMatrix(tuple(map(self._matrix, fused)))
        return self._matrix(piece)

    def _heads(self, stack: HeadStack) -> Matrix:
        weight = self.reader.weight(stack.projection)
        if not isinstance(weight, Tensor):
            weight = dequantize(weight, stack.projection.inputs).to(self.dequantized_dtype)
        heads = weight.unflatten(0, (stack.heads, -1))
        return (self.samples or self.ops).pack_heads(heads.mT if stack.transposed else heads)

    def _experts(self, experts: tuple[Projection, ...]) -> Matrix:
        biases = [bias for bias in map(self.reader.fused_bias, experts) if bias is not None]
        bias = torch.stack(biases) if biases else None

        def pack(weights: Iterator[Weight]) -> Matrix:
            if self.samples:
                shape = experts[0].outputs, len(experts[0].columns)
                return self.samples.pack_experts(weights, len(experts), shape, bias)
            return self.ops.pack_experts(weights, len(experts), bias)

        return pack_alike(experts, self.reader.weight, pack)

    def _matrix(self, projection: Projection) -> Matrix:
        weight, bias = self.reader.read(projection)
        head = self.layout.head
        if projection is self.layout.embedding and self.spec.tied and head and head.bias:
            bias = self.reader.bias(head.parts[0])  # the tied head adds it; a lookup does not
        if self.samples:
            return self.samples.pack(weight, bias, len(projection.columns))
        only_prompts = not self.spec.task.generates and projection.role is Role.BODY
        pack = self.ops.pack_encoder if self.is_encoder or only_prompts else self.ops.pack
        return pack(weight, bias)

    def _parameter(self, source: Parameter) -> Tensor:
        stored = self.reader.checkpoint.read(source.name)
        if source.rows is not None:
            stored = torch.cat([stored[rows.start : rows.stop] for rows in source.rows])
        return stored.to(self.ops.device, torch.float32, copy=True)

    def _norm(self, source: NormSource) -> NormParams:
        stored = [self.reader.checkpoint.read(name).float() for name in source.tensors]
        if source.rows is not None:
            stored = [tensor[source.rows.start : source.rows.stop].clone() for tensor in stored]
        weight = stored[0] if stored else torch.ones(source.shape)
        if source.kind is NormKind.RMS_PLUS_ONE:
            weight = weight + 1
        return NormParams(
            weight.to(self.ops.device),
            stored[1].to(self.ops.device) if len(stored) > 1 else None,
            source.eps,
            centered=source.kind not in (NormKind.RMS, NormKind.RMS_PLUS_ONE),
        )
