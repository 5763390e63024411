"""Request bodies for the OpenAPI document, by the title that Swagger UI lists them under."""

from typing import Any

Examples = dict[str, dict[str, Any]]

# A red square of 32 by 32 pixels
_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQMAAABJtOi3AAAAA1BMVEX/AAAZ4gk3"
    "AAAADElEQVR42mNgGNwAAACgAAGO+7G0AAAAAElFTkSuQmCC"
)
_IMAGE_URL = f"data:image/png;base64,{_PNG}"
_PROMPT = "The capital of France is"
_QUESTION = "What is a token?"
_ABOUT_A_PLACE = "Where is the Eiffel Tower?"
_ABOUT_WEATHER = "What is the weather in Oslo?"
_ABOUT_AN_IMAGE = "What colour is this?"
_PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 40}},
    "required": ["city"],
    "additionalProperties": False,
}
_TOOL = {"name": "get_weather", "description": "Today's weather in a city"}

TEXT, STREAMING, SCHEMA = "Text", "Streaming", "A JSON schema"
TOOLS, IMAGE = "Tools", "An image, for a vision model"


def _chat(content: Any, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 100, **fields}


def _response(content: Any, **fields: Any) -> dict[str, Any]:
    return {"input": content, "max_output_tokens": 100, **fields}


CHAT: Examples = {
    TEXT: _chat(_QUESTION),
    STREAMING: _chat(_QUESTION, stream=True),
    SCHEMA: _chat(
        _ABOUT_A_PLACE,
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": _PLACE}},
    ),
    TOOLS: _chat(
        _ABOUT_WEATHER,
        tools=[{"type": "function", "function": {**_TOOL, "parameters": _PLACE}}],
        tool_choice="required",
    ),
    IMAGE: _chat(
        [
            {"type": "image_url", "image_url": {"url": _IMAGE_URL}},
            {"type": "text", "text": _ABOUT_AN_IMAGE},
        ]
    ),
}

COMPLETION: Examples = {
    TEXT: {"prompt": _PROMPT, "max_tokens": 8},
    STREAMING: {"prompt": _PROMPT, "max_tokens": 8, "stream": True},
}

RESPONSE: Examples = {
    TEXT: _response(_QUESTION),
    STREAMING: _response(_QUESTION, stream=True),
    SCHEMA: _response(
        _ABOUT_A_PLACE, text={"format": {"type": "json_schema", "name": "place", "schema": _PLACE}}
    ),
    TOOLS: _response(
        _ABOUT_WEATHER,
        tools=[{"type": "function", **_TOOL, "parameters": _PLACE}],
        tool_choice="required",
    ),
    IMAGE: _response(
        [
            {
                "role": "user",
                "content": [
                    {"type": "input_image", "image_url": _IMAGE_URL},
                    {"type": "input_text", "text": _ABOUT_AN_IMAGE},
                ],
            }
        ]
    ),
}

MESSAGE: Examples = {
    TEXT: _chat(_QUESTION),
    STREAMING: _chat(_QUESTION, stream=True),
    SCHEMA: _chat(
        _ABOUT_A_PLACE, output_config={"format": {"type": "json_schema", "schema": _PLACE}}
    ),
    TOOLS: _chat(
        _ABOUT_WEATHER, tools=[{**_TOOL, "input_schema": _PLACE}], tool_choice={"type": "any"}
    ),
    IMAGE: _chat(
        [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": _PNG},
            },
            {"type": "text", "text": _ABOUT_AN_IMAGE},
        ]
    ),
}

GENERATE: Examples = {
    TEXT: {"inputs": _PROMPT, "parameters": {"max_new_tokens": 8}},
    SCHEMA: {
        "inputs": _ABOUT_A_PLACE,
        "parameters": {"max_new_tokens": 100, "grammar": {"type": "json", "value": _PLACE}},
    },
    IMAGE: {"inputs": f"![]({_IMAGE_URL})The colour is", "parameters": {"max_new_tokens": 8}},
}
