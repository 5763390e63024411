"""`DecoderSpec`: all the ways in which one decoder differs from another. Defaults are Llama's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import repeat
from typing import Any, Self, TypeVar

from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.base import Sublayer
from tgi_py.specs.layers.bidirectional import BidirectionalAttention
from tgi_py.specs.layers.delta_rule import DeltaRule
from tgi_py.specs.layers.latent_attention import LatentAttention
from tgi_py.specs.layers.mamba import Mamba
from tgi_py.specs.layers.mamba2 import Mamba2
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.layers.moe import MoE
from tgi_py.specs.layers.short_conv import ShortConv
from tgi_py.specs.per_layer_input import PerLayerInput
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.pooling import PoolerSpec, Pooling, Task
from tgi_py.specs.positions import Rope
from tgi_py.specs.quantization import QuantScheme
from tgi_py.specs.vision.spec import VisionSpec

Mixer = (
    DeltaRule | Mamba2 | Mamba | ShortConv | LatentAttention | Attention | BidirectionalAttention
)
FeedForward = Mlp | MoE

Kind = TypeVar("Kind", bound=Sublayer)


class Wiring(Enum):
    """How a layer's norms, mixer and feed-forward (ffn) connect to the residual stream."""

    SEQUENTIAL = auto()  # x += mixer(norm(x)); x += ffn(norm(x))
    SANDWICH = auto()  # likewise, with each sublayer's output normalised too
    OUTPUT_NORM = auto()  # x += norm(mixer(x)); x += norm(ffn(x))
    PARALLEL = auto()  # x += mixer(norm(x)) + ffn(the same input)
    PARALLEL_TWO_NORMS = auto()  # likewise, with a norm for each
    NORMED_RESIDUAL = auto()  # x = norm(x); x += mixer(x); then likewise the ffn
    POST_NORM = auto()  # x = norm(x + mixer(x)); then likewise the ffn


@dataclass(frozen=True, slots=True)
class Names:
    """The names of a checkpoint's modules, apart from those inside a sublayer.

    All but `head` follow `prefix`. Those from `input_norm` on are relative to a layer.
    """

    prefix: str = "model."
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    embedding_in_head: bool = False  # tied weights were saved under the head's name alone
    embedding_norm: str | None = None
    positions: str | None = None  # learned position embeddings
    token_types: str | None = None  # BERT's segment embeddings
    final_norm: str | None = "norm"
    layers: str = "layers"

    input_norm: str = "input_layernorm"  # of a layer's first sublayer
    mlp_norm: str = "post_attention_layernorm"  # of its second
    output_norms: tuple[str, str] | None = None  # after each sublayer, for sandwich norms
    layer_scale: str | None = None  # a tensor of one value, which multiplies the layer's result


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One decoder layer. It may lack either sublayer."""

    mixer: Mixer | None
    feed_forward: FeedForward | None

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return tuple(each for each in (self.mixer, self.feed_forward) if each is not None)


@dataclass(frozen=True, slots=True)
class Skip:
    """Solar's skip connection: a layer's input x becomes (1 - weight) * x + weight * earlier."""

    source: int  # `earlier` is this layer's input, before any skip into it
    target: int
    weight: float


@dataclass(frozen=True, slots=True, kw_only=True)
class StackSpec:
    """A run of layers around a residual stream: a decoder's, an encoder's or a vision tower's."""

    hidden: int
    layers: tuple[LayerSpec, ...]
    eps: float  # of the norms
    names: Names = Names()
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    norm: NormKind = NormKind.RMS
    wiring: Wiring = Wiring.SEQUENTIAL
    normed_input: bool = False  # the first layer has no input norm, as in ModernBERT
    residual_scale: float = 1.0
    skips: tuple[Skip, ...] = ()  # in the order in which they are mixed in
    per_layer_input: PerLayerInput | None = None

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct rotary embeddings that the layers use."""
        return tuple(dict.fromkeys(rope for each in self.every(Sublayer) for rope in each.ropes))

    @property
    def rope_fixed_until(self) -> int | None:
        """The longest prompt whose RoPE frequencies do not depend on its length, if any do."""
        return min((rope.fixed_until for rope in self.ropes if rope.fixed_until), default=None)

    def every(self, kind: type[Kind]) -> Iterator[Kind]:
        """The sublayers of a kind, in order."""
        return (each for layer in self.layers for each in layer.sublayers if isinstance(each, kind))

    def first(self, kind: type[Kind]) -> Kind:
        return next(self.every(kind))

    def map(self, kind: type[Kind], change: Callable[[int, Kind], Any]) -> Self:
        """A copy in which each sublayer of a kind is `change(layer index, sublayer)`."""

        def changed(index: int, sublayer: Sublayer | None) -> Any:
            return change(index, sublayer) if isinstance(sublayer, kind) else sublayer

        layers = (
            LayerSpec(changed(index, layer.mixer), changed(index, layer.feed_forward))
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def update(self, kind: type[Sublayer], **fields: Any) -> Self:
        """A copy in which every sublayer of a kind has these fields."""
        return self.by_layer(kind, **{name: repeat(value) for name, value in fields.items()})

    def by_layer(self, kind: type[Sublayer], **columns: Iterable[Any]) -> Self:
        """As `update`, but each keyword gives a value for every layer, whatever its kind."""
        rows = list(zip(self.layers, *columns.values(), strict=False))
        return self.map(
            kind, lambda i, each: each.replace(**dict(zip(columns, rows[i][1:], strict=True)))
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class MtpSpec(StackSpec):
    """A multi-token prediction (MTP) head: one layer, and its input's modules after `prefix`."""

    layer_index: int  # in the layer's name
    embedding_norm: str
    hidden_norm: str
    projection: str


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderSpec(StackSpec):
    """A decoder's or an encoder's architecture, as its family reads it from config.json."""

    family: str = ""
    vocab_size: int
    max_length: int
    tied: bool  # the LM head shares the embedding's weight
    task: Task = field(default_factory=Task)
    pooler: PoolerSpec = field(default_factory=PoolerSpec)
    scheme: QuantScheme | None = None
    tables_from: str | None = None  # the fingerprint of an adapter whose embedding or head it has
    vision: VisionSpec | None = None  # None if it takes only text
    mtp: MtpSpec | None = None  # if the checkpoint has one, and it is to draft
    whole_vocabulary: bool = False  # the start found a reason not to split it: see `shard_layout`

    position_offset: int = 0  # unused first rows of the learned position embeddings
    # RoBERTa's: this token's id is also its position. Others count on from it, and pass over it.
    pad_position: int | None = None
    embedding_width: int | None = None  # if it is not `hidden`, as in OPT-350M
    embedding_scale: float = 1.0
    head_bias: bool = False
    unit_head: bool = False  # each row of the LM head is scaled to length 1, as in Baichuan 2
    logit_scale: float = 1.0
    logit_cap: float | None = None  # soft cap of the logits

    @property
    def takes_whole_prompts(self) -> bool:
        """Whether a prompt cannot run in chunks: its tokens see later ones, or are all pooled."""
        pools_chunks = self.task.pooling in (None, Pooling.LAST_TOKEN)
        return not pools_chunks or any(self.every(BidirectionalAttention))
