"""Builds the proposer of the drafter that the front resolved."""

import logging

from msgspec.structs import replace

from tgi_py.models.decoder import Decoder
from tgi_py.models.load import load_decoder, retry_if_changed
from tgi_py.models.medusa import MedusaHeads
from tgi_py.models.model import LoadedModel
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.worker import LoadProgress, ProgressCallback
from tgi_py.shard.speculation.draft_model import DraftModelProposer
from tgi_py.shard.speculation.medusa import MedusaProposer
from tgi_py.shard.speculation.model_proposer import ModelProposer
from tgi_py.shard.speculation.mtp import MtpProposer
from tgi_py.specs.medusa import MedusaSpec
from tgi_py.specs.spec import DecoderSpec
from tgi_py.weights.checkpoint import open_checkpoint
from tgi_py.weights.linear import WeightReader

log = logging.getLogger(__name__)


def load_proposer(
    target: LoadedModel, load: LoadRequest, report: ProgressCallback
) -> ModelProposer | None:
    """None on every rank but 0, and where only n-grams draft. Raises `Fault`."""
    if load.rank or not isinstance(target, Decoder):
        return None
    if spec := load.draft_spec:
        model = retry_if_changed(lambda: _load_draft_model(spec, target, load, report))
        log.info("%s drafts for speculative decoding", load.settings.draft_model)
        return DraftModelProposer(target, model)
    if medusa := load.medusa:
        report(LoadProgress("loading the Medusa heads"))
        heads = retry_if_changed(lambda: _load_medusa(medusa, target, load))
        log.info("%d Medusa heads draft for speculative decoding", medusa.num_heads)
        return MedusaProposer(target, heads)
    if target.mtp:
        log.info("The model's MTP head drafts for speculative decoding")
        return MtpProposer(target, target.mtp)
    return None


def _load_draft_model(
    spec: DecoderSpec, target: Decoder, load: LoadRequest, report: ProgressCallback
) -> Decoder:
    with open_checkpoint(load.draft_checkpoint) as checkpoint:
        model = load_decoder(
            spec,
            replace(load, world_size=1, merged_adapter=b""),
            checkpoint,
            target.ops,
            "",
            lambda progress: report(replace(progress, phase="loading the draft model")),
        )
        checkpoint.finish()
    return model


def _load_medusa(spec: MedusaSpec, target: Decoder, load: LoadRequest) -> MedusaHeads:
    with open_checkpoint(load.draft_checkpoint) as checkpoint:
        reader = WeightReader(checkpoint, spec.scheme, load.settings, target.ops)
        heads = MedusaHeads(spec, target, reader)
        checkpoint.finish()
    return heads
