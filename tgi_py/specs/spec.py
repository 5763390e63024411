"""All the ways in which one decoder differs from another. The defaults are Llama's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import Any

from tgi_py.specs.activation import Activation
from tgi_py.specs.positions import Rope
from tgi_py.specs.quantization import QuantScheme


class NormKind(Enum):
    RMS = auto()
    RMS_PLUS_ONE = auto()  # the stored weight is the scale less one
    LAYER = auto()
    LAYER_UNBIASED = auto()
    LAYER_BARE = auto()  # no stored tensors at all


class Wiring(Enum):
    """How a layer's norms, attention and MLP meet the residual stream."""

    SEQUENTIAL = auto()  # x += attention(norm(x)); x += mlp(norm(x))
    SANDWICH = auto()  # likewise, with each branch's output normalised too
    PARALLEL = auto()  # x += attention(norm(x)) + mlp(the same input)
    PARALLEL_TWO_NORMS = auto()  # likewise, with a norm for each
    NORMED_RESIDUAL = auto()  # x = norm(x); x += attention(x); and so for the MLP
    POST_NORM = auto()  # x = norm(x + attention(x)); and so for the MLP


class Bias(Flag):
    NONE = 0
    QKV = auto()
    OUT = auto()
    MLP = auto()
    HEAD = auto()
    ATTENTION = QKV | OUT
    BODY = QKV | OUT | MLP

    def when(self, condition: bool) -> "Bias":
        return self if condition else Bias.NONE


@dataclass(frozen=True, slots=True)
class MlpNames:
    up: tuple[str, ...]  # gate and up; or one module, which holds both if the MLP is gated
    down: str


@dataclass(frozen=True, slots=True)
class Names:
    """A checkpoint's modules. A layer's are relative to it; all but the head take the prefix."""

    prefix: str = "model."
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    embedding_in_head: bool = False  # tied weights were saved under the head's name alone
    embedding_norm: str | None = None
    positions: str | None = None  # a learned table
    final_norm: str | None = "norm"
    layers: str = "layers"

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one
    qk_norms: tuple[str, str] | None = None
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: MlpNames = MlpNames(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
    output_norms: tuple[str, str] | None = None  # of attention and MLP, in a sandwich

    router: str = "mlp.gate"
    # `{}` is the expert's number. Without it, these name whole tensors that stack all experts.
    experts: MlpNames = MlpNames(
        ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"), "mlp.experts.{}.down_proj"
    )
    shared_expert: MlpNames = MlpNames(
        ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), "mlp.shared_expert.down_proj"
    )
    shared_gate: str = "mlp.shared_expert_gate"


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int
    renormalize: bool = True  # the chosen experts' weights sum to one
    shared_width: int | None = None  # of one more expert, which every token takes


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mlp: int | Experts  # a dense MLP's inner width, or a mixture
    scale: float  # of attention scores
    rope: Rope | None = None
    window: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderSpec:
    family: str = ""
    vocab_size: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    layers: tuple[LayerSpec, ...]
    eps: float
    activation: Activation
    tied: bool
    scheme: QuantScheme | None = None

    names: Names = Names()
    interleaved: bool = False  # a fused QKV runs Q.. K V for each KV head, not Q|K|V
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]

    norm: NormKind = NormKind.RMS
    qk_norm_per_head: bool = False  # each head has weights of its own
    wiring: Wiring = Wiring.SEQUENTIAL
    bias: Bias = Bias.NONE
    gated: bool = True

    paired_rope: bool = False
    slopes: tuple[float, ...] | None = None  # ALiBi's
    position_offset: int = 0  # unused first rows of the learned table
    clip: float | None = None
    attention_cap: float | None = None

    embedding_width: int | None = None  # where projections join it to `hidden`
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    @property
    def rope_fixed_until(self) -> int | None:
        return min((rope.fixed_until for rope in self.ropes if rope.fixed_until), default=None)

    def by_layer(self, **columns: Iterable[Any]) -> "DecoderSpec":
        """Sets fields of `LayerSpec`, each from a sequence of at least one value a layer."""
        rows = zip(self.layers, *columns.values(), strict=False)
        layers = (replace(layer, **dict(zip(columns, row, strict=True))) for layer, *row in rows)
        return replace(self, layers=tuple(layers))
