"""Runs the inputs of a request through the engine, for every pooling route."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import asdict, replace

from tgi_py.errors import RequestError
from tgi_py.front.api import limits
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import BatchTooLarge, invalid
from tgi_py.front.api.model_names import to_adapter
from tgi_py.front.api.pooling.inputs import InputEncoder, Item, ModelInput
from tgi_py.front.api.pooling.types import InputOptions, InputUsage
from tgi_py.front.engine.pooling import NonFiniteOutput, Pooled
from tgi_py.protocol.pooling import PoolingParams
from tgi_py.protocol.request import Request
from tgi_py.settings import Settings
from tgi_py.system.offload import offload
from tgi_py.telemetry import tracing

Options = TypeVar("Options", bound=InputOptions)

_LOGITS = PoolingParams()


def with_parameters(body: Options, nested: InputOptions | None) -> Options:
    """The body, with the fields that LoRAX's and Hugging Face's clients put in `parameters`."""
    given = asdict(nested).items() if nested else ()
    return replace(body, **{name: value for name, value in given if value is not None})


def indexed(field: str, count: int) -> list[str]:
    """The names of a list's items, for errors."""
    return [f"{field}[{index}]" for index in range(count)]


def check_count(settings: Settings, field: str, count: int) -> None:
    if not count:
        raise invalid(field, "cannot be empty")
    if count > (limit := max(limits.MAX_POOLED_INPUTS, settings.max_client_batch_size)):
        problem = f"must have at most {limit} items (--max-client-batch-size). Given: {count}"
        raise invalid(field, problem, BatchTooLarge)


async def encode(
    context: RequestContext,
    options: InputOptions,
    items: Sequence[Item],
    fields: Sequence[str],
    max_second_length: int | None = None,
) -> list[ModelInput]:
    """Tokenises the items, which `fields` name in errors. Raises `RequestError`."""
    context.admit()
    encoder = InputEncoder(context.engine, options, max_second_length)
    size = sum(sum(map(len, item)) if isinstance(item, tuple) else len(item) for item in items)
    context.num_prompt_characters += size
    # A query is repeated for each document, so a small body can make gigabytes of ids.
    max_total_tokens = None if context.waits else context.engine.text.max_tokens
    with tracing.span("tokenize"):
        return await offload(lambda: encoder.encode(items, fields, max_total_tokens), size=size)


async def pool(
    context: RequestContext,
    options: InputOptions,
    inputs: Sequence[ModelInput],
    fields: Sequence[str],
    params: PoolingParams = _LOGITS,
) -> list[Pooled]:
    """The model's output for each input, which `fields` name in errors. Raises `RequestError`."""
    adapter = await to_adapter(context, options, options.model)
    requests = [
        Request(
            prompt=each.ids,
            pooling=replace(params, token_types=each.token_types, num_skipped=each.num_skipped),
            adapter=adapter,
            priority=options.priority or 0,
            cache_salt=options.cache_salt or "",
        )
        for each in inputs
    ]
    try:
        return await context.pool(requests)
    except NonFiniteOutput as error:
        field = fields[error.index]
        raise RequestError(f"For `{field}`, {error.message}", field=field) from None


def usage(context: RequestContext) -> InputUsage:
    return InputUsage(context.num_prompt_tokens, context.num_prompt_tokens)
