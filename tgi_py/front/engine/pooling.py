"""Checks a request for an embedding or for logits, and makes its result from the shard's bytes."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tgi_py.errors import InvalidRequest, RequestError
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.info import EngineInfo
from tgi_py.protocol.request import Request
from tgi_py.specs.pooling import Task, TaskKind


class NonFiniteOutput(RequestError):
    """The model gave a NaN or an infinity for the input at `index` of a call."""

    def __init__(self, index: int) -> None:
        super().__init__(
            "the model's output is not finite: if it runs in float16, try --dtype bfloat16; "
            "if the request has an adapter, try without"
        )
        self.index = index


@dataclass(frozen=True, slots=True)
class Pooled:
    """The result for one input. Times are `time.monotonic()`."""

    values: NDArray[np.float32]  # an embedding or raw logits: [width], or [tokens, width]
    num_tokens: int
    cached_tokens: int
    queued_at: float
    started_at: float
    finished_at: float


def check_pooling(info: EngineInfo, request: Request) -> None:
    """Raises `InvalidRequest`."""
    task, params, length = info.task, request.pooling, len(request.prompt)
    if params is None or task.kind is TaskKind.GENERATE:
        raise InvalidRequest("this model only generates text")
    if not length:
        raise InvalidRequest("`inputs` cannot be empty", field="inputs")
    if length > task.max_length:
        raise InvalidRequest(
            f"`inputs` must have at most {task.max_length} tokens. Given: {length}", field="inputs"
        )
    info.check_token_ids("inputs", request.prompt)
    if not 0 <= params.num_skipped < length:
        raise InvalidRequest("`inputs` has no tokens after its prompt", field="inputs")
    types = params.token_types
    if types and (len(types) != length or min(types) < 0 or max(types) >= max(task.token_types, 1)):
        raise InvalidRequest(f"each token needs a token type below {max(task.token_types, 1)}")
    is_embedding = params.per_token or params.normalize or params.dimensions is not None
    if is_embedding and task.kind is not TaskKind.EMBED:
        raise InvalidRequest("this model gives logits, not embeddings")
    if params.dimensions is not None and not 1 <= params.dimensions <= task.dimensions:
        raise InvalidRequest(
            f"`dimensions` must be from 1 to {task.dimensions}. Given: {params.dimensions}",
            field="dimensions",
        )


def with_padding_counted(task: Task, request: Request) -> Request:
    """transformers classifies by the last token that is not padding, or else by the first."""
    if request.pooling is None or request.prompt[-1] != task.pad_token:
        return request
    padding = takewhile(lambda token: token == task.pad_token, reversed(request.prompt[1:]))
    return replace(request, pooling=replace(request.pooling, num_padding=len(list(padding))))


async def pooled_result(task: Task, generation: Generation, index: int) -> Pooled:
    """Waits for the input at `index` of a call to be pooled. Raises `RequestError`."""
    await generation.collect()
    params, length = generation.request.pooling, len(generation.request.prompt)
    assert params is not None
    values = np.frombuffer(generation.sequence.pooled, np.float32)
    if params.per_token or task.kind is TaskKind.CLASSIFY_TOKENS:
        values = values.reshape(length, -1)
    values = values[..., : params.dimensions]
    if not np.isfinite(values).all():
        raise NonFiniteOutput(index)
    if params.normalize:
        wide = values.astype(np.float64)
        lengths = np.sqrt(np.square(wide).sum(-1, keepdims=True))
        values = (wide / np.maximum(lengths, 1e-12)).astype(np.float32)
    times = generation.queued_at, generation.started_at, generation.finished_at
    return Pooled(values, length, generation.cached_tokens, *times)
