"""Renders Jinja chat templates in a sandbox, to the same text as `apply_chat_template`."""

import copy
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
from tgi_py.system.offload import checkpoint

MAX_CHARACTERS = 1 << 25  # of a rendered chat: far beyond any context
# Appended to the final message, to find where to cut the rendered text so that the model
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
        self.response_template: object = config.get("response_template")
        self._sources = _find_sources(files, config)
        self._compiled: dict[str, Template] = {}
        self._sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        self._sandbox.filters["tojson"] = _to_json
        self._sandbox.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)

    def on_top_of(self, base: "ChatTemplate") -> "ChatTemplate":
        """An adapter's template, with the base's tokens for those that it does not name."""
        merged = copy.copy(self)
        merged.tokens = base.tokens | self.tokens
        return merged

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatTemplate) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._sources)

    @property
    def size(self) -> int:
        """The characters of its sources and tokens."""
        return sum(map(len, (*self._sources.values(), *self.tokens.values())))

    @property
    def has_tool_variant(self) -> bool:
        """Whether a chat with tools gets a template of its own, as with Hermes and Command R."""
        return "tool_use" in self._sources

    @property
    def default_source(self) -> str | None:
        return self._sources.get("default")

    def check(self) -> None:
        """Compiles the default template now. Raises `TemplateError`."""
        self._compile("default")

    @property
    def source(self) -> str:
        """The text of the template that a chat with tools gets."""
        return self._sources.get(self._template_name(tools=True), "")

    @cached_property
    def variables(self) -> set[str]:
        """The variables that `source` reads."""
        try:
            return meta.find_undeclared_variables(self._sandbox.parse(self.source))
        except (TemplateSyntaxError, RecursionError):
            return set()  # `render` reports it

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        arguments_as_text: bool = False,
    ) -> str:
        """The text that `apply_chat_template` gives for messages in OpenAI's form.

        Calls' arguments are JSON text, which is parsed unless `arguments_as_text` is set. Encode
        the result with `add_special_tokens=False`. Raises `TemplateError`.
        """
        template = self._compile(self._template_name(tools=bool(tools)))
        chat = [
            dict(each) if arguments_as_text else _with_parsed_arguments(each) for each in messages
        ]
        if continue_final_message:
            chat[-1]["content"] = _with_suffix(chat[-1].get("content") or "", _CONTINUE_HERE)
        defaults: dict[str, Any] = {"documents": None, **self.tokens}
        if "functions" in self.variables and "tools" not in self.variables:  # FireFunction's
            functions = _to_json([tool["function"] for tool in tools or ()], indent=2)
            defaults |= {"functions": functions, "datetime": time.strftime("%b %d %Y")}
        inputs = {
            "messages": chat,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        text = _render_bounded(template, {**defaults, **(variables or {}), **inputs})
        if not continue_final_message:
            return text
        head, marker, rest = text.rpartition(_CONTINUE_HERE.rstrip())
        if not marker:
            raise TemplateError("the chat template leaves out the final message")
        return head if rest.startswith(" ") else head.rstrip()

    def _key(self) -> tuple[object, ...]:
        return frozenset(self._sources.items()), frozenset(self.tokens.items())

    def _template_name(self, tools: bool) -> str:
        return "tool_use" if tools and self.has_tool_variant else "default"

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
        except (SyntaxError, RecursionError) as error:  # from Python, which Jinja compiles to
            raise TemplateError(f"the model's chat template is broken: {error.args[0]}") from None
        return self._compiled[name]


class _Sandbox(ImmutableSandboxedEnvironment):
    """transformers' sandbox, except that a list can be a queue, as in Kimi K2's templates."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        checkpoint()  # some templates search all the messages for each one, and write nothing
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        checkpoint()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue_method = type(obj) is list and attr in ("append", "pop")
        return is_queue_method or super().is_safe_attribute(obj, attr, value)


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


def processor_template(files: Files) -> ChatTemplate:
    """The template of transformers' processor, which renders the chats that have images.

    The tokenizer's is often the text model's own, in an upload from before `.jinja` files.
    """
    if not any(name.endswith(".jinja") for name in files):
        for name in ("chat_template.json", "processor_config.json"):
            if isinstance(source := read_object(files, name).get("chat_template"), str):
                return ChatTemplate(
                    {**files, "chat_template.jinja": source.encode(errors="replace")}
                )
    return ChatTemplate(files)


def _with_parsed_arguments(message: Message) -> dict[str, Any]:
    """A copy of the message, with tool call arguments parsed: templates expect objects."""
    parsed = dict(message)
    if calls := parsed.get("tool_calls"):
        parsed["tool_calls"] = [_parse_call(call) for call in calls]
    return parsed


def _with_suffix(content: str | list[Any], suffix: str) -> str | list[Any]:
    if isinstance(content, str):
        return content + suffix
    return [*content[:-1], content[-1] | {"text": content[-1].get("text", "") + suffix}]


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
