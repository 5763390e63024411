"""Which model a request asks for: the base model, a LoRA adapter or a merge of adapters."""

from tgi_py.front.api import notices
from tgi_py.front.api.context import RequestContext
from tgi_py.front.api.errors import ModelNotFound, invalid
from tgi_py.front.api.types import ServingParameters
from tgi_py.front.engine.engine import Engine
from tgi_py.protocol.request import LoraMerge, LoraRequest

_BASE_MODEL_ALIASES = ("tgi", "dummy")  # what Hugging Face's clients send for the only model


async def to_adapter(
    context: RequestContext, params: ServingParameters, model: str | None = None
) -> LoraRequest | None:
    """The adapter or merge that `params` or the `model` field asks for. Raises `RequestError`."""
    is_adapter = model and await _names_an_adapter(context.engine, params, model)
    name, merged = params.adapter_id or (model if is_adapter else None), params.merged_adapters
    source, token = params.adapter_source, params.api_token or context.hub_token
    if merged is None:
        return LoraRequest(ids=(name,), source=source, token=token) if name else None
    if name:
        raise invalid("merged_adapters", "cannot be used together with `adapter_id`")
    merge = LoraMerge(
        weights=tuple(merged.weights),
        strategy=merged.merge_strategy or "linear",
        density=merged.density or 0.0,
        majority_sign_method=merged.majority_sign_method or "total",
    )
    return LoraRequest(ids=tuple(merged.ids), source=source, token=token, merge=merge)


def reply_model(context: RequestContext, model: str | None) -> str:
    """The `model` of a reply: the name that the request gave, or else the base model's."""
    return model if model and model not in _BASE_MODEL_ALIASES else context.engine.info.model_id


async def _names_an_adapter(engine: Engine, params: ServingParameters, model: str) -> bool:
    """TGI's clients put arbitrary names in `model`, so an unknown one means the base model.

    It is an adapter to load on demand in LoRAX mode, or if the request says that it is one: by an
    `adapter_source`, or by repeating it in `adapter_id`, as every gRPC call does.
    """
    if model in (*_BASE_MODEL_ALIASES, *engine.info.model_names):
        return False
    if (
        engine.settings.behaviour.model_field_loads_adapters
        or params.adapter_source
        or params.adapter_id == model
        or await engine.adapters.knows(model)
    ):
        return True
    if engine.settings.strict_model_name:
        problem = f"The model {model[:200]!r} does not exist: /v1/models lists those that do"
        raise ModelNotFound(problem, field="model")
    if engine.adapters.has_any and not (params.adapter_id or params.merged_adapters):
        notices.unknown_model(model)
    return False
