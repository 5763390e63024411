"""Embeddings: OpenAI's `/v1/embeddings`, the `/embed` of TEI and LoRAX, and TEI's `/similarity`."""

from base64 import b64encode
from typing import Any, cast

from tgi_py.front.api import limits
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import BatchTooLarge, invalid
from tgi_py.front.api.model_names import reply_model
from tgi_py.front.api.pooling import run, types
from tgi_py.front.api.pooling.inputs import Item
from tgi_py.front.api.pooling.openai_ids import (
    OPENAI_MODELS,
    SEND_TEXT,
    decode_ids,
    openai_encoding,
)
from tgi_py.front.api.pooling.tasks import require_task
from tgi_py.front.engine.pooling import Pooled
from tgi_py.protocol.pooling import PoolingParams
from tgi_py.specs.pooling import TaskKind
from tgi_py.system.offload import checkpoint, offload

_VALUES_PER_MICROSECOND = 32  # that become Python floats


async def embeddings(context: RequestContext, body: types.EmbeddingsRequest) -> types.EmbeddingList:
    items, fields = _items(context, body.input, "input")
    has_openai_ids = context.settings.openai_token_ids or body.model in OPENAI_MODELS
    if has_openai_ids and body.add_special_tokens is None:
        items = await _decode_openai_ids(context, items, fields)
    pooled = await _embed(context, body, items, fields)
    data = [types.Embedding(*each) for each in enumerate(await _vectors(pooled, body))]
    return types.EmbeddingList(data, reply_model(context, body.model), run.usage(context))


async def embed(
    context: RequestContext, body: types.EmbedRequest
) -> list[types.Vector] | types.LoraxEmbeddings:
    """`/embed`, with the reply of LoRAX or of TEI, as the mode says."""
    if not context.settings.behaviour.lorax_embed_reply:
        return await embed_as_tei(context, body)
    body = run.with_parameters(body, body.parameters)
    pooled = await _embed(context, body, *_items(context, body.inputs, "inputs"))
    vectors = await _vectors(pooled, body)
    return types.LoraxEmbeddings(vectors[0] if isinstance(body.inputs, str) else vectors)


async def embed_as_tei(context: RequestContext, body: types.EmbedRequest) -> list[types.Vector]:
    """A bare list of vectors. As in TEI, they are normalised unless the request says otherwise."""
    body = run.with_parameters(body, body.parameters)
    body.normalize = body.normalize is not False
    return await _vectors(
        await _embed(context, body, *_items(context, body.inputs, "inputs")), body
    )


async def embed_all(context: RequestContext, body: types.EmbedRequest) -> list[list[types.Vector]]:
    """Each token's hidden state, before any pooling."""
    body = run.with_parameters(body, body.parameters)
    pooled = await _embed(context, body, *_items(context, body.inputs, "inputs"), per_token=True)
    return await _vectors(pooled, body)


async def similarity(context: RequestContext, body: types.SimilarityRequest) -> list[float]:
    body = run.with_parameters(body, body.parameters)
    body.normalize, sentences = True, body.inputs.sentences
    run.check_count(context.settings, "inputs.sentences", len(sentences))
    items: list[Item] = [body.inputs.source_sentence, *sentences]
    fields = ["inputs.source_sentence", *run.indexed("inputs.sentences", len(sentences))]
    source, *others = await _embed(context, body, items, fields)
    return [float(source.values @ other.values) for other in others]


def _items(context: RequestContext, given: types.Texts, field: str) -> tuple[list[Item], list[str]]:
    """The inputs in a field that holds one or several, and their names for errors."""
    require_task(context.engine.info.task, TaskKind.EMBED)
    if isinstance(given, str):
        return [given], [field]
    num_ids = sum(isinstance(each, int) for each in given)
    if given and num_ids == len(given):
        return [cast(list[int], given)], [field]
    if num_ids:
        raise invalid(field, "mixes token ids with texts or lists")
    run.check_count(context.settings, field, len(given))
    return cast(list[Item], given), run.indexed(field, len(given))


async def _decode_openai_ids(
    context: RequestContext, items: list[Item], fields: list[str]
) -> list[Item]:
    """The items, with text in place of token ids."""
    if not (num_ids := sum(len(item) for item in items if isinstance(item, list))):
        return items
    context.admit()
    encoding = await openai_encoding("input")
    layout = context.engine.text.tokenizer.input_layouts[0]

    def as_text(item: Item, field: str) -> Item:
        checkpoint()
        if not isinstance(item, list):
            return item
        if layout.surrounds(item):
            problem = "has this model's special tokens, but is to be read as OpenAI's token ids"
            raise invalid(field, f"{problem}. {SEND_TEXT}, or set `add_special_tokens` to false")
        return decode_ids(encoding, item, field)

    return await offload(lambda: list(map(as_text, items, fields)), size=num_ids)


async def _embed(
    context: RequestContext,
    options: types.EmbeddingOptions,
    items: list[Item],
    fields: list[str],
    per_token: bool = False,
) -> list[Pooled]:
    task = context.engine.info.task
    require_task(task, TaskKind.EMBED)
    inputs = await run.encode(context, options, items, fields)
    if per_token:
        num_values = sum(len(each.ids) for each in inputs) * task.dimensions
        if num_values > limits.MAX_TOKEN_EMBEDDING_VALUES:
            problem = f"would give {num_values} values, over {limits.MAX_TOKEN_EMBEDDING_VALUES}"
            raise invalid("inputs", problem, BatchTooLarge)
    normalizes = task.normalizes and not per_token
    params = PoolingParams(
        per_token=per_token,
        dimensions=options.dimensions or (None if per_token else context.settings.embedding_dim),
        normalize=normalizes if options.normalize is None else options.normalize,
    )
    return await run.pool(context, options, inputs, fields, params)


async def _vectors(pooled: list[Pooled], options: types.EmbeddingOptions) -> list[Any]:
    """Each input's values, as the reply has them."""

    def convert(values: Any) -> Any:
        checkpoint()
        if values.ndim > 1:
            return list(map(convert, values))
        if options.encoding_format == "base64":
            return b64encode(values.astype("<f4").tobytes()).decode()
        return values.tolist()

    size = sum(each.values.size for each in pooled) // _VALUES_PER_MICROSECOND
    return await offload(lambda: [convert(each.values) for each in pooled], size=size)
