"""What every family reads from its config in the same way."""

from collections.abc import Callable
from dataclasses import replace
from enum import Flag, auto

from tgi_py.specs.activation import Activation
from tgi_py.specs.config import Config
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.positions import read_rope
from tgi_py.specs.spec import DecoderSpec, LayerSpec

# A sanity limit on layers, heads, experts, and head and patch sizes. No real model is near it.
MAX_SIZE = 4096

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_accurate": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    "quick_gelu": Activation.QUICK_GELU,
}
_LAYER_TYPE_IS_SLIDING = {"sliding_attention": True, "full_attention": False}


class Bias(Flag):
    """A set of projections that have a bias."""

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


def read_shape(
    config: Config,
    *,
    inner: int | None = None,
    eps: tuple[str, float] = ("rms_norm_eps", 1e-6),
    activation: tuple[str, str] = ("hidden_act", "silu"),
    tied: bool = False,
    grouped: bool = True,
) -> DecoderSpec:
    """The spec of a Llama of this config's sizes, with no position encoding yet.

    `inner` overrides `intermediate_size`. `eps` and `activation` are each a key and its default.
    `grouped` says that the family has grouped-query attention: other families never read
    `num_key_value_heads`, and may have saved a stale value.
    """
    hidden = config.integer("hidden_size")
    heads = config.integer("num_attention_heads", maximum=MAX_SIZE)
    if hidden % heads and not config.has("head_dim"):
        raise config.bad("num_attention_heads", f"a divisor of the hidden size, {hidden}")
    head_size = config.integer("head_dim", hidden // heads, maximum=MAX_SIZE)
    if head_size % 2 or head_size > MAX_SIZE:
        raise config.bad("head_dim", f"an even number up to {MAX_SIZE}")
    kv_heads = read_kv_heads(config, "num_key_value_heads", heads) if grouped else heads
    layer = LayerSpec(
        Attention(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=head_size**-0.5),
        Mlp(
            width=inner or config.integer("intermediate_size"),
            activation=config.choice(activation[0], ACTIVATIONS, activation[1]),
        ),
    )
    return DecoderSpec(
        vocab_size=config.integer("vocab_size"),
        hidden=hidden,
        max_length=config.integer("max_position_embeddings", 2048),
        layers=(layer,) * config.integer("num_hidden_layers", maximum=MAX_SIZE),
        eps=config.number(*eps),
        tied=config.flag("tie_word_embeddings", tied),
    )


def read_kv_heads(config: Config, key: str, heads: int) -> int:
    kv_heads = config.integer(key, heads)
    if heads % kv_heads:
        raise config.bad(key, f"a divisor of the number of heads, {heads}")
    return kv_heads


def with_bias(spec: DecoderSpec, bias: Bias) -> DecoderSpec:
    """Gives these projections a bias, and the others none."""
    spec = spec.update(Attention, qkv_bias=Bias.QKV in bias, out_bias=Bias.OUT in bias)
    return replace(spec.update(Mlp, bias=Bias.MLP in bias), head_bias=Bias.HEAD in bias)


def with_rope(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """Gives every layer the config's rotary embedding."""
    rope = read_rope(config, spec.first(Attention).head_size)
    return replace(spec, max_length=rope.max_length).update(Attention, rope=rope)


def with_windows(
    spec: DecoderSpec, config: Config, is_sliding: Callable[[int], bool] = lambda layer: True
) -> DecoderSpec:
    """Gives the config's sliding window to the layers that use it.

    `is_sliding` is the family's rule, by layer index, for configs that do not list `layer_types`.
    """
    count = len(spec.layers)
    if config.has("layer_types"):
        sliding = config.choices("layer_types", _LAYER_TYPE_IS_SLIDING, count)
    else:
        sliding = tuple(map(is_sliding, range(count)))
    window = config.optional_integer("sliding_window")
    return spec.by_layer(Attention, window=[window if local else None for local in sliding])


def read_experts(config: Config, dense: Mlp, width_key: str = "intermediate_size") -> MoE:
    """The config's mixture of experts, each of which has the activation of the MLP `dense`.

    `width_key` is the key of an expert's intermediate size.
    """
    count = config.integer("num_experts", maximum=MAX_SIZE)
    return MoE(
        count=count,
        chosen=config.integer("num_experts_per_tok", maximum=count),
        expert=dense.replace(width=config.integer(width_key), bias=False).under("mlp.experts.{}"),
    )
