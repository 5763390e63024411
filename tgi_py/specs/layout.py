"""The weights that one tensor-parallel shard holds, and where each lies in a checkpoint.

The tensor check, the memory estimate and the loader all read this one description.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace

from tgi_py.specs.projection import Part, Projection, Role
from tgi_py.specs.spec import Bias, DecoderSpec, Experts, MlpNames, NormKind, Wiring
from tgi_py.specs.tensor_parallel import TensorParallelSplit


@dataclass(frozen=True, slots=True)
class NormSource:
    """Where a norm's weights lie in the checkpoint."""

    module: str
    kind: NormKind
    shape: tuple[int, ...]  # as stored
    heads: range | None = None  # this shard's heads, if each head has weights of its own

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of the stored tensors: weight and bias, the weight alone, or none."""
        num_stored = {NormKind.LAYER: 2, NormKind.LAYER_BARE: 0}.get(self.kind, 1)
        return (f"{self.module}.weight", f"{self.module}.bias")[:num_stored]


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """One projection (up or down) of every expert in a layer, loaded as a single matrix."""

    experts: tuple[Projection, ...]


# What the loader reads and packs as one unit.
Piece = Projection | NormSource | ExpertStack


@dataclass(frozen=True, slots=True)
class MlpLayout:
    """The weights of a dense MLP, or of one expert."""

    up: Projection  # gate|up, if gated
    down: Projection


@dataclass(frozen=True, slots=True)
class MoELayout:
    """The weights of a mixture-of-experts layer."""

    router: Projection
    up: ExpertStack
    down: ExpertStack
    shared: MlpLayout | None  # the shared expert
    shared_gate: Projection | None


@dataclass(frozen=True, slots=True)
class LayerLayout:
    """The weights of one decoder layer."""

    qkv: Projection
    qk_norms: tuple[NormSource, ...]  # Q's and K's, or empty
    out: Projection
    mlp_norm: NormSource | None
    mlp: MlpLayout | MoELayout
    output_norms: tuple[NormSource, ...]  # attention's and the MLP's, or empty
    # The residual add is fused with the norm that follows it, so a layer ends with the next
    # layer's input norm, and the last layer with the model's final norm.
    exit_norm: NormSource | None


@dataclass(frozen=True, slots=True)
class Layout:
    """The weights of a whole decoder on one shard, in the order in which a step uses them."""

    heads: range  # this shard's query heads
    kv_heads: range
    embedding: Projection
    project_in: Projection | None
    positions: Projection | None
    embedding_norm: NormSource | None
    entry_norm: NormSource | None  # the first layer's input norm
    layers: tuple[LayerLayout, ...]
    project_out: Projection | None  # this and the head are on rank 0 alone
    head: Projection | None  # if tied, its weight is not loaded, but LoRA needs its name


def pieces(node: object) -> Iterator[Piece]:
    """Every piece of a layout, in the order in which a step uses them."""
    if isinstance(node, Piece):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from pieces(item)
    elif is_dataclass(node):
        for field in fields(node):
            yield from pieces(getattr(node, field.name))


def projections(piece: Piece) -> tuple[Projection, ...]:
    """The matrices in a piece: none in a norm, and one for each expert in a stack."""
    if isinstance(piece, NormSource):
        return ()
    return piece.experts if isinstance(piece, ExpertStack) else (piece,)


def shard_layout(spec: DecoderSpec, rank: int = 0, shards: int = 1) -> Layout:
    """The layout of one tensor-parallel rank.

    Attention is split by head, and MLPs along their intermediate size. The rest is replicated.
    """
    split = TensorParallelSplit(rank, shards, (spec.scheme and spec.scheme.group) or 1)
    names, prefix = spec.names, spec.names.prefix
    width = spec.embedding_width or spec.hidden
    builders = [
        _LayerBuilder(spec, split, f"{prefix}{names.layers}.{i}.") for i in range(len(spec.layers))
    ]
    final_norm = _norm(spec, prefix, names.final_norm)
    if spec.wiring is Wiring.POST_NORM:
        norms = [None, *(builder.norm(names.mlp_norm) for builder in builders)]
    else:
        norms = [*(builder.norm(names.attention_norm) for builder in builders), final_norm]

    positions = project_in = project_out = head = None
    if names.positions:
        rows = range(spec.position_offset, spec.position_offset + spec.max_length)
        table = Part(prefix + names.positions, rows.stop, (rows,))
        positions = Projection((table,), spec.hidden, range(spec.hidden), role=Role.SMALL)
    if spec.embedding_width:
        project_in = _unsplit(prefix + "project_in", spec.hidden, width, Role.SMALL)
    if spec.embedding_width and rank == 0:
        project_out = _unsplit(prefix + "project_out", width, spec.hidden, Role.SMALL)
    if rank == 0:
        head = _unsplit(names.head, spec.vocab_size, width, Role.HEAD)
        head = replace(head, bias=Bias.HEAD in spec.bias)
    embedding = names.head if names.embedding_in_head else prefix + names.embedding
    role = Role.HEAD if spec.tied else Role.EMBEDDING
    return Layout(
        *split.heads(spec),
        embedding=_unsplit(embedding, spec.vocab_size, width, role),
        project_in=project_in,
        positions=positions,
        embedding_norm=_norm(spec, prefix, names.embedding_norm),
        entry_norm=norms[0],
        layers=tuple(
            builder.build(layer_spec.mlp, exit_norm)
            for builder, layer_spec, exit_norm in zip(builders, spec.layers, norms[1:], strict=True)
        ),
        project_out=project_out,
        head=head,
    )


@dataclass(frozen=True, slots=True)
class _LayerBuilder:
    """Builds one layer's `LayerLayout`. `prefix` begins the names of the layer's modules."""

    spec: DecoderSpec
    split: TensorParallelSplit
    prefix: str

    def build(self, mlp: int | Experts, exit_norm: NormSource | None) -> LayerLayout:
        spec, names = self.spec, self.spec.names
        heads, kv_heads = self.split.heads(spec)
        mlp_norm_names = {Wiring.PARALLEL: None, Wiring.POST_NORM: names.attention_norm}
        out = self._part(names.out, spec.hidden, range(spec.hidden))
        return LayerLayout(
            qkv=self._column_parallel(self._qkv(heads, kv_heads), Bias.QKV),
            qk_norms=self._qk_norms(heads, kv_heads),
            out=self._row_parallel(
                out, spec.heads * spec.head_size, self._head_rows(heads), Bias.OUT
            ),
            mlp_norm=_norm(spec, self.prefix, mlp_norm_names.get(spec.wiring, names.mlp_norm)),
            mlp=self._moe(mlp) if isinstance(mlp, Experts) else self._mlp(names.mlp, mlp),
            output_norms=tuple(map(self.norm, names.output_norms or ())),
            exit_norm=exit_norm,
        )

    def norm(self, name: str) -> NormSource:
        return NormSource(self.prefix + name, self.spec.norm, (self.spec.hidden,))

    def _qkv(self, heads: range, kv_heads: range) -> list[Part]:
        """This shard's rows of Q, K and V in that order, from three modules or a fused one."""
        spec, names = self.spec, self.spec.names.qkv
        if len(names) == 3:
            counts = (spec.heads, spec.kv_heads, spec.kv_heads)
            return [
                self._part(name, count * spec.head_size, self._head_rows(local))
                for name, count, local in zip(
                    names, counts, (heads, kv_heads, kv_heads), strict=True
                )
            ]
        # `order` lists this shard's heads by their positions in the fused module.
        if spec.interleaved:
            group = spec.heads // spec.kv_heads
            order = [head + 2 * (head // group) for head in heads]
            order += [head * (group + 2) + group + kv for kv in (0, 1) for head in kv_heads]
        else:
            order = [*heads]
            order += [spec.heads + kv * spec.kv_heads + head for kv in (0, 1) for head in kv_heads]
        outputs = (spec.heads + 2 * spec.kv_heads) * spec.head_size
        return [self._part(names[0], outputs, *(self._head_rows(range(i, i + 1)) for i in order))]

    def _qk_norms(self, heads: range, kv_heads: range) -> tuple[NormSource, ...]:
        spec = self.spec
        if spec.names.qk_norms is None:
            return ()
        q, k = (replace(self.norm(name), shape=(spec.head_size,)) for name in spec.names.qk_norms)
        if spec.qk_norm_per_head:
            q = replace(q, shape=(spec.heads, spec.head_size), heads=heads)
            k = replace(k, shape=(spec.kv_heads, spec.head_size), heads=kv_heads)
        return q, k

    def _mlp(self, names: MlpNames, width: int, expert: tuple[int, int] | None = None) -> MlpLayout:
        """A dense MLP, or the expert that `expert` gives as (index, number of experts)."""

        def part(name: str, outputs: int, *rows: range) -> Part:
            if expert is None:
                return self._part(name, outputs, *rows)
            if "{}" in name:
                return self._part(name.format(expert[0]), outputs, *rows)
            suffix = ".weight" if name.endswith(".weight") else ""
            stacked = self._part(name.removesuffix(suffix), outputs, *rows)
            return replace(stacked, expert=expert, suffix=suffix)

        local, hidden = self.split.inner(width), self.spec.hidden
        if self.spec.gated and len(names.up) == 1:
            up = [
                part(names.up[0], 2 * width, local, range(width + local.start, width + local.stop))
            ]
        else:
            up = [part(name, width, local) for name in names.up]
        bias = Bias.MLP.when(expert is None)
        down = self._row_parallel(part(names.down, hidden, range(hidden)), width, local, bias)
        return MlpLayout(self._column_parallel(up, bias), down)

    def _moe(self, experts: Experts) -> MoELayout:
        names, hidden, count = self.spec.names, self.spec.hidden, experts.count
        per_expert = [self._mlp(names.experts, experts.width, (i, count)) for i in range(count)]
        shared = shared_gate = None
        if experts.shared_width:
            shared = self._mlp(names.shared_expert, experts.shared_width)
            shared_gate = _unsplit(self.prefix + names.shared_gate, 1, hidden, Role.SMALL)
        return MoELayout(
            router=_unsplit(self.prefix + names.router, count, hidden, Role.SMALL),
            up=ExpertStack(tuple(mlp.up for mlp in per_expert)),
            down=ExpertStack(tuple(mlp.down for mlp in per_expert)),
            shared=shared,
            shared_gate=shared_gate,
        )

    def _column_parallel(self, parts: list[Part], bias: Bias) -> Projection:
        """A projection whose outputs are split across shards."""
        spec = self.spec
        biased = bool(bias & spec.bias)
        return Projection(tuple(parts), spec.hidden, range(spec.hidden), biased, spec.transposed)

    def _row_parallel(self, part: Part, inputs: int, columns: range, bias: Bias) -> Projection:
        """A projection whose inputs are split across shards.

        The shards' outputs are summed, so only rank 0 adds the bias.
        """
        biased = bool(bias & self.spec.bias) and self.split.rank == 0
        return Projection((part,), inputs, columns, biased, self.spec.transposed)

    def _part(self, name: str, outputs: int, *rows: range) -> Part:
        """The given rows of a module. Adjacent ranges are joined, so that they are read at once."""
        joined = [rows[0]]
        for span in rows[1:]:
            if span.start == joined[-1].stop:
                joined[-1] = range(joined[-1].start, span.stop)
            else:
                joined.append(span)
        return Part(self.prefix + name, outputs, tuple(joined))

    def _head_rows(self, heads: range) -> range:
        return range(heads.start * self.spec.head_size, heads.stop * self.spec.head_size)


def _norm(spec: DecoderSpec, prefix: str, name: str | None) -> NormSource | None:
    return NormSource(prefix + name, spec.norm, (spec.hidden,)) if name else None


def _unsplit(module: str, outputs: int, inputs: int, role: Role) -> Projection:
    return Projection((Part(module, outputs, (range(outputs),)),), inputs, range(inputs), role=role)
