"""Gives a GGUF file's tensors the names, shapes and order that transformers' checkpoint has.

Nothing is read. A fused tensor or a stack of experts becomes several `TensorInfo`s that point into
it, and what must be reordered or recomputed gets an `Undo`, which the checkpoint reader applies.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from tgi_py.specs.block_formats import BLOCK_FORMATS
from tgi_py.store.formats.tensors import Reorder, TensorInfo, Undo, ValueChange
from tgi_py.store.gguf.architectures import Architecture
from tgi_py.store.gguf.configs import RawConfig
from tgi_py.store.gguf.model import GgufModel

_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(.+)", re.ASCII)
_MAX_TENSORS = 1 << 18  # once the experts are apart; Kimi K2 has 70,000


class TensorRenamer:
    """Translates the tensors of one model, a file at a time."""

    def __init__(self, architecture: Architecture, model: GgufModel, config: RawConfig) -> None:
        self._architecture = architecture
        self._model = model
        self._config = config
        self._names: set[str] = set()

    def rename(self, tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """Raises `Fault` for a tensor that is not understood, since it may change the output."""
        renamed = {}
        for stored_name, stored in tensors.items():
            for name, info in self._translate(stored_name, stored):
                is_matrix = len(info.shape) == 2 and info.shape[1] == stored.shape[-1]
                if info.dtype in BLOCK_FORMATS and not is_matrix:
                    raise self._model.metadata.unsupported(f"stores {stored_name} as {info.dtype}")
                if name in self._names or len(self._names) == _MAX_TENSORS:
                    raise self._model.metadata.damaged(f"has too many tensors, at {stored_name}")
                self._names.add(name)
                renamed[name] = info
        return renamed

    def _translate(self, name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
        architecture = self._architecture
        if not (found := _IN_LAYER.fullmatch(name)):
            if name.removesuffix(".weight") not in self._model.factors:
                yield self._look_up(architecture.outer, name, name), self._restore(name, info)
            return
        layer = int(found[1])
        if (
            self._config["num_hidden_layers"]
            <= layer
            < self._model.metadata.integer(".block_count")
        ):
            return  # multi-token prediction
        if found[2] == "attn_kv_b.weight" and self._config.get("split_kv_b_proj"):
            return  # some files have it beside its two halves
        for part, part_info in self._unfuse(layer, found[2], info):
            new_name = self._look_up(architecture.layer, part, name)
            new_name = f"{architecture.layers_prefix}.{layer}.{new_name}"
            if "{}" not in new_name:
                yield new_name, self._restore(part, part_info)
                continue
            # The stride is the stored stack's, since gate and up may be halves of each entry.
            for expert in range(info.shape[0]):
                offset = part_info.offset + expert * (info.nbytes // info.shape[0])
                yield new_name.format(expert), TensorInfo(info.dtype, part_info.shape[1:], offset)

    def _look_up(self, names: Mapping[str, str], name: str, full_name: str) -> str:
        module, _, suffix = name.rpartition(".")
        if name in names:
            return names[name]
        if module in names and suffix in ("weight", "bias"):
            return f"{names[module]}.{suffix}"
        raise self._model.metadata.unsupported(f"has the tensor {full_name}, which is not known")

    def _unfuse(self, layer: int, name: str, info: TensorInfo) -> list[tuple[str, TensorInfo]]:
        """The tensors that were concatenated to make this one, under GGUF's names for them."""
        module, _, suffix = name.rpartition(".")
        rows, shapes = info.shape[0], self._model.shapes
        attention_out = shapes.get(f"blk.{layer}.attn_output.weight")
        is_gated = "linear_num_key_heads" in self._config  # Qwen3.5's Q has a gate beside it
        stays_fused = "attn_qkv" in self._architecture.layer and not is_gated
        if module == "attn_qkv" and attention_out and not stays_fused:
            queries = attention_out[-1] * (2 if is_gated else 1)
            keys = (rows - queries) // 2
            parts = self._split(name, info, attn_q=queries, attn_k=keys, attn_v=keys)
        elif module == "attn_qkv_gate":
            values = self._model.shape(f"blk.{layer}.ssm_out.weight")[-1]
            parts = self._split(name, info, attn_qkv=rows - values, attn_gate=values)
        elif module == "ssm_beta_alpha":
            parts = self._split(name, info, ssm_beta=rows // 2, ssm_alpha=rows // 2)
        elif module == "ssm_ba" and is_gated:
            parts = self._split_by_key_head(info)
        elif module == "ffn_gate_up_exps" and len(info.shape) > 1:
            half, entry = info.shape[1] // 2, replace(info, shape=info.shape[1:])
            parts = self._split(name, entry, ffn_gate_exps=half, ffn_up_exps=half)
            parts = {key: replace(part, shape=(rows, *part.shape)) for key, part in parts.items()}
        else:
            return [(name, info)]
        return [(f"{key}.{suffix}", part) for key, part in parts.items()]

    def _split(self, name: str, info: TensorInfo, **sizes: int) -> dict[str, TensorInfo]:
        if min(sizes.values()) < 1 or sum(sizes.values()) != info.shape[0]:
            raise self._model.metadata.damaged(f"has a fused {name} that does not fit its layer")
        parts, offset = {}, info.offset
        for key, size in sizes.items():
            parts[key] = TensorInfo(info.dtype, (size, *info.shape[1:]), offset)
            offset += size * (info.nbytes // info.shape[0])
        return parts

    def _split_by_key_head(self, info: TensorInfo) -> dict[str, TensorInfo]:
        """Qwen3-Next's b and a, which alternate: one key head's b, then its a."""
        key_heads, group = self._delta_heads()
        parts = self._split("ssm_ba", info, ssm_beta=key_heads * group, ssm_alpha=key_heads * group)
        undo = Undo(rows=Reorder(0, (key_heads, group), (2 * group, 1)))
        offsets = info.offset, info.offset + group * (info.nbytes // info.shape[0])
        return {
            key: replace(part, offset=offset, undo=undo)
            for (key, part), offset in zip(parts.items(), offsets, strict=True)
        }

    def _restore(self, name: str, info: TensorInfo) -> TensorInfo:
        """The tensor as it was before the converter changed it."""
        architecture, module = self._architecture, name.removesuffix(".weight")
        module = module.removesuffix(".bias")
        info = replace(info, shape=self._original_shape(name, info.shape))
        rows = columns = values = None
        if architecture.paired_rope and module in ("attn_q", "attn_k"):
            size = self._config["head_dim"]
            rows = Reorder(0, (info.shape[0] // size, 2, size // 2), (size, 1, 2))
        if architecture.tiled_value_heads:
            rows, columns = self._value_head_orders(module)
        if architecture.norms_plus_one and module.endswith("norm") and module != "ssm_norm":
            values = ValueChange.PLUS_ONE
        if module == "ssm_a":
            values = ValueChange.NEGATIVE_EXP
        if not (rows or columns or values):
            return info
        for order, length in ((rows, info.shape[0]), (columns, info.shape[-1])):
            if order and order.start + math.prod(order.shape) != length:
                raise self._model.metadata.damaged(f"has a {name} that does not fit its heads")
        return replace(info, undo=Undo(rows, columns, values))

    def _original_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        is_mamba1 = "ssm_x" in self._architecture.layer
        if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            return shape[0], 1, math.prod(shape[1:])
        if name in ("ssm_a", "ssm_d", "ssm_norm.weight") and not is_mamba1:
            return (math.prod(shape),)
        if name in ("ffn_gate_inp_shexp.weight", "attn_k_b.weight", "attn_v_b.weight"):
            return math.prod(shape[:-1]), shape[-1]
        return tuple(shape)

    def _value_head_orders(self, module: str) -> tuple[Reorder | None, Reorder | None]:
        """For rows and for columns. transformers keeps one key head's value heads together."""
        (key_heads, group), size = self._delta_heads(), self._config["linear_value_head_dim"]

        def order(start: int, size: int) -> Reorder | None:
            tiled = Reorder(start, (key_heads, group, size), (size, key_heads * size, 1))
            return tiled if group > 1 else None

        if module in ("attn_qkv", "ssm_conv1d"):
            return order(2 * key_heads * self._config["linear_key_head_dim"], size), None
        if module in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            return order(0, 1), None
        if module == "attn_gate":
            return order(0, size), None
        return None, order(0, size) if module == "ssm_out" else None

    def _delta_heads(self) -> tuple[int, int]:
        """The key heads, and the value heads that share each."""
        key_heads = self._config["linear_num_key_heads"]
        return key_heads, self._config["linear_num_value_heads"] // key_heads
