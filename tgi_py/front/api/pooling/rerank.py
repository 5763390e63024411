"""Reranking: TEI's `/rerank`, and Cohere's `/v1/rerank`."""

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.model_names import reply_model
from tgi_py.front.api.pooling import run, types
from tgi_py.front.api.pooling.scores import to_scores
from tgi_py.front.api.pooling.tasks import require_task
from tgi_py.specs.pooling import TaskKind


async def rerank_texts(context: RequestContext, body: types.RerankRequest) -> list[types.Rank]:
    return [
        types.Rank(index, score, body.texts[index] if body.return_text else None)
        for index, score in await _rank(context, body, body.texts, "texts")
    ]


async def rerank_documents(
    context: RequestContext, body: types.RerankDocumentsRequest
) -> types.RerankResponse:
    if body.rank_fields and body.rank_fields != ["text"]:
        raise invalid("rank_fields", 'may only be ["text"]: join the fields into that one')
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    ranks = await _rank(context, body, texts, "documents", body.max_tokens_per_doc)
    results = [
        types.RankedDocument(
            index, score, types.Document(texts[index]) if body.return_documents else None
        )
        for index, score in ranks[: body.top_n or None]
    ]
    model = reply_model(context, body.model)
    return types.RerankResponse(context.new_reply_id("rerank-"), model, results, run.usage(context))


async def _rank(
    context: RequestContext,
    body: types.RerankRequest | types.RerankDocumentsRequest,
    texts: list[str],
    field: str,
    max_text_length: int | None = None,
) -> list[tuple[int, float]]:
    """Each text's index and score, the best first."""
    task = context.engine.info.task
    require_task(task, TaskKind.RERANK)
    if not body.query:
        raise invalid("query", "cannot be empty")
    run.check_count(context.settings, field, len(texts))
    pairs = [(body.query, text) for text in texts]
    fields = run.indexed(field, len(pairs))
    inputs = await run.encode(context, body, pairs, fields, max_text_length)
    function = "none" if body.raw_scores else None
    pooled = await run.pool(context, body, inputs, fields)
    scores = [to_scores(each.values, task, function).item() for each in pooled]
    return sorted(enumerate(scores), key=lambda rank: -rank[1])
