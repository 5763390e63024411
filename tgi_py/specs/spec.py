"""`DecoderSpec`: all the ways in which one decoder differs from another. Defaults are Llama's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import Any

from tgi_py.specs.activation import Activation
from tgi_py.specs.positions import Rope
from tgi_py.specs.quantization import QuantScheme


class NormKind(Enum):
    """A kind of normalisation: RMSNorm or LayerNorm, and which weights it stores."""

    RMS = auto()
    RMS_PLUS_ONE = auto()  # Gemma's: the scale is 1 + the stored weight
    LAYER = auto()
    LAYER_UNBIASED = auto()
    LAYER_BARE = auto()  # no stored tensors at all


class Wiring(Enum):
    """How a layer's norms, attention and MLP connect to the residual stream."""

    SEQUENTIAL = auto()  # x += attention(norm(x)); x += mlp(norm(x))
    SANDWICH = auto()  # likewise, with each branch's output normalised too
    PARALLEL = auto()  # x += attention(norm(x)) + mlp(the same input)
    PARALLEL_TWO_NORMS = auto()  # likewise, with a norm for each
    NORMED_RESIDUAL = auto()  # x = norm(x); x += attention(x); then likewise the MLP
    POST_NORM = auto()  # x = norm(x + attention(x)); then likewise the MLP


class Bias(Flag):
    """The set of projections that have a bias."""

    NONE = 0
    QKV = auto()
    OUT = auto()
    MLP = auto()
    HEAD = auto()
    ATTENTION = QKV | OUT
    BODY = QKV | OUT | MLP

    def when(self, condition: bool) -> "Bias":
        """These flags if `condition` holds, and otherwise none."""
        return self if condition else Bias.NONE


@dataclass(frozen=True, slots=True)
class MlpNames:
    """The names of an MLP's modules in a checkpoint."""

    up: tuple[str, ...]  # gate and up; or one module, which holds both if the MLP is gated
    down: str


@dataclass(frozen=True, slots=True)
class Names:
    """The names of a checkpoint's modules.

    All but `head` follow `prefix`. Those from `attention_norm` on are relative to a layer.
    """

    prefix: str = "model."
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    embedding_in_head: bool = False  # tied weights were saved under the head's name alone
    embedding_norm: str | None = None
    positions: str | None = None  # learned position embeddings
    final_norm: str | None = "norm"
    layers: str = "layers"

    attention_norm: str = "input_layernorm"
    # Three modules, or one fused module.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] | None = None
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: MlpNames = MlpNames(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
    output_norms: tuple[str, str] | None = None  # after attention and MLP, for sandwich norms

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
    """The sizes and routing of a mixture-of-experts (MoE) layer."""

    count: int
    chosen: int  # experts per token: the router's top-k
    width: int  # each expert's intermediate size
    renormalize: bool = True  # the chosen experts' weights sum to one
    shared_width: int | None = None  # of a shared expert, which every token goes through


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """What can differ from one layer of a decoder to the next."""

    mlp: int | Experts  # a dense MLP's intermediate size, or a mixture of experts
    scale: float  # of attention scores
    rope: Rope | None = None
    window: int | None = None  # of sliding-window attention


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderSpec:
    """A decoder-only model's architecture, as its family reads it from config.json."""

    family: str = ""
    vocab_size: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    layers: tuple[LayerSpec, ...]
    eps: float  # of the norms
    activation: Activation
    tied: bool  # the LM head shares the embedding's weight
    scheme: QuantScheme | None = None

    names: Names = Names()
    interleaved: bool = False  # a fused QKV has each KV group's Q, K and V together, not Q|K|V
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]

    norm: NormKind = NormKind.RMS
    qk_norm_per_head: bool = False  # each head has weights of its own
    wiring: Wiring = Wiring.SEQUENTIAL
    bias: Bias = Bias.NONE
    gated: bool = True  # the MLP is act(gate) * up, as in SwiGLU

    paired_rope: bool = False  # GPT-J style: rotates (2i, 2i + 1), not (i, i + half)
    slopes: tuple[float, ...] | None = None  # ALiBi's
    position_offset: int = 0  # unused first rows of the learned position embeddings
    clip: float | None = None  # Q, K and V are clamped to this magnitude
    attention_cap: float | None = None  # soft cap of attention scores

    embedding_width: int | None = None  # if it is not `hidden`, as in OPT-350M
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # soft cap of the logits

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct rotary embeddings that the layers use."""
        return tuple(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    @property
    def rope_fixed_until(self) -> int | None:
        """The longest prompt whose RoPE frequencies do not depend on its length, if any do."""
        return min((rope.fixed_until for rope in self.ropes if rope.fixed_until), default=None)

    def by_layer(self, **columns: Iterable[Any]) -> "DecoderSpec":
        """A copy with fields of `LayerSpec` replaced. Each keyword gives a value for every layer.

        Surplus values are ignored, so `itertools.repeat` sets all layers alike.
        """
        rows = zip(self.layers, *columns.values(), strict=False)
        layers = (replace(layer, **dict(zip(columns, row, strict=True))) for layer, *row in rows)
        return replace(self, layers=tuple(layers))
