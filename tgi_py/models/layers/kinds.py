"""The module that runs each kind of sublayer."""

from collections.abc import Callable
from typing import Any

from tgi_py.models.layers.attention import SelfAttention
from tgi_py.models.layers.base import LoadedWeights, SublayerModule
from tgi_py.models.layers.bidirectional import BidirectionalSelfAttention
from tgi_py.models.layers.conv import ShortConvMixer
from tgi_py.models.layers.delta_rule import DeltaRuleMixer
from tgi_py.models.layers.latent_attention import LatentSelfAttention
from tgi_py.models.layers.mamba import MambaMixer
from tgi_py.models.layers.mamba2 import Mamba2Mixer
from tgi_py.models.layers.mlp import DenseMlp
from tgi_py.models.layers.moe import mixture_of_experts
from tgi_py.specs.layers.attention import AttentionLayout
from tgi_py.specs.layers.base import SublayerLayout
from tgi_py.specs.layers.bidirectional import BidirectionalLayout
from tgi_py.specs.layers.delta_rule import DeltaRuleLayout
from tgi_py.specs.layers.latent_attention import LatentAttentionLayout
from tgi_py.specs.layers.mamba import MambaLayout
from tgi_py.specs.layers.mamba2 import Mamba2Layout
from tgi_py.specs.layers.mlp import MlpLayout
from tgi_py.specs.layers.moe import MoELayout
from tgi_py.specs.layers.short_conv import ShortConvLayout

_MODULES: dict[type[SublayerLayout], Callable[[Any, LoadedWeights, int], SublayerModule]] = {
    AttentionLayout: SelfAttention,
    BidirectionalLayout: BidirectionalSelfAttention,
    LatentAttentionLayout: LatentSelfAttention,
    DeltaRuleLayout: DeltaRuleMixer,
    Mamba2Layout: Mamba2Mixer,
    MambaLayout: MambaMixer,
    ShortConvLayout: ShortConvMixer,
    MlpLayout: DenseMlp,
    MoELayout: mixture_of_experts,
}


def build_sublayer(layout: SublayerLayout, weights: LoadedWeights, layer: int) -> SublayerModule:
    return _MODULES[type(layout)](layout, weights, layer)
