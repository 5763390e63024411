"""Ways to switch off one trait of a spec. Each takes a `DecoderSpec` and returns another."""

from dataclasses import replace

from tgi_py.specs.families.common import Bias, with_bias
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.routing import Routing
from tgi_py.specs.spec import Wiring


def off(**fields):
    return lambda spec: replace(spec, **fields)


def unnamed(module):
    return lambda spec: replace(spec, names=replace(spec.names, **{module: None}))


def sublayer_off(kind, **fields):
    return lambda spec: spec.update(kind, **fields)


def attention_off(**fields):
    return sublayer_off(Attention, **fields)


def mlp_off(**fields):
    return sublayer_off(Mlp, **fields)


def experts_off(**fields):
    """The fields may be the mixture's own, or those of its `Routing`."""
    routing = {name: fields.pop(name) for name in Routing.__slots__ if name in fields}
    return lambda spec: spec.map(MoE, lambda _, moe: moe.replace(**fields).routed(**routing))


def expert_off(**fields):
    """Changes the `Mlp` that is each routed expert's form."""
    return lambda spec: spec.map(MoE, lambda _, m: m.replace(expert=m.expert.replace(**fields)))


def like_first_layer(field):
    return lambda spec: spec.update(Attention, **{field: getattr(spec.first(Attention), field)})


def no_bias(spec):
    return with_bias(spec, Bias.NONE)


def usual_scale(spec):
    return spec.map(Attention, lambda _, each: each.replace(scale=each.head_size**-0.5))


def whole_rope(spec):
    divisors = (1.0,) * (spec.first(Attention).head_size // 2)
    return spec.update(Attention, rope=replace(spec.ropes[0], divisors=divisors))


def unscaled_slopes(spec):
    first = spec.first(Attention)
    return spec.update(Attention, slopes=tuple(s * first.head_size**0.5 for s in first.slopes))


no_window, no_qk_norm = attention_off(window=None), attention_off(qk_norms=None)
stacked, no_slopes = attention_off(interleaved=False), attention_off(slopes=None)
rms, sequential = off(norm=NormKind.RMS), off(wiring=Wiring.SEQUENTIAL)
