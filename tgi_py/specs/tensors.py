"""Checks a checkpoint's tensor names and shapes against a spec."""

import re
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tgi_py.errors import Fault
from tgi_py.specs.layout import NormSource, Piece, pieces, projections, shard_layout
from tgi_py.specs.projection import Projection
from tgi_py.specs.spec import DecoderSpec, MlpNames

TensorShape = tuple[int, ...]

# Buffers that old versions of transformers saved, and parts that text generation never runs.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_extra_state"
    r"|(attn|attention)\.(bias|embed_positions)|decoder\.version|[qkv]_scale|kv_scale)$"
    r"|(^|\.)(vision_tower|multi_modal_projector|v_head)\."
)
_LISTED = 5


@dataclass(frozen=True, slots=True)
class TensorMatch:
    spec: DecoderSpec  # with this checkpoint's own names
    used: tuple[str, ...]
    faults: list[Fault]
    strays: tuple[str, ...]  # neither used nor known to be harmless


def match_tensors(spec: DecoderSpec, shapes: Mapping[str, Sequence[int]]) -> TensorMatch:
    spec = _adapt(spec, shapes.keys())
    layout = shard_layout(spec)
    needed: dict[str, TensorShape | None] = {}
    for piece in pieces(layout):
        needed.update(tensors_of(piece, spec, shapes))
    if spec.tied and f"{spec.names.head}.weight" not in shapes:
        del needed[f"{spec.names.head}.weight"]

    faults = []
    try:
        if spec.scheme:
            spec.scheme.check(shapes.keys())
    except Fault as fault:
        faults.append(fault)
    if missing := [name for name in needed if name not in shapes]:
        faults.append(_missing(spec, missing, shapes))
    used = tuple(name for name in needed if name in shapes)
    if wrong := [name for name in used if needed[name] not in (None, tuple(shapes[name]))]:
        details = [
            f"{name} is {list(shapes[name])}, not {list(needed[name] or ())}" for name in wrong
        ]
        faults.append(
            Fault(
                "tensor-shape",
                f"The weights do not fit config.json: {listed(details)}",
                "take config.json and the weights from the same upload",
            )
        )
    strays = tuple(name for name in shapes if name not in needed and not _HARMLESS.search(name))
    return TensorMatch(spec, used, faults, strays)


def tensors_of(
    piece: Piece, spec: DecoderSpec, names: Container[str]
) -> Iterator[tuple[str, TensorShape | None]]:
    """The stored tensors that a piece is cut from. Some quantised ones have no fixed shape."""
    if isinstance(piece, NormSource):
        yield from ((name, piece.shape) for name in piece.tensors)
    for projection in projections(piece):
        yield from _matrix_tensors(projection, spec, names)


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def _matrix_tensors(
    projection: Projection, spec: DecoderSpec, names: Container[str]
) -> Iterator[tuple[str, TensorShape | None]]:
    for part in projection.parts:
        size = part.outputs, projection.inputs
        quantized = spec.scheme.tensors(part.module, *size, names) if spec.scheme else {}
        shape: TensorShape = size[::-1] if projection.transposed else size
        if part.expert:
            shape = (part.expert[1], *shape)
        yield from quantized.items() or [(part.module + part.suffix, shape)]
        if projection.bias:
            yield f"{part.module}.bias", (part.outputs,)


def _adapt(spec: DecoderSpec, stored: Collection[str]) -> DecoderSpec:
    """Follows how this checkpoint was saved: its prefix, its tied weights and its experts."""
    names = spec.names
    marker = f"{names.layers}.0.{names.out}."
    prefixes = {name.partition(marker)[0] for name in stored if marker in name}
    prefix = min(prefixes, key=lambda found: (found != names.prefix, found), default=names.prefix)
    outer = prefix.removesuffix(names.prefix)  # such as "language_model."
    modules = {name.rpartition(".")[0] for name in stored}
    heads = (before + head for head in (names.head, "lm_head") for before in ("", outer))
    head = next((head for head in heads if head in modules), names.head)
    names = replace(names, prefix=prefix, head=head)

    # transformers 5 can save a layer's experts as it holds them, in one tensor.
    stacked = re.compile(r"\.\d+\.(\w+)\.experts\.gate_up_proj$")
    if found := next(filter(None, map(stacked.search, stored)), None):
        block, layer = found[1], found.string[: found.start(1)]
        router = f"{block}.router" if f"{layer}{block}.router" in modules else f"{block}.gate"
        experts = MlpNames((f"{block}.experts.gate_up_proj",), f"{block}.experts.down_proj")
        names = replace(names, router=router, experts=experts)

    tied = spec.tied
    if tied and prefix + names.embedding not in modules and head in modules:
        names = replace(names, embedding_in_head=True)
    elif tied and spec.scheme and spec.scheme.tensors(head, spec.vocab_size, spec.hidden, stored):
        tied = False  # a quantised head is no longer the embedding
    return replace(spec, names=names, tied=tied)


def _missing(spec: DecoderSpec, missing: list[str], stored: Collection[str]) -> Fault:
    remedy = "take config.json and all the weight files from the same upload"
    if missing == [f"{spec.names.head}.weight"]:
        remedy = 'if the head is the embedding, set "tie_word_embeddings": true in config.json'
    elif not spec.scheme and any(name.endswith(".qweight") for name in stored):
        remedy = "the weights are quantised and config.json does not say so; pass --quantize gptq "
        remedy += "or --quantize awq"
    found = f"The checkpoint lacks tensors that a {spec.family} model needs: {listed(missing)}"
    return Fault("missing-tensors", found, remedy)
