"""Builds a shard's model from a checkpoint whose bytes may still be arriving."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from tgi_py.errors import Fault, FileChanged, first_fault
from tgi_py.kernels.operands import NormParams, Weight
from tgi_py.kernels.ops import Matrix, Ops
from tgi_py.kernels.select import choose_ops
from tgi_py.models.decoder import Decoder
from tgi_py.models.fallback import load_fallback
from tgi_py.models.layers.linear import SplitMatrix
from tgi_py.models.model import LoadedModel
from tgi_py.models.mtp import MtpHead
from tgi_py.models.self_check.run import SelfCheck, self_check_for
from tgi_py.models.self_check.samples import MatrixSamples
from tgi_py.models.vision.tower import VisionTower
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress
from tgi_py.specs.layout import Layout, shard_layout
from tgi_py.specs.mtp import mtp_layout
from tgi_py.specs.pieces import (
    ExpertStack,
    HeadStack,
    NormKind,
    NormSource,
    Parameter,
    Piece,
    pieces,
)
from tgi_py.specs.projection import Projection, Role
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import tensors_of
from tgi_py.specs.vision.layout import tower_pieces
from tgi_py.weights.checkpoint import Checkpoint, open_checkpoint
from tgi_py.weights.experts import pack_alike
from tgi_py.weights.linear import WeightReader
from tgi_py.weights.packed_cache import PackedCache, packed_cache_for
from tgi_py.weights.raw_quantized import dequantize

log = logging.getLogger(__name__)

T = TypeVar("T")
ProgressCallback = Callable[[LoadProgress], None]

_COMPARED_ROWS = 4096  # of the head and the embedding, at a time


def load_model(load: LoadRequest, report: ProgressCallback) -> LoadedModel:
    """Loads this rank's part of the model, and verifies the files that it came from."""
    return retry_if_changed(lambda: _load_verified(load, report))


def retry_if_changed(load: Callable[[], T]) -> T:
    """Loads once more if a file was replaced while it was being read."""
    try:
        return load()
    except Fault as fault:
        if not isinstance(first_fault(fault), FileChanged):
            raise
        # A file failed its hash check and was downloaded again, after some of it was read here.
        log.warning("%s: loading again", fault.problem)
    return load()


def _load_verified(load: LoadRequest, report: ProgressCallback) -> LoadedModel:
    model: LoadedModel
    check: SelfCheck | None = None
    cache: PackedCache | None = None
    with open_checkpoint(load.checkpoint) as checkpoint:
        if load.spec is None:
            model = load_fallback(load, checkpoint, report)
        else:
            report(LoadProgress("preparing kernels"))
            ops, summary = choose_ops(
                load.settings, load.stored_dtype, load.local_rank, load.local_size
            )
            check = self_check_for(ops)
            samples = check.samples if check else None
            cache = packed_cache_for(load, ops)
            model = load_decoder(load.spec, load, checkpoint, ops, summary, report, samples, cache)
        report(LoadProgress("verifying weights"))
        checkpoint.finish()
    if cache:
        cache.save_in_background()
    if check and isinstance(model, Decoder):
        check.run(model, load, report)
    return model


def load_decoder(
    spec: DecoderSpec,
    load: LoadRequest,
    checkpoint: Checkpoint,
    ops: Ops,
    summary: str,
    report: ProgressCallback,
    samples: MatrixSamples | None = None,
    cache: PackedCache | None = None,
) -> Decoder:
    """Reads and packs this rank's slices one at a time, in the order in which they download.

    `spec` must have been matched to the checkpoint by `specs.match_tensors`.
    """
    reader = WeightReader(checkpoint, spec.scheme, load.settings, ops, load.merged_adapter)
    layout = shard_layout(spec, load.rank, load.world_size)
    dequantized_dtype = getattr(torch, load.settings.dtype or "float16")
    packer = _Packer(spec, layout, reader, ops, samples, dequantized_dtype)

    # Rank 0 alone encodes images. A merged adapter changes only the text model.
    vision = spec.vision if load.rank == 0 else None
    tower_reader = WeightReader(checkpoint, vision.scheme if vision else None, load.settings, ops)
    tower_packer = replace(packer, reader=tower_reader, is_encoder=True)
    of_tower: dict[Piece, Any] = dict.fromkeys(tower_pieces(vision) if vision else ())

    queue = sorted([*pieces(layout), *of_tower], key=packer.download_order)
    loaded: dict[Piece, Any] = {}
    # The cache knows a piece by its place in the layout, which the order of files does not change.
    numbers = {piece: number for number, piece in enumerate([*pieces(layout), *of_tower])}
    restored, packed = cache.restore() if cache else {}, {}
    for num_done, piece in enumerate(queue):
        report(LoadProgress("loading weights", num_done, len(queue)))
        into, its_packer = (of_tower, tower_packer) if piece in of_tower else (loaded, packer)
        if numbers[piece] in restored:
            into[piece] = restored[numbers[piece]]
        elif packer.is_tied(piece):
            into[piece] = loaded[layout.embedding]
        else:
            into[piece] = packed[numbers[piece]] = its_packer.pack(piece)
    if cache and not restored:
        cache.stage(packed)
    tower = VisionTower(vision, of_tower, ops) if vision else None
    if spec.scheme:
        summary += f" The weights are quantised as {spec.scheme.name}."
    model = Decoder(spec, layout, loaded, reader, ops, summary, load.rank, load.world_size, tower)
    if spec.mtp and load.rank == 0:
        report(LoadProgress("loading the MTP head"))
        # A wrong draft changes no answer, so the self-check has no need of its matrices.
        mtp_reader = WeightReader(checkpoint, spec.scheme, load.settings, ops)
        pack, of_mtp = replace(packer, reader=mtp_reader, samples=None).pack, mtp_layout(spec.mtp)
        mtp = {piece: pack(piece) for piece in sorted(pieces(of_mtp), key=packer.download_order)}
        model.mtp = MtpHead(spec.mtp, of_mtp, mtp, model.embedding.table, ops)
    return model


@dataclass(frozen=True, slots=True)
class _Packer:
    """Reads the pieces of a layout, and packs them in the back end's format."""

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
