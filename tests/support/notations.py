"""Runs a chat template's own text through the chat layer's parser and grammar, with no server."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.chat.events import to_message
from tgi_py.front.chat.format import ChatFormat
from tgi_py.front.chat.parser import TurnParser
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.text.detokenizer import Detokenizer
from tgi_py.front.text.tokenizer import Tokenizer as ModelTokenizer
from tgi_py.protocol.request import FinishReason
from tgi_py.shard.grammars.compiler import GrammarCompiler

# Found without importing trl, which would import torch.
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

# Real templates and schemas, which have their own licences and so are not in the repository.
SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"

# The tokens with which the models of these templates end a turn.
EOS_TOKENS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>"),
    *(
        "<｜end▁of▁sentence｜>",
        "<|END_OF_TURN_TOKEN|>",
        "<turn|>",
        "<|tool_response>",
        "<seed:eos>",
    ),
    *(
        "<end_of_turn>",
        "<|end_of_text|>",
        "<|content_model_end_sampling|>",
        "</assistant>",
        "<sep>",
    ),
)
# What real tokenizers have as one token. Others, such as `</parameter>`, are plain text in them.
_SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]")
_ADDED = re.compile(
    r"</?(?:seed:)?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
)


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def tokenizer_files(template, markers_are_tokens=True, tokens=()):
    """A model's files, with one token for each byte and for each marker in the template."""
    special = {*EOS_TOKENS}
    added = set(tokens)
    if markers_are_tokens:
        special |= {text for text in _SPECIAL.findall(template) if "DSML" not in text}
        added |= set(_ADDED.findall(template))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(text, special=text in special, normalized=False)
            for text in sorted(special | added)
        ]
    )
    eos_ids = [tokenizer.token_to_id(text) for text in EOS_TOKENS]
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"bos_token": "<s>", "eos_token": "</s>"}',
        "generation_config.json": json.dumps({"eos_token_id": eos_ids}).encode(),
        "chat_template.jinja": template.encode(),
    }


class Model:
    """The chat format of a template, and the shard's grammar compiler for its tokenizer."""

    def __init__(self, files):
        self.tokenizer = tokenizer = ModelTokenizer(files)
        self.template = ChatTemplate(files)
        self.format = ChatFormat(self.template, tokenizer)
        compiler = GrammarCompiler(tokenizer.json, tokenizer.vocab_size, tokenizer.eos_token_ids)
        self.compile = cache(compiler.compile)

    def turn(self, answer=None, **fields):
        fields.setdefault("messages", (ChatMessage("user", "Hello"),))
        return Turn(self, Conversation(**fields), answer)

    def prompt(self, *messages, **fields):
        return self.format.render(Conversation(messages=messages, **fields)).text


@cache
def model_of(template, markers_are_tokens=True, tokens=()):
    return Model(tokenizer_files(template, markers_are_tokens, tokens))


class Turn:
    """One request's turn. Its methods take the model's output as text."""

    def __init__(self, model, conversation, answer):
        self._model = model
        self.prompt = model.format.render(conversation)
        prepared = model.format.prepare(conversation, self.prompt, answer)
        self.plan, self.grammar, self.patterns = prepared.plan, prepared.grammar, prepared.patterns

    def ids(self, text):
        return self._model.tokenizer.encode(text, add_special_tokens=False)

    def matcher(self):
        return self._model.compile(self.grammar).matcher([])

    def allowed(self, matcher):
        """The ids that the shard's mask allows next."""
        masks = np.zeros((1, -(-self._model.tokenizer.vocab_size // 32)), np.int32)
        matcher.fill((), masks)
        return set(np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist())

    def refused_at(self, text):
        """What the grammar's masks refuse of the text, from there on; "EOS"; or None."""
        matcher, ids, tokenizer = self.matcher(), self.ids(text), self._model.tokenizer
        for index, token in enumerate(ids):
            if token not in self.allowed(matcher):
                return tokenizer.decode(ids[index:], skip_special_tokens=False)
            matcher.advance([token])
        return None if set(tokenizer.eos_token_ids) <= self.allowed(matcher) else "EOS"

    def parse(self, text, finish=FinishReason.EOS):
        """The message, from one token at a time."""
        return self.parse_ids(self.ids(text), finish)

    def parse_ids(self, ids, finish=FinishReason.EOS):
        tokenizer, parser = self._model.tokenizer, TurnParser(self.patterns)
        detokenizer = Detokenizer(tokenizer)
        if finish is FinishReason.EOS:
            ids = [*ids, tokenizer.eos_token_ids[0]]
        finishes = [None] * (len(ids) - 1) + [finish]
        tokens = (detokenizer.push(id, 0.0, each) for id, each in zip(ids, finishes, strict=True))
        return to_message([event for token in tokens for event in parser.push(token)])

    def parse_cut(self, text, step=1):
        """The message for each way of cutting the text in two."""
        masked = self.plan.controls.mask(text)
        for cut in range(0, len(masked) + 1, step):
            parser = TurnParser(self.patterns)
            yield to_message(parser.feed(masked[:cut]) + parser.feed(masked[cut:], last=True))


def summary(message):
    """A message without its calls' random ids, and with their arguments parsed."""
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
    return message.reasoning, message.content, calls
