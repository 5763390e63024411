"""Turns texts, pairs and token ids into a pooling model's inputs, refusing or cutting long ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from tokenizers import Encoding

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.errors import BatchTooLarge, invalid
from tgi_py.front.api.pooling.openai_ids import SEND_TEXT
from tgi_py.front.api.pooling.types import InputOptions
from tgi_py.front.chat.quoting import BREAK, Quoter
from tgi_py.front.engine.engine import Engine
from tgi_py.front.text.input_layout import InputLayout, longest_first
from tgi_py.specs.pooling import Task, TaskKind
from tgi_py.system.offload import checkpoint

# A text, a pair of texts, or token ids.
Item = str | tuple[str, str] | list[int]

_TEXTS_PER_CALL = 64  # to the tokenizer, between which the work can be abandoned


@dataclass(frozen=True, slots=True)
class ModelInput:
    """One input, as the model reads it."""

    ids: list[int]
    token_types: tuple[int, ...] = ()
    num_skipped: int = 0  # leading tokens that the pooling leaves out
    # For a token classifier: where the text's tokens begin, and each one's characters.
    text_start: int = 0
    offsets: list[tuple[int, int]] = field(default_factory=list)


class InputEncoder:
    """Encodes the inputs of one request."""

    def __init__(
        self, engine: Engine, options: InputOptions, max_second_length: int | None = None
    ) -> None:
        """`max_second_length` cuts the second text of each pair. Raises `InvalidRequest`."""
        self._text, self._tokenizer, self._info = engine.text, engine.text.tokenizer, engine.info
        self._task = task = engine.info.task
        self._prompt = _prompt(task, options.prompt_name)
        self._adds_special_tokens = options.add_special_tokens
        self._max_second_length = max_second_length
        self._keeps_end = (options.truncation_direction or "").lower() == "left"
        self._max_length = task.max_length
        self._truncates = options.truncate
        if options.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
        if (length := options.truncate_prompt_tokens) and length > 0:
            self._max_length = min(length, task.max_length)
        if self._truncates is None:
            self._truncates = bool(length or max_second_length or engine.settings.auto_truncate)
        self._encoded: dict[str, Encoding] = {}
        # A query comes once for each document, and must not be copied for each.
        self._prepare = cache(partial(_prepared, task.lower_case))

    def encode(
        self, items: Sequence[Item], fields: Sequence[str], max_total_tokens: int | None
    ) -> list[ModelInput]:
        """`fields` name the items in errors. Call this on a thread. Raises `InvalidRequest`."""
        items = list(map(self._with_prompt, items, fields))
        texts = [text for item in items for text in _texts(item)]
        distinct = list(dict.fromkeys(texts))
        for text in distinct:
            self._text.check_length(text, self._text.max_tokens)
        needs_offsets = self._task.pair_as_chat or self._task.kind is TaskKind.CLASSIFY_TOKENS
        for start in range(0, len(distinct), _TEXTS_PER_CALL):
            checkpoint()
            batch = distinct[start : start + _TEXTS_PER_CALL]
            encodings = self._tokenizer.encode_texts(batch, needs_offsets)
            self._encoded.update(zip(batch, encodings, strict=True))
        ids = {text: encoding.ids for text, encoding in self._encoded.items()}
        inputs, num_tokens = [], 0
        for item, name in zip(items, fields, strict=True):
            checkpoint()
            if isinstance(item, list):
                inputs.append(self._from_ids(item, name))
            elif isinstance(item, tuple) and self._task.pair_as_chat:
                inputs.append(self._as_chat(item, name))
            else:
                inputs.append(self._from_texts(item, [ids[text] for text in _texts(item)], name))
            num_tokens += len(inputs[-1].ids)
            if max_total_tokens and num_tokens > max_total_tokens:
                problem = f"takes the request over {max_total_tokens} tokens: send fewer inputs"
                raise invalid(name, problem, BatchTooLarge)
        return inputs

    def _with_prompt(self, item: Item, name: str) -> Item:
        if not item:
            raise invalid(name, "cannot be empty")
        if isinstance(item, list):
            return item
        first, *rest = _texts(item)
        first = self._prepare("" if self._task.pair_as_chat else self._prompt, first)
        return (first, self._prepare("", rest[0])) if rest else first

    def _layout(self, num_texts: int) -> InputLayout:
        if self._adds_special_tokens is False:
            return InputLayout.plain(num_texts)
        return self._tokenizer.input_layouts[num_texts - 1]

    def _from_texts(self, item: Item, runs: list[list[int]], name: str) -> ModelInput:
        layout = self._layout(len(runs))
        kept = self._kept([len(run) for run in runs], layout.num_special, name)
        ids, types = layout.fill([run[part] for run, part in zip(runs, kept, strict=True)])
        token_types = tuple(types) if self._task.token_types > 1 and any(types) else ()
        text_start = len(layout.prefix)
        if not ids:
            raise invalid(name, "has no tokens")
        if self._task.kind is TaskKind.CLASSIFY_TOKENS and isinstance(item, str):
            return ModelInput(ids, (), 0, text_start, self._encoded[item].offsets[kept[0]])
        if self._task.pools_prompt or not self._prompt:
            return ModelInput(ids, token_types)
        prompt = self._prompt.lower() if self._task.lower_case else self._prompt
        prompt_length = len(self._tokenizer.encode(prompt, add_special_tokens=False))
        return ModelInput(ids, token_types, text_start + max(prompt_length - kept[0].start, 0))

    def _from_ids(self, ids: list[int], name: str) -> ModelInput:
        layout = self._layout(1)
        if self._adds_special_tokens is None:
            # Another tokenizer's ids would be other words here, and only the special tokens
            # around them show whose they are.
            if not layout.surrounds(ids):
                raise invalid(
                    name,
                    "has no special tokens of this model around it, so its ids may be another "
                    f"tokenizer's. {SEND_TEXT}. Or, if they are this model's, set "
                    "`add_special_tokens`; if OpenAI's, start the server with --openai-token-ids",
                )
            ids = ids[len(layout.prefix) : len(ids) - len(layout.suffix)]
        self._info.check_token_ids(name, ids)
        return self._from_texts(ids, [ids], name)

    def _as_chat(self, pair: tuple[str, str], name: str) -> ModelInput:
        """The texts are cut, and never the template: its last tokens ask for the verdict."""
        encodings = [self._encoded[text] for text in pair]
        num_added = len(self._render("", ""))
        while True:
            kept = self._kept(list(map(len, encodings)), num_added, name)
            texts = map(_characters, pair, encodings, kept)
            ids = self._render(*texts)
            if len(ids) <= self._max_length:
                return ModelInput(ids)
            num_added += len(ids) - self._max_length  # tokens merge differently inside the template

    def _render(self, query: str, document: str) -> list[int]:
        quote = Quoter(self._text.chat_format.controls).value
        roles = {"system": self._prompt} if self._prompt else {}
        roles |= {"query": quote(query), "document": quote(document)}
        messages = [{"role": role, "content": text} for role, text in roles.items()]
        first, *rest = self._text.template.render(messages).split(BREAK)
        ids = self._tokenizer.encode(first, add_special_tokens=False)
        return ids + [id for piece in rest for id in self._tokenizer.encode_continuation(piece)]

    def _kept(self, lengths: list[int], num_added: int, name: str) -> list[slice]:
        """The tokens of each text that fit beside `num_added` others."""
        wanted = [lengths[0], *(min(n, self._max_second_length or n) for n in lengths[1:])]
        room = self._max_length - num_added
        if sum(wanted) > room and not self._truncates:
            raise invalid(
                name,
                f"must have at most {self._max_length} tokens. Given: {sum(wanted) + num_added}. "
                "To cut it, set `truncate`, or start the server with --auto-truncate",
            )
        if room < len(lengths):
            problem = f"must leave room beside the {num_added} tokens that the model adds"
            raise invalid("truncate_prompt_tokens", problem)
        return [
            slice(length - count, length) if self._keeps_end else slice(0, count)
            for length, count in zip(lengths, longest_first(wanted, room), strict=True)
        ]


def _prepared(lower_case: bool, prompt: str, text: str) -> str:
    return (prompt + text).lower() if lower_case else prompt + text


def _texts(item: Item) -> tuple[str, ...]:
    return (item,) if isinstance(item, str) else item if isinstance(item, tuple) else ()


def _characters(text: str, encoding: Encoding, tokens: slice) -> str:
    """The part of a text that a run of its tokens covers."""
    first = encoding.token_to_chars(tokens.start) if tokens.start else None
    last = encoding.token_to_chars(tokens.stop - 1) if tokens.stop < len(encoding) else None
    return text[first[0] if first else 0 : last[1] if last else None]


def _prompt(task: Task, name: str | None) -> str:
    if name is None:
        return task.prompts.get(task.default_prompt_name or "", "")
    if name not in task.prompts:
        known = f"one of {', '.join(task.prompts)}" if task.prompts else "unset: the model has none"
        raise InvalidRequest(f"`prompt_name` must be {known}", field="prompt_name")
    return task.prompts[name]
