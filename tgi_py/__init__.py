"""A server and library for large language models.

The public surface is the CLI, HTTP, gRPC, the metrics and the names in `__all__`. Those names are
imported on first use, so that `import tgi_py` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tgi_py.errors import Fault, InvalidRequest, RequestError
    from tgi_py.front.api.openai.reply_types import (
        ChatCompletion,
        ChatCompletionChunk,
        Completion,
        OutputMessage,
        ToolCall,
    )
    from tgi_py.front.api.pooling.types import Entity, Prediction, RankedDocument
    from tgi_py.library.async_llm import AsyncLLM
    from tgi_py.library.llm import LLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "ChatCompletion",
    "ChatCompletionChunk",
    "Completion",
    "Entity",
    "Fault",
    "InvalidRequest",
    "OutputMessage",
    "Prediction",
    "RankedDocument",
    "RequestError",
    "ToolCall",
    "__version__",
]

_MODULES = {
    "LLM": "library.llm",
    "AsyncLLM": "library.async_llm",
    **dict.fromkeys(
        ("ChatCompletion", "ChatCompletionChunk", "Completion", "OutputMessage", "ToolCall"),
        "front.api.openai.reply_types",
    ),
    **dict.fromkeys(("Entity", "Prediction", "RankedDocument"), "front.api.pooling.types"),
    **dict.fromkeys(("Fault", "InvalidRequest", "RequestError"), "errors"),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
