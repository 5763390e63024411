"""Checks a request for an embedding or for logits, and makes its result from the shard's bytes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tgi_py.errors import InvalidRequest, RequestError
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.info import EngineInfo
from tgi_py.protocol.request import Request
from tgi_py.specs.pooling import Task, TaskKind

_NOT_FINITE = (
    "the model's output is not finite: if it runs in float16, try --dtype bfloat16; "
    "if the request has an adapter, try without"
)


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


async def pooled_result(task: Task, generation: Generation) -> Pooled:
    """Waits for a pooling request to end. Raises `RequestError`."""
    await generation.collect()
    params, length = generation.request.pooling, len(generation.request.prompt)
    assert params is not None
    values = np.frombuffer(generation.sequence.pooled, np.float32)
    if params.per_token or task.kind is TaskKind.CLASSIFY_TOKENS:
        values = values.reshape(length, -1)
    values = values[..., : params.dimensions]
    if not np.isfinite(values).all():
        raise RequestError(_NOT_FINITE)
    if params.normalize:
        wide = values.astype(np.float64)
        lengths = np.sqrt(np.square(wide).sum(-1, keepdims=True))
        values = (wide / np.maximum(lengths, 1e-12)).astype(np.float32)
    times = generation.queued_at, generation.started_at, generation.finished_at
    return Pooled(values, length, generation.cached_tokens, *times)
