"""What a request asks of an embedder, a reranker or a classifier."""

from msgspec import Struct


class PoolingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request with these generates nothing. It gets an embedding, or a classifier's logits."""

    token_types: tuple[int, ...] = ()  # a segment id for each token; () is all 0
    num_skipped: int = 0  # leading tokens that the pooling leaves out
    num_padding: int = 0  # likewise trailing ones; the engine counts them by `Task.pad_token`
    # Of an embedder: each token's hidden state, before pooling and any dense layers.
    # A token classifier always answers for each token.
    per_token: bool = False
    # The front applies these to an embedding, in this order:
    dimensions: int | None = None  # keeps only the first so many
    normalize: bool = False  # scales it to length 1
