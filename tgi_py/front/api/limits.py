"""The fixed limits on a request, and the bounded field types. docs/api.md lists the limits."""

from typing import Annotated

from msgspec import Meta

MAX_JSON_DEPTH = 64  # of a body, and of a schema that is sent as a string
MAX_KEYLESS_BYTES = 256_000  # of a body, if the server has a key and the caller does not
MAX_GRAMMAR_BYTES = 200_000
MAX_GRAMMAR_RULES = 500  # in Lark or GBNF
MAX_STOP_LENGTH = 1000
MAX_STOP_TOKEN_IDS = 256
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 100
MAX_NAME_LENGTH = 1000
MAX_REQUEST_ID_LENGTH = 200
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_LOGIT_BIASES = 1024
MAX_MERGED_ADAPTERS = 16
MAX_POOLED_INPUTS = 2048  # as at OpenAI, unless --max-client-batch-size is more
MAX_TOKEN_EMBEDDING_VALUES = 1 << 23  # in a reply of /embed_all
NUM_SEEDS = 2**64

HEADER_SECONDS = 10
BODY_SECONDS = 30
STALLED_READER_SECONDS = 60
IDLE_SECONDS = 620  # longer than load balancers keep a connection, so that they close it first

_MAX_INT32 = 2**31 - 1

Count = Annotated[int, Meta(ge=0, le=_MAX_INT32)]
Positive = Annotated[int, Meta(ge=1, le=_MAX_INT32)]
OptionalTopK = Annotated[int, Meta(ge=-1, le=_MAX_INT32, description="0 and -1 keep every token.")]
Temperature = Annotated[float, Meta(ge=0, description="0 is greedy.")]
Fraction = Annotated[float, Meta(ge=0, le=1)]
ProbabilityMass = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
PositiveFloat = Annotated[float, Meta(gt=0)]
Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Priority = Annotated[int, Meta(description="Lower is served sooner. 0 if unset.")]
CacheSalt = Annotated[
    Name, Meta(description="Only requests with the same salt share the prefix cache.")
]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_LENGTH)]
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:/ -]{1,128}$")]
AddSpecialTokens = Annotated[bool, Meta(description="Such as BOS. On if unset.")]
Truncation = Annotated[
    int, Meta(ge=-1, le=2**31 - 1, description="Keep the last N tokens; -1 keeps as many as fit.")
]
