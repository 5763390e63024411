"""Builds a shard's model from a checkpoint whose bytes may still be arriving."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from tgi_py.errors import Fault, FileChanged, first_fault
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.select import choose_ops
from tgi_py.models.decoder import Decoder
from tgi_py.models.fallback import load_fallback
from tgi_py.models.model import LoadedModel
from tgi_py.models.mtp import MtpHead
from tgi_py.models.packer import Packer
from tgi_py.models.self_check.run import SelfCheck, self_check_for
from tgi_py.models.self_check.samples import MatrixSamples
from tgi_py.models.vision.tower import VisionTower
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress, ProgressCallback
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.mtp import mtp_layout
from tgi_py.specs.pieces import (
    Piece,
    pieces,
)
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.vision.layout import tower_pieces
from tgi_py.weights.checkpoint import Checkpoint, open_checkpoint
from tgi_py.weights.linear import WeightReader
from tgi_py.weights.packed_cache import PackedCache, packed_cache_for

log = logging.getLogger(__name__)

T = TypeVar("T")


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
    packer = Packer(spec, layout, reader, ops, samples, dequantized_dtype)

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
