"""The bodies of the embedding, reranking and classification routes. Null is as omitting a field.

The structs' docstrings appear in the OpenAPI document.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tgi_py.front.api.limits import Count, Name, Positive, Truncation
from tgi_py.front.api.types import ServingParameters

Texts = Annotated[
    str | list[str | Count | list[Count]],
    Meta(description="Text or token ids, or a list of either."),
]
Vector = Annotated[list[float] | str, Meta(description="With `base64`: little-endian float32.")]


class InputOptions(ServingParameters, kw_only=True):
    """The fields that say how texts become tokens, and which adapter reads them."""

    model: Annotated[Name, Meta(description="The base model, or an adapter.")] | None = None
    truncate: Annotated[bool, Meta(description="Cut a text that is too long.")] | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    truncate_prompt_tokens: Truncation | None = None
    prompt_name: Annotated[Name, Meta(description="One of the model's prompts.")] | None = None
    add_special_tokens: Annotated[bool, Meta(description="On for text if unset.")] | None = None


class EmbeddingOptions(InputOptions, kw_only=True):
    """The fields that shape an embedding."""

    dimensions: Annotated[Positive, Meta(description="Keep only the first so many.")] | None = None
    normalize: Annotated[bool, Meta(description="Scale each vector to length 1.")] | None = None
    encoding_format: Literal["float", "base64"] | None = None


class EmbeddingsRequest(EmbeddingOptions, kw_only=True):
    """Texts to embed, in OpenAI's form."""

    input: Texts
    user: Annotated[str, Meta(description="It has no effect.")] | None = None


class Embedding(Struct):
    """The vector of the input at `index`."""

    index: int
    embedding: Vector
    object: Literal["embedding"] = "embedding"


class InputUsage(Struct):
    """The tokens of all inputs, the special ones included."""

    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct):
    """A vector for each input, in their order."""

    data: list[Embedding]
    model: str
    usage: InputUsage
    object: Literal["list"] = "list"


class EmbedRequest(EmbeddingOptions, kw_only=True):
    """Texts to embed, in the form of TEI and LoRAX. LoRAX names an adapter in `parameters`."""

    inputs: Texts
    parameters: EmbeddingOptions | None = None


class LoraxEmbeddings(Struct):
    """The reply to `/embed` with `--mode lorax`: one vector for one text, else a list of them."""

    embeddings: str | Sequence[float | Vector]


class Sentences(Struct):
    """A text, and those to compare with it."""

    source_sentence: str
    sentences: list[str]


class SimilarityRequest(EmbeddingOptions, kw_only=True):
    """Texts to compare by the cosine of their embeddings."""

    inputs: Sentences
    parameters: EmbeddingOptions | None = None


class RerankRequest(InputOptions, kw_only=True):
    """Texts to score against a query, in TEI's form."""

    query: str
    texts: list[str]
    raw_scores: Annotated[bool, Meta(description="Logits, with no sigmoid.")] | None = None
    return_text: bool | None = None


class Rank(Struct, omit_defaults=True):
    """The score of the text at `index`."""

    index: int
    score: float
    text: str | None = None


class Document(Struct):
    """A text to rank."""

    text: str


class RerankDocumentsRequest(InputOptions, kw_only=True):
    """Documents to score against a query, in Cohere's form."""

    query: str
    documents: list[str | Document]
    top_n: Annotated[Count, Meta(description="Only the best so many; 0 is all.")] | None = None
    return_documents: bool | None = None
    rank_fields: Annotated[list[Name], Meta(description='Only ["text"] is served.')] | None = None
    max_tokens_per_doc: Annotated[Positive, Meta(description="Implies `truncate`.")] | None = None
    raw_scores: Annotated[bool, Meta(description="Logits, with no sigmoid.")] | None = None


class RankedDocument(Struct, omit_defaults=True):
    """The score of the document at `index`."""

    index: int
    relevance_score: float
    document: Document | None = None


class RerankResponse(Struct):
    """The documents, the most relevant first."""

    id: str
    model: str
    results: list[RankedDocument]
    usage: InputUsage


class ClassifierOptions(InputOptions, kw_only=True):
    """The fields of transformers' text and token classification pipelines."""

    raw_scores: Annotated[bool, Meta(description="Logits, not probabilities.")] | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    top_k: Annotated[Positive, Meta(description="Only the likeliest labels.")] | None = None
    aggregation_strategy: Annotated[
        Literal["simple", "none"] | None, Meta(description="For tokens: `none` groups nothing.")
    ] = None
    ignore_labels: Annotated[list[Name], Meta(description='For tokens: ["O"] if unset.')] | None = (
        None
    )


class ClassifyRequest(ClassifierOptions, kw_only=True):
    """Texts to classify. To `/predict`, a list of two strings is one pair, as in TEI."""

    inputs: str | list[str | list[str]]
    parameters: ClassifierOptions | None = None


class Prediction(Struct):
    """A label, and its probability or logit."""

    label: str
    score: float


class Entity(Struct):
    """A run of tokens with one label. `word` is the text from `start` to `end`, in characters."""

    entity_group: str
    score: float
    word: str
    start: int
    end: int
