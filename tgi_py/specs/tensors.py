"""Checks a checkpoint's tensor names and shapes against a spec."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tgi_py.errors import Fault, Faults
from tgi_py.specs.expert_names import as_stored
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.pieces import NormSource, Parameter, Piece, pieces, projections
from tgi_py.specs.projection import Part, Projection
from tgi_py.specs.spec import DecoderSpec

TensorShape = tuple[int, ...]
Shapes = Mapping[str, Sequence[int]]  # of a checkpoint's tensors, by name

# The modules of a multimodal model that text never passes through.
TOWERS = re.compile(
    r"(^|\.)(vision_tower|vision_model|visual|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|mm_projector|connector|vision_embedder)\.|(^|\.)image_newline$"
)
# Buffers that old versions of transformers saved, and parts that text generation never runs.
_IGNORED = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state"
    r"|(attn|attention)\.(bias|embed_positions)|decoder\.version|[qkv]_scale|kv_scale)$"
    rf"|(^|\.)(v_head|mtp|mtp_layers)\.|{TOWERS.pattern}"
)
# What a model was pretrained with, and an embedder or a classifier may keep but never runs.
_PRETRAINING = re.compile(
    r"^(cls|lm_head|vocab_(transform|layer_norm|projector)|head|decoder)\."
    r"|(^|\.)(pooler\.|token_type_ids$)"
)
_MAX_LISTED = 5


@dataclass(frozen=True, slots=True)
class TensorMatch:
    """The result of comparing a checkpoint's tensors with those that a spec needs."""

    spec: DecoderSpec  # with this checkpoint's own names
    faults: list[Fault]
    unexpected: tuple[str, ...]  # neither needed nor known to be safe to ignore

    def raise_faults(self) -> None:
        if self.faults:
            raise Faults(self.faults)


def match_tensors(spec: DecoderSpec, shapes: Shapes) -> TensorMatch:
    """Adapts the spec to the checkpoint's names, and finds missing and misshapen tensors."""
    spec = _adapt_to_checkpoint(spec, shapes)
    layout = shard_layout(spec)
    expected: dict[str, TensorShape | None] = {}
    for piece in pieces(layout):
        expected.update(tensors_of(piece, spec, shapes))
    if spec.tied and f"{spec.names.head}.weight" not in shapes:
        del expected[f"{spec.names.head}.weight"]

    faults = []
    try:
        if spec.scheme:
            spec.scheme.check(shapes.keys())
    except Fault as fault:
        faults.append(fault)
    missing, misshapen = compare_shapes(expected, shapes)
    if missing:
        faults.append(_missing_fault(spec, missing, shapes))
    if misshapen:
        faults.append(
            Fault(
                "tensor-shape",
                f"The weights do not fit config.json: {abbreviate(misshapen)}",
                "take config.json and the weights from the same upload",
            )
        )
    # DeepSeek and GLM keep their multi-token prediction (MTP) layers after the last real one.
    mtp = tuple({name.partition("enorm.")[0] for name in shapes if name.endswith(".enorm.weight")})
    skipped = (*mtp, *(f"{module}." for module in unused_modules(spec)))
    unexpected = tuple(
        name
        for name in shapes
        if name not in expected
        and not _IGNORED.search(name)
        and not name.startswith(skipped)
        and (spec.task.generates or not _PRETRAINING.search(name))
    )
    return TensorMatch(spec, faults, unexpected)


def compare_shapes(
    expected: Mapping[str, TensorShape | None], shapes: Shapes
) -> tuple[list[str], list[str]]:
    """The names of the missing tensors, and a phrase for each misshapen one. None fits any."""
    missing = [name for name in expected if name not in shapes]
    misshapen = [
        f"{name} is {list(shapes[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in shapes and shape is not None and shape != tuple(shapes[name])
    ]
    return missing, misshapen


def unused_modules(spec: DecoderSpec) -> Iterator[str]:
    """The K and V modules of layers that read another's cache. Some uploads hold them anyway."""
    for index, layer in enumerate(spec.layers):
        if isinstance(mixer := layer.mixer, Attention) and mixer.kv_source is not None:
            for name in (*mixer.qkv[1:], *(mixer.qk_norms or ())[1:]):
                yield f"{spec.names.prefix}{spec.names.layers}.{index}.{name}"


def tensors_of(
    piece: Piece, spec: DecoderSpec, names: Container[str]
) -> Iterator[tuple[str, TensorShape | None]]:
    """The name and shape of each tensor that a piece reads. Some quantised shapes are None."""
    if isinstance(piece, NormSource):
        yield from ((name, piece.shape) for name in piece.tensors)
    elif isinstance(piece, Parameter):
        yield piece.name, piece.shape
    for projection in projections(piece):
        yield from _matrix_tensors(projection, spec, names)


def abbreviate(items: Sequence[str]) -> str:
    """The first few items and a count of the rest, for a message."""
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more


def _matrix_tensors(
    projection: Projection, spec: DecoderSpec, names: Container[str]
) -> Iterator[tuple[str, TensorShape | None]]:
    for part in projection.parts:
        size = part.outputs, projection.inputs
        quantized = spec.scheme.tensors(part, projection.inputs, names) if spec.scheme else {}
        shape = part.stored_shape(*(size[::-1] if projection.transposed else size))
        yield from quantized.items() or [(part.tensor("weight"), shape)]
        if projection.bias:
            yield part.tensor("bias"), part.stored_shape(part.outputs)


def _adapt_to_checkpoint(spec: DecoderSpec, stored: Shapes) -> DecoderSpec:
    """The spec with this checkpoint's name prefix, tied weights and layout of experts."""
    if any(name.startswith("language_model.model.blocks.") for name in stored):
        # transformers renames Kimi K2.5's layers as it saves them, along with its tower's.
        spec = replace(spec, names=replace(spec.names, layers="blocks"))
    names = spec.names
    marker = _first_output_module(spec) + "."
    prefixes = {name.partition(marker)[0] for name in stored if marker in name}
    prefixes = {each for each in prefixes if not _IGNORED.search(each)}  # towers have layers too
    prefix = min(prefixes, key=lambda each: (each != names.prefix, each), default=names.prefix)
    outer = prefix.removesuffix(names.prefix)  # such as "language_model."
    modules = {name.rpartition(".")[0] for name in stored}
    heads = (before + head for head in (names.head, "lm_head") for before in ("", outer))
    head = next((head for head in heads if head in modules), names.head)
    names = replace(names, prefix=prefix, head=head)

    by_layer: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
    for name, shape in stored.items():
        if (inside := name.removeprefix(f"{prefix}{names.layers}.")) != name:
            layer, _, relative = inside.partition(".")
            by_layer[layer][relative] = shape
    spec = spec.map(MoE, lambda i, moe: as_stored(moe, spec.hidden, by_layer[str(i)]))

    tied = spec.tied
    if tied and prefix + names.embedding not in modules and head in modules:
        names = replace(names, embedding_in_head=True)
    elif (
        tied
        and spec.scheme
        and spec.scheme.tensors(Part(head, spec.vocab_size, ()), spec.hidden, stored)
    ):
        tied = False  # a quantised head is no longer the embedding
    return replace(spec, names=names, tied=tied)


def _first_output_module(spec: DecoderSpec) -> str:
    """The name of layer 0's mixer's last projection, without the model's prefix."""
    first_layer = replace(spec, layers=spec.layers[:1], names=replace(spec.names, prefix=""))
    mixer = shard_layout(first_layer).stack.layers[0].first
    return [piece for piece in pieces(mixer) if isinstance(piece, Projection)][-1].parts[0].module


def _missing_fault(spec: DecoderSpec, missing: list[str], stored: Collection[str]) -> Fault:
    remedy = "take config.json and all the weight files from the same upload"
    if missing == [f"{spec.names.head}.weight"]:
        remedy = 'if the head is the embedding, set "tie_word_embeddings": true in config.json'
    elif not spec.scheme and any(name.endswith(".qweight") for name in stored):
        remedy = "the weights are quantised and config.json does not say so; pass --quantize gptq "
        remedy += "or --quantize awq"
    problem = (
        f"The checkpoint lacks tensors that a {spec.family} model needs: {abbreviate(missing)}"
    )
    return Fault("missing-tensors", problem, remedy)
