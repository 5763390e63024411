"""What a request's `model` field means: the base model, or an adapter."""

import logging

from tgi_py.front.api.errors import ModelNotFound
from tgi_py.front.engine.engine import Engine

log = logging.getLogger(__name__)

BASE_MODEL_ALIASES = ("tgi", "dummy")  # what Hugging Face's clients send for the only model
_MAX_LOGGED_NAMES = 100  # in the life of the process, since callers choose the names
_MAX_SHOWN_LENGTH = 200

_logged: set[str] = set()


async def adapter_named(engine: Engine, model: str | None, has_source: bool = False) -> str:
    """The adapter that `model` names, or "" for the base model. Raises `ModelNotFound`.

    TGI's clients put arbitrary names in `model`, so an unknown name means the base model, unless
    the request has an `adapter_source`. In LoRAX mode it is loaded on demand.
    """
    if not model or model in (*BASE_MODEL_ALIASES, *engine.info.model_names):
        return ""
    loads_on_demand = engine.settings.behaviour.model_field_loads_adapters or has_source
    if loads_on_demand or await engine.adapters.knows(model):
        return model
    shown = model[:_MAX_SHOWN_LENGTH]
    if engine.settings.strict_model_name:
        problem = f"The model {shown!r} does not exist: /v1/models lists those that do"
        raise ModelNotFound(problem, field="model")
    if engine.adapters.has_any and shown not in _logged and len(_logged) < _MAX_LOGGED_NAMES:
        _logged.add(shown)
        log.warning(
            "Requests ask for the model %a, which is no adapter here, so the base model answers "
            "them. With --strict-model-name they would get 404",
            shown,
        )
    return ""
