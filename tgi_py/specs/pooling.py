"""`Task`: what a model was trained to give for a text, as its own files say."""

from dataclasses import dataclass, field
from enum import StrEnum


class TaskKind(StrEnum):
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

    # How a text becomes tokens
    prompts: dict[str, str] = field(default_factory=dict, hash=False)  # prefixes, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # if not, a prompt's tokens are left out of the pooling
    lower_case: bool = False
    token_types: int = 0  # how many segment ids it has embeddings for; BERT has 2
    # A pair is a chat of the roles "query" and "document", after any prompt as "system".
    pair_as_chat: bool = False
