"""The weights that one tensor-parallel shard holds, and where each lies in a checkpoint.

The tensor check, the memory estimate and the loader all read this one description.
"""

from dataclasses import dataclass, replace

from tgi_py.specs.caches import CacheSpec
from tgi_py.specs.layers.base import LayerSite, SublayerLayout
from tgi_py.specs.per_layer_input import PerLayerEmbeddingLayout, PerLayerInputLayout
from tgi_py.specs.pieces import NormSource, Parameter
from tgi_py.specs.pooling import DenseLayout
from tgi_py.specs.projection import Part, Projection, Role
from tgi_py.specs.spec import DecoderSpec, LayerSpec, StackSpec, Wiring
from tgi_py.specs.tensor_parallel import TensorParallelSplit


@dataclass(frozen=True, slots=True)
class LayerLayout:
    """The weights of one decoder layer."""

    first: SublayerLayout
    mlp_norm: NormSource | None  # of the second sublayer's input
    second: SublayerLayout | None
    output_norms: tuple[NormSource, ...]  # of each sublayer, or empty
    per_layer_input: PerLayerInputLayout | None
    scale: Parameter | None  # multiplies the residual stream, after all else
    # The residual add is fused with the norm that follows it, so a layer ends with the next
    # layer's input norm, and the last layer with the model's final norm.
    exit_norm: NormSource | None


@dataclass(frozen=True, slots=True)
class StackLayout:
    """The weights of a run of layers, from the first one's input norm to the final norm."""

    entry_norm: NormSource | None
    layers: tuple[LayerLayout, ...]

    @property
    def caches(self) -> tuple[CacheSpec | None, ...]:
        """What each layer keeps between steps."""
        return tuple(layer.first.cache for layer in self.layers)


@dataclass(frozen=True, slots=True)
class Layout:
    """The weights of a whole decoder on one shard, in the order in which a step uses them."""

    embedding: Projection
    project_in: Projection | None
    positions: Projection | None
    token_types: Projection | None
    embedding_norm: NormSource | None
    per_layer_embedding: PerLayerEmbeddingLayout | None
    stack: StackLayout
    project_out: Projection | None  # on the ranks that have a head
    head: Projection | None  # if tied, its weight is not loaded, but LoRA needs its name
    pooler: tuple[DenseLayout, ...]  # on rank 0 alone
    # Every rank's rows of the embedding and the head. If it is empty, each rank has the whole
    # embedding, and rank 0 the whole head.
    vocabulary_split: tuple[range, ...]


def shard_layout(spec: DecoderSpec, rank: int = 0, shards: int = 1) -> Layout:
    """The layout of one tensor-parallel rank. Each sublayer splits itself.

    The vocabulary is split too, unless rank 0 uses the head while the other ranks wait for their
    next step, as an MTP head and a reranker that scores by logits do.
    """
    split = TensorParallelSplit(rank, shards, (spec.scheme and spec.scheme.group) or 1)
    names, prefix = spec.names, spec.names.prefix
    site = LayerSite(prefix, spec.hidden, spec.norm, spec.eps, spec.transposed, split)
    width, per_layer = spec.embedding_width or spec.hidden, spec.per_layer_input
    is_whole = shards == 1 or spec.whole_vocabulary or spec.mtp or spec.pooler.answer_tokens
    vocabulary_split = () if is_whole else split.vocabulary(spec.vocab_size)
    has_head = spec.task.generates and (rank == 0 or not is_whole)

    def by_token(module: str, role: Role) -> Projection:
        rows = range(spec.vocab_size) if is_whole else vocabulary_split[rank]
        return Projection((Part(module, spec.vocab_size, (rows,)),), width, range(width), role=role)

    positions = token_types = project_in = project_out = head = None
    if names.positions:
        first = spec.position_offset if spec.pad_position is None else spec.pad_position + 1
        rows = range(spec.position_offset, first + spec.max_length)
        table = Part(prefix + names.positions, rows.stop, (rows,))
        positions = Projection((table,), spec.hidden, range(spec.hidden), role=Role.SMALL)
    if names.token_types:
        token_types = site.replicated(names.token_types, spec.task.token_types, width, Role.SMALL)
    if spec.embedding_width:
        project_in = site.replicated("project_in", spec.hidden, width, Role.SMALL)
    if spec.embedding_width and has_head:
        project_out = site.replicated("project_out", width, spec.hidden, Role.SMALL)
    if has_head:
        head = by_token(names.head, Role.HEAD)
        head = replace(head, bias=spec.head_bias, unit_rows=spec.unit_head)
    embedding = names.head if names.embedding_in_head else prefix + names.embedding
    return Layout(
        embedding=by_token(embedding, Role.HEAD if spec.tied else Role.EMBEDDING),
        project_in=project_in,
        positions=positions,
        token_types=token_types,
        embedding_norm=site.norm(names.embedding_norm) if names.embedding_norm else None,
        per_layer_embedding=per_layer.embedding_layout(site, len(spec.layers))
        if per_layer
        else None,
        stack=stack_layout(spec, split),
        project_out=project_out,
        head=head,
        pooler=spec.pooler.layout(prefix, spec.hidden) if rank == 0 else (),
        vocabulary_split=vocabulary_split,
    )


def stack_layout(spec: StackSpec, split: TensorParallelSplit, first_index: int = 0) -> StackLayout:
    """The layers' weights on one rank. The checkpoint numbers them from `first_index`."""
    names = spec.names
    prefix = names.prefix
    model = LayerSite(prefix, spec.hidden, spec.norm, spec.eps, spec.transposed, split, prefix)
    indices = range(first_index, first_index + len(spec.layers))
    sites = [replace(model, prefix=f"{model.prefix}{names.layers}.{i}.") for i in indices]
    norms: list[NormSource | None]
    if spec.wiring is Wiring.POST_NORM:
        norms = [None, *(site.norm(names.mlp_norm) for site in sites)]
    else:
        final_norm = model.norm(names.final_norm) if names.final_norm else None
        normed = spec.wiring is not Wiring.OUTPUT_NORM
        norms = [*(site.norm(names.input_norm) if normed else None for site in sites), final_norm]
    layers = (
        _layer_layout(spec, *each) for each in zip(spec.layers, sites, norms[1:], strict=True)
    )
    return StackLayout(None if spec.normed_input else norms[0], tuple(layers))


def _layer_layout(
    spec: StackSpec, layer: LayerSpec, site: LayerSite, exit_norm: NormSource | None
) -> LayerLayout:
    names = spec.names
    first, *rest = (sublayer.layout(site) for sublayer in layer.sublayers)
    by_wiring = {
        Wiring.PARALLEL: None,
        Wiring.OUTPUT_NORM: None,
        Wiring.POST_NORM: names.input_norm,
    }
    mlp_norm = by_wiring.get(spec.wiring, names.mlp_norm)
    return LayerLayout(
        first=first,
        mlp_norm=site.norm(mlp_norm) if mlp_norm and rest else None,
        second=rest[0] if rest else None,
        output_norms=tuple(map(site.norm, names.output_norms or ())),
        per_layer_input=spec.per_layer_input.layer_layout(site) if spec.per_layer_input else None,
        scale=site.parameter(names.layer_scale, 1) if names.layer_scale else None,
        exit_norm=exit_norm,
    )
