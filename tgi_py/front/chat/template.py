"""Renders Jinja chat templates in a sandbox, to the same text as `apply_chat_template`."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import msgspec
from jinja2 import Template, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tgi_py.errors import TemplateError
from tgi_py.front.text.files import (
    TEMPLATE_FOLDER,
    Files,
    named_tokens,
    read_object,
    tokenizer_config,
    unreadable,
)

MAX_CHARACTERS = 1 << 25  # of a rendered chat: far beyond any context
# Appended to a final assistant message, to find where to cut the rendered text so that the model
# continues it. Whether the trailing space survives shows whether the template trims content.
_CONTINUE_HERE = "\ue000continue\ue000 "

Message = Mapping[str, Any]


class ChatTemplate:
    """A model's chat templates, by name.

    They compile on first use, so a model whose template is missing or broken still serves plain
    prompts.
    """

    def __init__(self, files: Files) -> None:
        """Raises `Fault`."""
        config = tokenizer_config(files)
        self.tokens = named_tokens(config)  # `bos_token` and the like
        self._sources = _find_sources(files, config)
        self._compiled: dict[str, Template] = {}
        self._sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        self._sandbox.filters["tojson"] = _to_json
        self._sandbox.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._sources)

    @property
    def default_source(self) -> str | None:
        return self._sources.get("default")

    def check(self) -> None:
        """Compiles the default template now. Raises `TemplateError`."""
        self._compile("default")

    @cached_property
    def uses_tools(self) -> bool:
        """Whether the template renders `tools`. If not, the caller puts them in a message."""
        try:
            tree = self._sandbox.parse(self._sources.get(self._template_name(tools=True), ""))
            return "tools" in meta.find_undeclared_variables(tree)
        except TemplateSyntaxError:
            return False  # `render` reports it

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        name: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn, or for the rest of its final message.

        Messages are in OpenAI's form, with content as a string. Encode the result with
        `add_special_tokens=False`. Raises `TemplateError`.
        """
        template = self._compile(name or self._template_name(tools=bool(tools)))
        chat = [_with_parsed_arguments(message) for message in messages]
        last = chat[-1] if chat else {}
        continued = last.get("role") == "assistant" and not last.get("tool_calls")
        if continued:
            last["content"] = (last.get("content") or "") + _CONTINUE_HERE
        inputs = {"messages": chat, "tools": tools or None, "add_generation_prompt": not continued}
        text = _render_bounded(
            template, {"documents": None, **self.tokens, **(variables or {}), **inputs}
        )
        if not continued:
            return text
        head, marker, rest = text.rpartition(_CONTINUE_HERE.rstrip())
        if not marker:
            raise TemplateError("the chat template leaves out the final assistant message")
        return head if rest.startswith(" ") else head.rstrip()

    def _template_name(self, tools: bool) -> str:
        return "tool_use" if tools and "tool_use" in self._sources else "default"

    def _compile(self, name: str) -> Template:
        if name in self._compiled:
            return self._compiled[name]
        if not self._sources:
            raise TemplateError(
                "this model has no chat template: send a plain prompt, "
                "or start the server with --chat-template"
            )
        if name not in self._sources:
            raise TemplateError(f"no chat template is named {name!r}, only {', '.join(self.names)}")
        try:
            self._compiled[name] = self._sandbox.from_string(self._sources[name])
        except TemplateSyntaxError as error:
            raise TemplateError(
                f"the model's chat template is broken at line {error.lineno}: {error.message}"
            ) from None
        return self._compiled[name]


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _find_sources(files: Files, config: Mapping[str, Any]) -> dict[str, str]:
    """The templates' sources by name. `.jinja` files override the templates in JSON configs."""
    paths = {
        path.removeprefix(TEMPLATE_FOLDER).removesuffix(".jinja"): path
        for path in files
        if path.startswith(TEMPLATE_FOLDER) and path.endswith(".jinja")
    }
    if "chat_template.jinja" in files:
        paths["default"] = "chat_template.jinja"
    if paths:
        return {name: files[path].decode("utf-8-sig", "replace") for name, path in paths.items()}
    key = "chat_template"
    saved = config.get(key) or read_object(files, "chat_template.json").get(key) or []
    if isinstance(saved, str):
        return {"default": saved}
    try:
        if not isinstance(saved, dict):
            saved = {entry["name"]: entry["template"] for entry in saved}
        return msgspec.convert(saved, dict[str, str])
    except (KeyError, TypeError, msgspec.ValidationError):
        raise unreadable(key, "it is neither text nor a list of named templates") from None


def _with_parsed_arguments(message: Message) -> dict[str, Any]:
    """A copy of the message, with tool call arguments parsed: templates expect objects."""
    copy = dict(message)
    if calls := copy.get("tool_calls"):
        copy["tool_calls"] = [_parse_call(call) for call in calls]
    return copy


def _parse_call(call: Any) -> Any:
    try:
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call


def _render_bounded(template: Template, variables: Mapping[str, Any]) -> str:
    """Renders a template, and stops it once the output exceeds `MAX_CHARACTERS`."""
    parts, length = [], 0
    try:
        for part in template.generate(variables):
            parts.append(part)
            if (length := length + len(part)) > MAX_CHARACTERS:
                raise TemplateError(f"the chat renders to over {MAX_CHARACTERS} characters")
    except TemplateError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise TemplateError(f"the chat template failed on these messages: {error}") from None
    return "".join(parts)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Jinja's own sorts keys and escapes HTML, unlike the training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
