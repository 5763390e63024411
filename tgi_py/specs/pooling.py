"""What a model was trained to give for a text, and the layers that give it after pooling."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from tgi_py.specs.activation import Activation
from tgi_py.specs.pieces import NormSource
from tgi_py.specs.projection import Projection, Role


class TaskKind(StrEnum):
    """What a model gives for a text."""

    GENERATE = "generate"
    EMBED = "embed"  # a vector for a text
    CLASSIFY = "classify"  # a logit for each label, for a text or a pair
    RERANK = "rerank"  # a classifier of one label: it scores a query and a document
    CLASSIFY_TOKENS = "classify_tokens"  # a logit for each label, for each token


class Pooling(StrEnum):
    """How a text's hidden states become one vector."""

    CLS = "cls"  # the first token's
    MEAN = "mean"
    MAX = "max"
    LAST_TOKEN = "last_token"


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """What the APIs need to know to serve a model. The default is a plain language model."""

    kind: TaskKind = TaskKind.GENERATE
    generates: bool = True  # it has an LM head, as a few embedders and rerankers do too
    pooling: Pooling | None = None  # None if it only generates, or classifies tokens
    dimensions: int = 0  # of an embedding; or the number of labels
    labels: tuple[str, ...] = ()
    independent_labels: bool = False  # each logit takes a sigmoid, rather than all a softmax
    normalizes: bool = False  # sentence-transformers scales its embeddings to length 1
    max_length: int = 0  # tokens in an input, the special ones included
    pad_token: int | None = None  # last-token pooling passes over this at the end of an input

    # How a text becomes tokens
    prompts: dict[str, str] = field(default_factory=dict, hash=False)  # prefixes, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # if not, a prompt's tokens are left out of the pooling
    lower_case: bool = False
    token_types: int = 0  # how many segment ids it has embeddings for; BERT has 2
    # A pair is a chat of the roles "query" and "document", after any prompt as "system".
    pair_as_chat: bool = False

    def describe(self) -> str:
        """One line, for `doctor` and the log."""
        if self.kind is TaskKind.GENERATE:
            return self.kind.value
        labels = ", ".join(self.labels[:5]) + (", ..." if len(self.labels) > 5 else "")
        facts = (
            self.kind is TaskKind.EMBED and f"{self.dimensions} dimensions",
            len(self.labels) > 1 and f"{len(self.labels)} labels ({labels})",
            self.pooling and f"{self.pooling} pooling",
            self.normalizes and "normalised",
            f"up to {self.max_length} tokens",
            self.prompts and f"prompts named {' and '.join(self.prompts)}",
        )
        kinds = f"{self.kind}, and generate" if self.generates else self.kind
        return f"{kinds}: {', '.join(fact for fact in facts if fact)}"


@dataclass(frozen=True, slots=True)
class Dense:
    """A layer after the pooling: a linear one, then any activation, then any norm."""

    module: str  # "{}" in it stands for the prefix of the model's body
    outputs: int
    bias: bool = True
    activation: Activation | None = None
    norm: NormSource | None = None


@dataclass(frozen=True, slots=True)
class DenseLayout:
    """The weights of a `Dense`."""

    linear: Projection
    activation: Activation | None
    norm: NormSource | None


@dataclass(frozen=True, slots=True)
class PoolerSpec:
    """How the shard goes from hidden states to an embedding, or to a classifier's logits."""

    layers: tuple[Dense, ...] = ()
    # In place of layers: the LM head's logit of a "yes" token, less that of any "no" token.
    answer_tokens: tuple[int, ...] = ()

    def layout(self, prefix: str, hidden: int) -> tuple[DenseLayout, ...]:
        layers, inputs = [], hidden
        for layer in self.layers:
            module = layer.module.replace("{}", prefix)
            linear = Projection.whole(module, layer.outputs, inputs, Role.SMALL)
            layers.append(
                DenseLayout(replace(linear, bias=layer.bias), layer.activation, layer.norm)
            )
            inputs = layer.outputs
        return tuple(layers)
