"""The fixed limits on a request, which docs/api.md states. Flags set the others."""

from typing import Annotated

from msgspec import Meta

JSON_DEPTH = 64  # of a body, and of a schema that is sent as a string
GRAMMAR_BYTES = 200_000
STOP_CHARACTERS = 1000
NAME_CHARACTERS = 1000
MESSAGES = 4096
TOOLS = 128
TOOL_CALLS = 8  # in one answer
LOGIT_BIASES = 1024
MERGED_ADAPTERS = 16

HEADER_SECONDS = 10
BODY_SECONDS = 30
STALLED_READER_SECONDS = 60
IDLE_SECONDS = 620  # longer than load balancers keep a connection, so that they close it first

_I32 = 2**31 - 1

Count = Annotated[int, Meta(ge=0, le=_I32)]
Positive = Annotated[int, Meta(ge=1, le=_I32)]
OptionalTopK = Annotated[int, Meta(ge=-1, le=_I32, description="0 and -1 keep every token.")]
Temperature = Annotated[float, Meta(ge=0, description="0 is greedy.")]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Mass = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(gt=0)]
Name = Annotated[str, Meta(max_length=NAME_CHARACTERS)]
Stop = Annotated[str, Meta(max_length=STOP_CHARACTERS)]
