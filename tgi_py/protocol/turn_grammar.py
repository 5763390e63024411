"""The grammar of a chat turn, which travels as a `Grammar` of the kind `TURN`."""

import msgspec
from msgspec import Struct

from tgi_py.protocol.request import Grammar, GrammarKind

ANSWER = "answer"  # `with_answer` refers to `answer` as `@answer`
# The captures with which a grammar tells the shard where reasoning starts and ends.
REASONING_OPENED, REASONING_CLOSED = "reasoning_opened", "reasoning_closed"
CALL_OPENED = "call_opened"  # the capture after which the output can no longer be an answer
# One step of llguidance's lexer can take time and memory in the square of a regular expression's
# length. At this length that is about 50 ms.
MAX_PATTERN_LENGTH = 4096


class ThinkingBudget(Struct, frozen=True):
    """After `num_tokens` of reasoning, the model may only write the marker that closes it."""

    num_tokens: int
    closing_tokens: tuple[int, ...]
    already_open: bool  # the prompt has opened the reasoning


class TurnGrammar(Struct, frozen=True):
    """One Lark grammar, or two, of which the output must fit either.

    They are apart because llguidance's lexer never backtracks: in one grammar, it could not follow
    both a call and an answer that start with `{`.
    """

    with_calls: str = ""  # reasoning, and then free text or calls
    with_answer: str = ""  # reasoning, and then `answer`
    answer: Grammar | None = None
    budget: ThinkingBudget | None = None

    def to_grammar(self) -> Grammar:
        return Grammar(GrammarKind.TURN, msgspec.json.encode(self).decode())

    @staticmethod
    def from_grammar(grammar: Grammar) -> "TurnGrammar":
        return msgspec.json.decode(grammar.text, type=TurnGrammar)
