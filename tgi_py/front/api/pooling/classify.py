"""Classification: whole texts by TEI's `/predict`, and tokens by LoRAX's `/classify`."""

from itertools import starmap

import numpy as np

from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.pooling import run, types
from tgi_py.front.api.pooling.entities import find_entities
from tgi_py.front.api.pooling.inputs import Item
from tgi_py.front.api.pooling.scores import to_scores
from tgi_py.front.api.pooling.tasks import require_task
from tgi_py.specs.pooling import TaskKind
from tgi_py.system.offload import checkpoint, offload

Predictions = list[types.Prediction]
Entities = list[types.Entity]


async def predict(
    context: RequestContext, body: types.ClassifyRequest
) -> Predictions | list[Predictions]:
    """As in TEI, a list of strings is one input: a text, or a pair."""
    given = body.inputs
    if isinstance(given, str) or (given and all(isinstance(each, str) for each in given)):
        return (await _predict(context, body, [_item(given, "inputs")], ["inputs"]))[0]
    return await _predict(context, body, *_batch(context, body))


async def classify_tokens(
    context: RequestContext, body: types.ClassifyRequest
) -> Entities | list[Entities]:
    """One text's entities, or a list of them for each of several."""
    entities = await _find_entities(context, body)
    return entities[0] if isinstance(body.inputs, str) else entities


async def classify_each(
    context: RequestContext, body: types.ClassifyRequest
) -> list[Predictions] | list[Entities]:
    """A result for each text or pair, from a classifier of either kind."""
    if context.engine.info.task.kind is TaskKind.CLASSIFY_TOKENS:
        return await _find_entities(context, body)
    return await _predict(context, body, *_batch(context, body))


def _batch(context: RequestContext, body: types.ClassifyRequest) -> tuple[list[Item], list[str]]:
    if isinstance(body.inputs, str):
        return [body.inputs], ["inputs"]
    run.check_count(context.settings, "inputs", len(body.inputs))
    fields = run.indexed("inputs", len(body.inputs))
    return list(map(_item, body.inputs, fields)), fields


def _item(given: str | list[str] | list[str | list[str]], field: str) -> Item:
    match given:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return first, second
    raise invalid(field, 'must be a text or a pair. Send several texts as [["a"], ["b"], ["c"]]')


async def _predict(
    context: RequestContext, body: types.ClassifyRequest, items: list[Item], fields: list[str]
) -> list[Predictions]:
    task, body = context.engine.info.task, run.with_parameters(body, body.parameters)
    require_task(task, TaskKind.CLASSIFY, TaskKind.RERANK)
    _refuse_fields(body, "classifies tokens", "aggregation_strategy", "ignore_labels")
    pooled = await run.pool(context, body, await run.encode(context, body, items, fields), fields)
    function = "none" if body.raw_scores else body.function_to_apply

    def likeliest_first(index: int) -> Predictions:
        checkpoint()
        scores = to_scores(pooled[index].values, task, function)
        order = np.argsort(-scores, kind="stable")[: body.top_k]
        return [types.Prediction(task.labels[label], float(scores[label])) for label in order]

    size = len(pooled) * task.dimensions
    return await offload(lambda: list(map(likeliest_first, range(len(pooled)))), size=size)


async def _find_entities(context: RequestContext, body: types.ClassifyRequest) -> list[Entities]:
    task, body = context.engine.info.task, run.with_parameters(body, body.parameters)
    require_task(task, TaskKind.CLASSIFY_TOKENS)
    _refuse_fields(body, "classifies whole texts", "top_k")
    items, fields = _batch(context, body)
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) < len(items):
        raise invalid("inputs", "cannot hold pairs: this model classifies the tokens of one text")
    inputs = await run.encode(context, body, texts, fields)
    pooled = await run.pool(context, body, inputs, fields)
    function = "none" if body.raw_scores else body.function_to_apply
    ignored = {"O"} if body.ignore_labels is None else set(body.ignore_labels)

    def entities_of(index: int, text: str) -> Entities:
        checkpoint()
        start, offsets = inputs[index].text_start, inputs[index].offsets
        scores = to_scores(pooled[index].values[start : start + len(offsets)], task, function)
        found = find_entities(
            text, offsets, scores, task.labels, body.aggregation_strategy != "none"
        )
        return [entity for entity in found if entity.entity_group not in ignored]

    size = context.num_prompt_tokens
    return await offload(lambda: list(starmap(entities_of, enumerate(texts))), size=size)


def _refuse_fields(body: types.ClassifyRequest, does: str, *fields: str) -> None:
    for field in fields:
        if getattr(body, field) is not None:
            raise invalid(field, f"is only for a model that {does}")
