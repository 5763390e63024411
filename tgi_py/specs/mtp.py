"""Finds the multi-token prediction (MTP) head that a checkpoint has beside its model."""

import logging
from dataclasses import dataclass, replace

from tgi_py.specs.expert_names import as_stored
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.base import LayerSite
from tgi_py.specs.layers.latent_attention import LatentAttention
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.layout import StackLayout, stack_layout
from tgi_py.specs.pieces import NormSource, pieces
from tgi_py.specs.projection import Projection, Role
from tgi_py.specs.spec import DecoderSpec, LayerSpec, MtpSpec, Names
from tgi_py.specs.tensor_parallel import TensorParallelSplit
from tgi_py.specs.tensors import Shapes, abbreviate, compare_shapes, tensors_of

log = logging.getLogger(__name__)

_QWEN_FAMILIES = ("qwen3_5", "qwen3_next")  # and those whose names begin with these
_DEEPSEEK_FAMILIES = ("deepseek_v3", "glm4_moe", "kimi_k2")


@dataclass(frozen=True, slots=True)
class MtpLayout:
    """The weights of an MTP head. It shares the model's embedding and LM head."""

    embedding_norm: NormSource
    hidden_norm: NormSource
    projection: Projection  # of embedding|hidden state
    stack: StackLayout


def mtp_layout(spec: MtpSpec) -> MtpLayout:
    """All of the head, since it is not split across shards."""
    whole = TensorParallelSplit(0, 1, 1)
    site = LayerSite(spec.names.prefix, spec.hidden, spec.norm, spec.eps, False, whole)
    return MtpLayout(
        site.norm(spec.embedding_norm),
        site.norm(spec.hidden_norm),
        site.replicated(spec.projection, spec.hidden, 2 * spec.hidden, Role.BODY),
        stack_layout(spec, whole, spec.layer_index),
    )


def with_mtp(spec: DecoderSpec, shapes: Shapes) -> DecoderSpec:
    """The matched spec, with the checkpoint's first MTP head if it has a whole one.

    The tensors decide, since many uploads drop the head and leave it in config.json.
    """
    if not (mtp := _find(spec, shapes)):
        return spec
    expected = {
        name: shape
        for piece in pieces(mtp_layout(mtp))
        for name, shape in tensors_of(piece, spec, shapes)
    }
    missing, misshapen = compare_shapes(expected, shapes)
    if problems := [f"{name} is missing" for name in missing] + misshapen:
        log.warning("The MTP head is not used: %s", abbreviate(problems))
        return spec
    if spec.vision and spec.vision.image_token_id >= spec.vocab_size:
        log.warning("The MTP head is not used: the image token has no embedding")
        return spec
    return replace(spec, mtp=mtp)


def _find(spec: DecoderSpec, shapes: Shapes) -> MtpSpec | None:
    if spec.family.startswith(_QWEN_FAMILIES):
        index, names = 0, Names(prefix="mtp.")
        embedding_norm, hidden_norm, projection = (
            "pre_fc_norm_embedding",
            "pre_fc_norm_hidden",
            "fc",
        )
    elif spec.family.startswith(_DEEPSEEK_FAMILIES):  # one more layer, after the model's last
        index = len(spec.layers)
        layer = f"{spec.names.layers}.{index}."
        names = replace(spec.names, final_norm=layer + "shared_head.norm")
        embedding_norm, hidden_norm, projection = (
            layer + "enorm",
            layer + "hnorm",
            layer + "eh_proj",
        )
    else:
        return None
    mixers = [each.mixer for each in spec.layers]
    attention = next(
        (each for each in mixers if isinstance(each, Attention | LatentAttention)), None
    )
    if not attention or f"{names.prefix}{embedding_norm}.weight" not in shapes:
        return None

    feed_forward, inside = spec.layers[-1].feed_forward, f"{names.prefix}{names.layers}.{index}."
    if isinstance(feed_forward, MoE):  # Qwen stacks the model's experts, but not the head's
        own = {n.removeprefix(inside): shape for n, shape in shapes.items() if n.startswith(inside)}
        feed_forward = as_stored(feed_forward, spec.hidden, own)
    return MtpSpec(
        hidden=spec.hidden,
        layers=(LayerSpec(attention, feed_forward),),
        eps=spec.eps,
        names=names,
        norm=spec.norm,
        layer_index=index,
        embedding_norm=embedding_norm,
        hidden_norm=hidden_norm,
        projection=projection,
    )
