"""The request fields that the Responses and Messages APIs share, and their `Request`."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from tgi_py.front.api import limits
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.grammars import Format, to_grammar
from tgi_py.front.api.limits import Fraction, Name
from tgi_py.front.api.openai import common
from tgi_py.front.api.openai.request_types import OpenAiRequest
from tgi_py.front.api.types import CommonParameters
from tgi_py.protocol.request import Request


class TurnParameters(CommonParameters, kw_only=True):
    """The fields that mean the same as in a chat completion."""

    model: Annotated[Name, Meta(description="The base model, or an adapter.")] | None = None
    top_p: Fraction | None = None
    top_k: limits.OptionalTopK | None = None
    stream: bool | None = None
    chat_template_kwargs: (
        Annotated[dict[str, Any], Meta(description="Variables for the chat template.")] | None
    ) = None


_SHARED_FIELDS = set(TurnParameters.__struct_fields__) & set(OpenAiRequest.__struct_fields__)


async def to_request(
    context: RequestContext,
    body: TurnParameters,
    *,
    max_tokens: int | None,
    output_format: Format | None,
    format_field: str,
    stop: Sequence[str] = (),
) -> Request:
    """A `Request` that lacks only its prompt, with the defaults of a chat completion."""
    fields = {name: getattr(body, name) for name in _SHARED_FIELDS}
    request = await common.to_request(context, OpenAiRequest(**fields, stop=list(stop)))
    grammar = await to_grammar(context, output_format, format_field) or request.grammar
    return replace(request, max_new_tokens=max_tokens, grammar=grammar)
