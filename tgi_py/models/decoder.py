"""The decoder-only transformer that serves every family, on every back end."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.operands import AttentionParams, NormParams
from tgi_py.kernels.ops import KvCache, Ops
from tgi_py.models.buffers import allocate
from tgi_py.models.layers.attention import SelfAttention
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.decoder_layer import DecoderLayer
from tgi_py.models.layers.linear import Linear
from tgi_py.models.layers.mlp import Mlp
from tgi_py.models.layers.moe import MoE
from tgi_py.models.layers.rotary import Rotary
from tgi_py.specs.layout import LayerLayout, Layout, MlpLayout, MoELayout, Piece
from tgi_py.specs.projection import Projection
from tgi_py.specs.spec import DecoderSpec, Experts, LayerSpec
from tgi_py.weights.linear import WeightReader


class Decoder:
    """A `LoadedModel`: the embedding, the layers and the LM head, or one shard of them.

    `loaded` has a `NormParams` or a packed matrix for each piece of the layout.
    """

    paged = True

    def __init__(
        self,
        spec: DecoderSpec,
        layout: Layout,
        loaded: Mapping[Piece, Any],
        reader: WeightReader,
        ops: Ops,
        summary: str,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.spec, self.ops, self.summary = spec, ops, summary
        self.rank, self.world_size = rank, world_size
        self.reader = reader  # DoRA adapters read base weights again
        self.vocab_size, self.max_length = spec.vocab_size, spec.max_length
        self.rope_fixed_until = spec.rope_fixed_until
        self.linears: list[Linear] = []  # every layer that a LoRA adapter can target

        self._layout, self._loaded = layout, loaded
        self._project_in = self._linear(layout.project_in) if layout.project_in else None
        self._blocks = list(map(self._layer, spec.layers, layout.layers))
        self._project_out = self._linear(layout.project_out) if layout.project_out else None
        self._head = self._linear(layout.head) if layout.head else None

        self._caches: list[KvCache] = []
        # By identity, so that tied weights count once.
        self.weight_bytes = sum(map(_nbytes, {id(item): item for item in loaded.values()}.values()))
        self.block_bytes = len(spec.layers) * sum(t.nbytes for t in self._new_cache(1).tensors)

    def with_ops(self, ops: Ops) -> "Decoder":
        """A decoder that shares these weights, but calls `ops`. The self-check traces one."""
        parts = self.spec, self._layout, self._loaded, self.reader
        return Decoder(*parts, ops, self.summary, self.rank, self.world_size)

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        spec, ops = self.spec, self.ops
        self._buffers = allocate(spec, self._layout, ops, tokens)
        self._rotaries = [Rotary(rope, ops, tokens, slots) for rope in spec.ropes]
        self._head_input, self._projected = (
            torch.empty(outputs, width, dtype=ops.dtype, device=ops.device)
            for width in (spec.hidden, spec.embedding_width or 0)
        )

    def allocate_cache(self, blocks: int) -> None:
        self._caches.clear()
        self._caches.extend(self._new_cache(blocks) for _ in self._blocks)

    def admit(self, slot: int, prompt_length: int) -> None:
        for rotary in self._rotaries:
            rotary.admit(slot, prompt_length)

    def forward(self, batch: Batch) -> None:
        angles = [rotary.angles(batch) for rotary in self._rotaries]
        buffers = self._buffers.for_tokens(batch.shape.tokens)
        step = ForwardContext(self.ops, batch, buffers, angles, tensor_parallel=self.world_size > 1)
        self._embed(step)
        for layer, cache in zip(self._blocks, self._caches, strict=True):
            layer(step, cache)

    def logits(self, picks: Tensor, batch: Batch, out: Tensor) -> None:
        assert self._head is not None, "only rank 0 has the head"
        ops, spec, x = self.ops, self.spec, self._head_input[: len(picks)]
        final = self._buffers.normed if self._blocks[-1].exit_norm else self._buffers.residual
        ops.gather(final, picks, x)
        if self._project_out:
            hidden, x = x, self._projected[: len(picks)]
            self._project_out(ops, batch, hidden, x)
        self._head(ops, batch, x, out)
        if spec.logit_scale != 1 or spec.logit_cap:
            ops.scale_logits(out, spec.logit_scale, spec.logit_cap)

    def _embed(self, step: ForwardContext) -> None:
        """Writes the embeddings to `residual`, and the first layer's input to `normed`."""
        ops, layout, loaded, buffers = self.ops, self._layout, self._loaded, step.buffers
        ops.read_tokens(step.batch, buffers.ids)
        embedded = buffers.embedded if self._project_in else buffers.residual
        ops.lookup(loaded[layout.embedding], buffers.ids, embedded, self.spec.embedding_scale)
        if self._project_in:
            self._project_in(ops, step.batch, embedded, buffers.residual)
        if layout.positions:
            ops.lookup(loaded[layout.positions], step.batch.positions, buffers.out)
            ops.add(buffers.out, buffers.residual)
        if layout.embedding_norm:
            ops.norm(buffers.residual, loaded[layout.embedding_norm], buffers.residual)
        if layout.entry_norm:
            ops.norm(buffers.residual, loaded[layout.entry_norm], buffers.normed)

    def _new_cache(self, blocks: int) -> KvCache:
        return self.ops.new_cache(blocks, len(self._layout.kv_heads), self.spec.head_size)

    def _layer(self, layer_spec: LayerSpec, layout: LayerLayout) -> DecoderLayer:
        spec, loaded = self.spec, self._loaded
        attention = SelfAttention(
            qkv_proj=self._linear(layout.qkv),
            qk_norms=tuple(loaded[norm] for norm in layout.qk_norms),
            params=self._attention_params(layer_spec),
            rope_index=spec.ropes.index(layer_spec.rope) if layer_spec.rope else None,
            out_proj=self._linear(layout.out),
        )
        mlp = layout.mlp
        return DecoderLayer(
            wiring=spec.wiring,
            residual_scale=spec.residual_scale,
            attention=attention,
            mlp_norm=loaded[layout.mlp_norm] if layout.mlp_norm else None,
            mlp=self._mlp(mlp) if isinstance(mlp, MlpLayout) else self._moe(layer_spec, mlp),
            output_norms=tuple(loaded[norm] for norm in layout.output_norms),
            exit_norm=loaded[layout.exit_norm] if layout.exit_norm else None,
        )

    def _attention_params(self, layer: LayerSpec) -> AttentionParams:
        spec, heads = self.spec, self._layout.heads
        slopes = spec.slopes and spec.slopes[heads.start : heads.stop]
        return AttentionParams(
            heads=len(heads),
            kv_heads=len(self._layout.kv_heads),
            head_size=spec.head_size,
            scale=layer.scale,
            window=layer.window,
            cap=spec.attention_cap,
            slopes=torch.tensor(slopes, device=self.ops.device) if slopes else None,
            paired=spec.paired_rope,
            clip=spec.clip,
        )

    def _mlp(self, mlp: MlpLayout) -> Mlp:
        return Mlp(self._linear(mlp.up), self.spec.activation, self._linear(mlp.down))

    def _moe(self, layer: LayerSpec, moe: MoELayout) -> MoE:
        assert isinstance(layer.mlp, Experts)
        shared = None
        if moe.shared and moe.shared_gate:
            shared = self._mlp(moe.shared), self._linear(moe.shared_gate)
        return MoE(
            router=self._linear(moe.router),
            renormalize=layer.mlp.renormalize,
            up_proj=self._loaded[moe.up],
            activation=self.spec.activation,
            down_proj=self._loaded[moe.down],
            shared_expert=shared,
        )

    def _linear(self, projection: Projection) -> Linear:
        """Builds a linear layer, and lists it in `linears`."""
        self.linears.append(Linear(projection, self._loaded[projection]))
        return self.linears[-1]


def _nbytes(item: Any) -> int:
    if isinstance(item, NormParams):
        return item.weight.nbytes + (0 if item.bias is None else item.bias.nbytes)
    return int(item.nbytes)
