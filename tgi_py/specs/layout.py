"""What one shard holds, and where each piece lies in a checkpoint.

The tensor check, the memory estimate and the loader all read this one description.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace

from tgi_py.specs.projection import Part, Projection, Role
from tgi_py.specs.spec import Bias, DecoderSpec, Experts, MlpNames, NormKind, Wiring
from tgi_py.specs.tensor_parallel import TensorParallelSplit


@dataclass(frozen=True, slots=True)
class NormSource:
    module: str
    kind: NormKind
    shape: tuple[int, ...]  # as stored
    heads: range | None = None  # this shard's rows, where each head has its own

    @property
    def tensors(self) -> tuple[str, ...]:
        """The weight, then the bias, as far as they are stored."""
        stored = {NormKind.LAYER: 2, NormKind.LAYER_BARE: 0}.get(self.kind, 1)
        return (f"{self.module}.weight", f"{self.module}.bias")[:stored]


@dataclass(frozen=True, slots=True)
class ExpertStack:
    """The same matrix of every expert."""

    experts: tuple[Projection, ...]


Piece = Projection | NormSource | ExpertStack


@dataclass(frozen=True, slots=True)
class MlpLayout:
    up: Projection  # gate|up, if gated
    down: Projection


@dataclass(frozen=True, slots=True)
class MoELayout:
    router: Projection
    up: ExpertStack
    down: ExpertStack
    shared: MlpLayout | None
    shared_gate: Projection | None


@dataclass(frozen=True, slots=True)
class BlockLayout:
    qkv: Projection
    qk_norms: tuple[NormSource, ...]  # both or neither
    out: Projection
    mlp_norm: NormSource | None
    mlp: MlpLayout | MoELayout
    output_norms: tuple[NormSource, ...]
    # Adding to the residual is fused with the norm that follows, so a block ends with the
    # next block's first norm, and the last with the final norm.
    exit_norm: NormSource | None


@dataclass(frozen=True, slots=True)
class Layout:
    heads: range
    kv_heads: range
    embedding: Projection
    project_in: Projection | None
    positions: Projection | None
    embedding_norm: NormSource | None
    entry_norm: NormSource | None
    blocks: tuple[BlockLayout, ...]
    project_out: Projection | None  # this and the head are on rank 0 alone
    head: Projection | None  # if tied, it is never read, but names the module for adapters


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
    if isinstance(piece, NormSource):
        return ()
    return piece.experts if isinstance(piece, ExpertStack) else (piece,)


def shard_layout(spec: DecoderSpec, rank: int = 0, shards: int = 1) -> Layout:
    """Attention is split by head and MLPs by column. The rest is replicated."""
    share = TensorParallelSplit(rank, shards, (spec.scheme and spec.scheme.group) or 1)
    names, prefix = spec.names, spec.names.prefix
    width = spec.embedding_width or spec.hidden
    layers = [_Layer(spec, share, f"{prefix}{names.layers}.{i}.") for i in range(len(spec.layers))]
    final_norm = _norm(spec, prefix, names.final_norm)
    if spec.wiring is Wiring.POST_NORM:
        norms = [None, *(layer.norm(names.mlp_norm) for layer in layers)]
    else:
        norms = [*(layer.norm(names.attention_norm) for layer in layers), final_norm]

    positions = project_in = project_out = head = None
    if names.positions:
        rows = range(spec.position_offset, spec.position_offset + spec.max_length)
        table = Part(prefix + names.positions, rows.stop, (rows,))
        positions = Projection((table,), spec.hidden, range(spec.hidden), role=Role.SMALL)
    if spec.embedding_width:
        project_in = _whole(prefix + "project_in", spec.hidden, width, Role.SMALL)
    if spec.embedding_width and rank == 0:
        project_out = _whole(prefix + "project_out", width, spec.hidden, Role.SMALL)
    if rank == 0:
        head = _whole(names.head, spec.vocab_size, width, Role.HEAD)
        head = replace(head, bias=Bias.HEAD in spec.bias)
    embedding = names.head if names.embedding_in_head else prefix + names.embedding
    role = Role.HEAD if spec.tied else Role.EMBEDDING
    return Layout(
        *share.heads(spec),
        embedding=_whole(embedding, spec.vocab_size, width, role),
        project_in=project_in,
        positions=positions,
        embedding_norm=_norm(spec, prefix, names.embedding_norm),
        entry_norm=norms[0],
        blocks=tuple(
            layer.block(layer_spec.mlp, exit_norm)
            for layer, layer_spec, exit_norm in zip(layers, spec.layers, norms[1:], strict=True)
        ),
        project_out=project_out,
        head=head,
    )


@dataclass(frozen=True, slots=True)
class _Layer:
    spec: DecoderSpec
    share: TensorParallelSplit
    prefix: str

    def block(self, mlp: int | Experts, exit_norm: NormSource | None) -> BlockLayout:
        spec, names = self.spec, self.spec.names
        heads, kv_heads = self.share.heads(spec)
        between = {Wiring.PARALLEL: None, Wiring.POST_NORM: names.attention_norm}
        out = self._part(names.out, spec.hidden, range(spec.hidden))
        return BlockLayout(
            qkv=self._by_rows(self._qkv(heads, kv_heads), Bias.QKV),
            qk_norms=self._qk_norms(heads, kv_heads),
            out=self._by_columns(out, spec.heads * spec.head_size, self._span(heads), Bias.OUT),
            mlp_norm=_norm(spec, self.prefix, between.get(spec.wiring, names.mlp_norm)),
            mlp=self._mixture(mlp) if isinstance(mlp, Experts) else self._mlp(names.mlp, mlp),
            output_norms=tuple(map(self.norm, names.output_norms or ())),
            exit_norm=exit_norm,
        )

    def norm(self, name: str) -> NormSource:
        return NormSource(self.prefix + name, self.spec.norm, (self.spec.hidden,))

    def _qkv(self, heads: range, kv_heads: range) -> list[Part]:
        spec, names = self.spec, self.spec.names.qkv
        if len(names) == 3:
            counts = (spec.heads, spec.kv_heads, spec.kv_heads)
            return [
                self._part(name, count * spec.head_size, self._span(mine))
                for name, count, mine in zip(
                    names, counts, (heads, kv_heads, kv_heads), strict=True
                )
            ]
        if spec.interleaved:
            group = spec.heads // spec.kv_heads
            order = [head + 2 * (head // group) for head in heads]
            order += [head * (group + 2) + group + kv for kv in (0, 1) for head in kv_heads]
        else:
            order = [*heads]
            order += [spec.heads + kv * spec.kv_heads + head for kv in (0, 1) for head in kv_heads]
        outputs = (spec.heads + 2 * spec.kv_heads) * spec.head_size
        return [self._part(names[0], outputs, *(self._span(range(at, at + 1)) for at in order))]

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
        def part(name: str, outputs: int, *rows: range) -> Part:
            if expert is None:
                return self._part(name, outputs, *rows)
            if "{}" in name:
                return self._part(name.format(expert[0]), outputs, *rows)
            suffix = ".weight" if name.endswith(".weight") else ""
            stacked = self._part(name.removesuffix(suffix), outputs, *rows)
            return replace(stacked, expert=expert, suffix=suffix)

        mine, hidden = self.share.inner(width), self.spec.hidden
        if self.spec.gated and len(names.up) == 1:
            up = [part(names.up[0], 2 * width, mine, range(width + mine.start, width + mine.stop))]
        else:
            up = [part(name, width, mine) for name in names.up]
        bias = Bias.MLP.when(expert is None)
        down = self._by_columns(part(names.down, hidden, range(hidden)), width, mine, bias)
        return MlpLayout(self._by_rows(up, bias), down)

    def _mixture(self, experts: Experts) -> MoELayout:
        names, hidden, count = self.spec.names, self.spec.hidden, experts.count
        each = [self._mlp(names.experts, experts.width, (i, count)) for i in range(count)]
        shared = shared_gate = None
        if experts.shared_width:
            shared = self._mlp(names.shared_expert, experts.shared_width)
            shared_gate = _whole(self.prefix + names.shared_gate, 1, hidden, Role.SMALL)
        return MoELayout(
            router=_whole(self.prefix + names.router, count, hidden, Role.SMALL),
            up=ExpertStack(tuple(mlp.up for mlp in each)),
            down=ExpertStack(tuple(mlp.down for mlp in each)),
            shared=shared,
            shared_gate=shared_gate,
        )

    def _by_rows(self, parts: list[Part], bias: Bias) -> Projection:
        spec = self.spec
        biased = bool(bias & spec.bias)
        return Projection(tuple(parts), spec.hidden, range(spec.hidden), biased, spec.transposed)

    def _by_columns(self, part: Part, inputs: int, columns: range, bias: Bias) -> Projection:
        biased = bool(bias & self.spec.bias) and self.share.rank == 0
        return Projection((part,), inputs, columns, biased, self.spec.transposed)

    def _part(self, name: str, outputs: int, *rows: range) -> Part:
        """Joins neighbouring rows, so that they are read at once."""
        joined = [rows[0]]
        for span in rows[1:]:
            if span.start == joined[-1].stop:
                joined[-1] = range(joined[-1].start, span.stop)
            else:
                joined.append(span)
        return Part(self.prefix + name, outputs, tuple(joined))

    def _span(self, heads: range) -> range:
        return range(heads.start * self.spec.head_size, heads.stop * self.spec.head_size)


def _norm(spec: DecoderSpec, prefix: str, name: str | None) -> NormSource | None:
    return NormSource(prefix + name, spec.norm, (spec.hidden,)) if name else None


def _whole(module: str, outputs: int, inputs: int, role: Role) -> Projection:
    return Projection((Part(module, outputs, (range(outputs),)),), inputs, range(inputs), role=role)
