"""Which routes fit which model, and the refusal that names one that does."""

from typing import NamedTuple

from tgi_py.front.api.errors import Unsupported
from tgi_py.specs.pooling import Task, TaskKind


class TaskRoute(NamedTuple):
    """How a caller reaches a task."""

    does: str  # continues "This model ..."
    path: str
    other_path: str
    method: str  # of the library
    example: str  # a body for `path`


ROUTES = {
    TaskKind.GENERATE: TaskRoute(
        "generates text",
        "/generate_stream",
        "/v1/chat/completions",
        "generate",
        '{"inputs":"The sky is blue because","parameters":{"max_new_tokens":20}}',
    ),
    TaskKind.EMBED: TaskRoute(
        "embeds texts", "/v1/embeddings", "/similarity", "embed", '{"input":"Why is the sky blue?"}'
    ),
    TaskKind.RERANK: TaskRoute(
        "ranks texts against a query",
        "/v1/rerank",
        "/rerank",
        "rerank",
        '{"query":"Why is the sky blue?","documents":["Air scatters blue light.","Cats purr."]}',
    ),
    TaskKind.CLASSIFY: TaskRoute(
        "classifies whole texts", "/predict", "/", "classify", '{"inputs":"What a lovely sky!"}'
    ),
    TaskKind.CLASSIFY_TOKENS: TaskRoute(
        "classifies tokens",
        "/classify",
        "/classify_batch",
        "classify",
        '{"inputs":"Ada Lovelace lived in London."}',
    ),
}


def require_task(task: Task, *kinds: TaskKind) -> None:
    """Raises `Unsupported` unless the model performs one of `kinds`."""
    if task.kind in kinds or (task.generates and TaskKind.GENERATE in kinds):
        return
    route = ROUTES[task.kind]
    raise Unsupported(
        f"This request needs a model that {ROUTES[kinds[0]].does}, but this one {route.does}: "
        f"use {route.path} or {route.other_path}, or the library's `{route.method}`"
    )
