"""What every vision family reads in the same way."""

from collections.abc import Collection
from dataclasses import dataclass

from tgi_py.specs.activation import Activation
from tgi_py.specs.config import Config
from tgi_py.specs.families.common import ACTIVATIONS, MAX_SIZE
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.vision.stages import Activate, Dense, Stage


@dataclass(frozen=True, slots=True)
class Upload:
    """What a family reads its tower's spec from."""

    config: Config
    processor: Config
    text: DecoderSpec
    tensors: Collection[str]

    @property
    def tower(self) -> Config:
        return self.config.section("vision_config")

    def prefix(self, marker: str, default: str) -> str:
        """What precedes `marker` in the checkpoint's names, which varies between uploads."""
        found = (f".{name}".partition(f".{marker}") for name in self.tensors)
        return min((f"{before}."[1:] for before, has, _ in found if has), key=len, default=default)

    def module(self, name: str) -> str:
        """The whole name of one of the wrapper's own modules."""
        return self.prefix(name, "") + name

    def image_token_id(self, default: int) -> int:
        older = self.config.integer("image_token_index", default, minimum=0)
        return self.config.integer("image_token_id", older, minimum=0)


def read_attention(config: Config, hidden: int, key: str, default_heads: int) -> Attention:
    """Multi-head attention, with the number of heads that `key` gives."""
    heads = config.integer(key, default_heads, maximum=MAX_SIZE)
    if hidden % (2 * heads):
        raise config.bad(key, f"a divisor of half of the hidden size, {hidden}")
    size = hidden // heads
    return Attention(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5)


def read_activation(config: Config, default: str, key: str = "hidden_act") -> Activation:
    return config.choice(key, ACTIVATIONS, default)


def read_theta(config: Config, default: float) -> float:
    return config.section("rope_parameters").number(
        "rope_theta", config.number("rope_theta", default)
    )


def two_layer_mlp(
    modules: tuple[str, str], widths: tuple[int, int, int], activation: Activation, bias: bool
) -> tuple[Stage, ...]:
    """`widths` are those of the input, the inner layer and the output."""
    first, second = Dense(modules[0], *widths[:2], bias), Dense(modules[1], *widths[1:], bias)
    return first, Activate(activation), second
