"""The table of HTTP routes, grouped as in the API reference."""

from typing import get_args

from tgi_py.front.api.anthropic import reply_types as anthropic_replies
from tgi_py.front.api.anthropic.reply_types import AnthropicError
from tgi_py.front.api.anthropic.request_types import CountTokensRequest, MessagesRequest
from tgi_py.front.api.http import (
    adapters,
    anthropic,
    examples,
    generation,
    pages,
    platforms,
    pooling,
    pooling_routes,
    responses,
    status,
    tokenizer,
)
from tgi_py.front.api.http.route import Access, Route
from tgi_py.front.api.openai import reply_types as openai
from tgi_py.front.api.openai.request_types import ChatRequest, CompletionRequest
from tgi_py.front.api.responses import reply_types as response_replies
from tgi_py.front.api.responses.reply_types import ResponseError
from tgi_py.front.api.responses.request_types import ResponsesRequest
from tgi_py.front.api.tgi import types as native
from tgi_py.front.api.tgi.describe import Info
from tgi_py.front.api.types import ErrorResponse
from tgi_py.front.lora.registry import AdapterInfo

_GENERATE = examples.GENERATE[examples.TEXT]
_CHAT = examples.CHAT[examples.TEXT]
_NATIVE_EVENTS = (native.StreamResponse, ErrorResponse)
_MODEL = "/v2/models/{model}/versions/{version}"
_OPEN, _ADMIN = Access.OPEN, Access.ADMIN

_OPENAI = [
    Route(
        "POST /v1/chat/completions",
        generation.chat_completions,
        "Complete a chat with text, structured output or tool calls",
        request_type=ChatRequest,
        response_type=openai.ChatCompletion,
        event_type=(openai.ChatCompletionChunk, openai.OpenAiError),
        examples=examples.CHAT,
    ),
    Route(
        "POST /v1/completions",
        generation.text_completions,
        "Continue or score one prompt or several",
        request_type=CompletionRequest,
        response_type=openai.Completion,
        event_type=(openai.Completion, openai.OpenAiError),
        examples=examples.COMPLETION,
    ),
    Route(
        "GET /v1/models",
        status.models,
        "List the model, and the adapters that the operator named",
        access=_OPEN,
        response_type=openai.ModelList,
    ),
    Route(
        "GET /v1/models/{id:(?s:.+)}",
        status.model,
        "Describe the model or one adapter",
        access=_OPEN,
        response_type=openai.Model,
    ),
]

_RESPONSES = [
    Route(
        "POST /v1/responses",
        responses.create,
        "Answer a conversation with text, reasoning, structured output or tool calls",
        request_type=ResponsesRequest,
        response_type=response_replies.Response,
        event_type=response_replies.EVENT_TYPES,
        error_type=ResponseError,
        examples=examples.RESPONSE,
    ),
    Route(
        "POST /v1/responses/input_tokens",
        responses.count_tokens,
        "Count the tokens of a request's prompt",
        request_type=ResponsesRequest,
        response_type=response_replies.InputTokenCount,
        error_type=ResponseError,
        example={"input": "What is a token?"},
    ),
    Route(
        "GET /v1/responses/{id}",
        responses.retrieve,
        "Get a stored response",
        response_type=response_replies.Response,
        error_type=ResponseError,
    ),
    Route(
        "DELETE /v1/responses/{id}",
        responses.delete,
        "Delete a stored response",
        response_type=response_replies.DeletedResponse,
        error_type=ResponseError,
    ),
]

_ANTHROPIC = [
    Route(
        "POST /v1/messages",
        anthropic.create,
        "Answer a conversation with text, thinking, structured output or tool calls",
        request_type=MessagesRequest,
        response_type=anthropic_replies.AnthropicMessage,
        event_type=(*get_args(anthropic_replies.MessageEvent), AnthropicError),
        error_type=AnthropicError,
        examples=examples.MESSAGE,
    ),
    Route(
        "POST /v1/messages/count_tokens",
        anthropic.count_tokens,
        "Count the tokens of a request's prompt",
        request_type=CountTokensRequest,
        response_type=anthropic_replies.TokenCount,
        error_type=AnthropicError,
        example={"messages": _CHAT["messages"]},
    ),
]

_NATIVE = [
    Route(
        "POST /generate",
        generation.generate,
        "Continue a prompt",
        request_type=native.GenerateRequest,
        response_type=native.GenerateResponse,
        examples=examples.GENERATE,
    ),
    Route(
        "POST /generate_stream",
        generation.generate_stream,
        "Continue a prompt, with an event for each token",
        request_type=native.GenerateRequest,
        event_type=_NATIVE_EVENTS,
        examples=examples.GENERATE,
    ),
    Route(
        "POST /",
        pooling.unless_generating(generation.compat_generate),
        "Continue a prompt, with or without streaming",
        request_type=native.CompatGenerateRequest,
        response_type=list[native.GenerateResponse],
        event_type=_NATIVE_EVENTS,
        example=_GENERATE,
    ),
    Route(
        "POST /tokenize",
        tokenizer.tokenize,
        "Split text into tokens: as TGI for `inputs`, TEI for a list there, and vLLM otherwise",
        request_type=(
            tokenizer.TokenizeTextRequest,
            tokenizer.TokenizeTextsRequest,
            tokenizer.TokenizePromptRequest,
            ChatRequest,
        ),
        response_type=(
            list[native.SimpleToken],
            list[list[tokenizer.TextToken]],
            tokenizer.TokenIds,
        ),
        example={"inputs": "Hello, world"},
    ),
    Route(
        "POST /detokenize",
        tokenizer.detokenize,
        "Turn token ids into text",
        request_type=tokenizer.DetokenizeRequest,
        response_type=tokenizer.DetokenizeResponse,
        example={"tokens": [100, 200]},
    ),
    Route(
        "GET /tokenizer_info",
        tokenizer.tokenizer_info,
        "The special tokens and the chat template",
        response_type=tokenizer.TokenizerInfo,
    ),
    Route(
        "POST /chat_tokenize",
        tokenizer.chat_tokenize,
        "Render a chat to its prompt, and split that into tokens",
        access=_OPEN,
        request_type=ChatRequest,
        response_type=native.ChatTokenizeResponse,
        example={"messages": _CHAT["messages"]},
    ),
]

_ADAPTERS = [
    Route(
        "GET /adapters",
        adapters.list_adapters,
        "List the named adapters; with the admin key, also those that requests loaded",
        response_type=list[AdapterInfo],
    ),
    Route(
        "POST /adapters",
        adapters.load_adapter,
        "Load an adapter, and give it a name",
        access=_ADMIN,
        request_type=adapters.LoadAdapterRequest,
        response_type=AdapterInfo,
        example={"id": "sql", "location": "s3://models/adapters/sql"},
    ),
    Route(
        "DELETE /adapters/{id:(?s:.+)}", adapters.unload_adapter, "Unload an adapter", access=_ADMIN
    ),
]

_SERVER = [
    Route("GET /health", status.health, "200 if requests can be served, else 503", access=_OPEN),
    Route("GET /live", status.live, "200 even during a restart or a drain", access=_OPEN),
    Route("GET /startup", status.startup, "200 once it has generated a token", access=_OPEN),
    Route("GET /info", status.info, "The model and the limits", access=_OPEN, response_type=Info),
    Route(
        "GET /metrics",
        status.metrics,
        "Prometheus's text format, or JSON if you accept only that",
        access=_OPEN,
        response_type=str,
    ),
    Route("GET /", pages.root, "The playground for a browser, else `/health`", access=_OPEN),
    Route("GET /docs", pages.docs, access=_OPEN),
    Route("GET /page/{name}", pages.asset, access=_OPEN),
]

_PLATFORMS = [
    Route(
        "POST /invocations",
        pooling.unless_generating(generation.invocations),
        "SageMaker: `inputs` acts as `/`, `messages` as a chat, `prompt` as a completion",
        request_type=(native.CompatGenerateRequest, ChatRequest, CompletionRequest),
        response_type=(list[native.GenerateResponse], openai.ChatCompletion, openai.Completion),
        event_type=(
            *_NATIVE_EVENTS,
            openai.ChatCompletionChunk,
            openai.Completion,
            openai.OpenAiError,
        ),
        example=_GENERATE,
    ),
    Route("GET /ping", status.health, "SageMaker: `/health`", access=_OPEN),
    Route(
        "POST /vertex",
        platforms.vertex,
        "Vertex AI: continue several prompts or chats",
        request_type=platforms.VertexRequest,
        response_type=platforms.VertexResponse,
        example={"instances": [_GENERATE]},
    ),
    Route(
        f"POST {_MODEL}/infer",
        platforms.kserve_infer,
        "KServe: continue several prompts",
        request_type=platforms.KserveRequest,
        response_type=platforms.KserveResponse,
        example={
            "inputs": [{"data": [72, 105]}],
            "outputs": [{"name": "text"}],
            "parameters": _GENERATE["parameters"],
        },
    ),
    Route("GET /v2", platforms.kserve_server, access=_OPEN),
    Route("GET /v2/health/live", platforms.kserve_live, access=_OPEN),
    Route("GET /v2/health/ready", platforms.kserve_ready, access=_OPEN),
    Route(f"GET {_MODEL}", platforms.kserve_model, access=_OPEN),
    Route(f"GET {_MODEL}/ready", platforms.kserve_ready, access=_OPEN),
]

GROUPS = {
    "OpenAI": _OPENAI,
    "OpenAI Responses": _RESPONSES,
    "Anthropic": _ANTHROPIC,
    "Native": _NATIVE,
    "Embeddings, reranking and classification": pooling_routes.ROUTES,
    "Adapters": _ADAPTERS,
    "Server": _SERVER,
    "Platforms": _PLATFORMS,
}
