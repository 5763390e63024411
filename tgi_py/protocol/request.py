"""The one request type that every API dialect maps to, and the tokens that come back."""

from enum import StrEnum

from msgspec import Struct

from tgi_py.protocol.media import PromptImage
from tgi_py.protocol.pooling import PoolingParams


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a token is chosen. The defaults are greedy and change no logit.

    Order: watermark, logit bias, repetition, frequency and presence, grammar, the token
    filters, temperature, top-k, top-p, min-p, typical-p.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0  # of the likeliest token's probability
    typical_p: float = 1.0
    seed: int = 0  # u64; a draw depends on (seed, position) alone
    repetition_penalty: float = 1.0  # always counts the prompt
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # TGI counts the prompt and divides frequency by the length; OpenAI counts only the output.
    tgi_penalties: bool = False
    logit_bias: tuple[tuple[int, float], ...] = ()
    watermark: bool = False
    # The token filters
    allowed_token_ids: tuple[int, ...] = ()  # () allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not contain
    min_tokens: int = 0  # no end token or stop string ends the output within this many


class LogprobOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which logprobs to return, besides that of each generated token."""

    top_n: int = 0
    prompt_logprobs: bool = False
    prompt_top_n: int | None = None  # None: as `top_n`
    prompt_ranks: bool = False  # each prompt token's rank in its distribution; the likeliest is 1
    # OpenAI reports logprobs before penalties and sampling filters (raw); TGI reports them after.
    raw_logprobs: bool = False

    @property
    def num_prompt_top(self) -> int:
        return self.top_n if self.prompt_top_n is None else self.prompt_top_n


class GrammarKind(StrEnum):
    """The language that a `Grammar` is written in."""

    JSON_SCHEMA = "json_schema"
    REGEX = "regex"
    LARK = "lark"  # llguidance's dialect
    TURN = "turn"  # a `TurnGrammar`, as JSON


class Grammar(Struct, frozen=True):
    """A constraint on the output, for structured outputs and tool calls."""

    kind: GrammarKind
    text: str


class LoraMerge(Struct, frozen=True, kw_only=True):
    """How to merge several LoRA adapters into one, in LoRAX's terms."""

    weights: tuple[float, ...]  # one for each adapter
    strategy: str = "linear"
    density: float = 0.0
    majority_sign_method: str = "total"


class LoraRequest(Struct, frozen=True, kw_only=True):
    """The LoRA adapter that a request names, or several and how to merge them."""

    ids: tuple[str, ...]
    source: str | None = None
    token: str | None = None
    merge: LoraMerge | None = None

    def __repr__(self) -> str:
        return f"LoraRequest({', '.join(self.ids)})"  # the access token must not be logged


class Request(Struct, frozen=True, kw_only=True):
    """One sequence to generate. `n` and `best_of` are several of these."""

    prompt: list[int]
    max_new_tokens: int | None = None  # None: until the context is full; 0: score the prompt
    sampling: SamplingParams = SamplingParams()
    logprob_options: LogprobOptions = LogprobOptions()
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # these end the output even with `ignore_eos`
    keep_stop: bool = False  # the text ends after a stop string or token, rather than before it
    ignore_eos: bool = False
    grammar: Grammar | None = None
    adapter: LoraRequest | None = None
    priority: int = 0  # lower is more urgent
    cache_salt: str = ""  # only requests with the same salt share the prefix cache
    images: tuple[PromptImage, ...] = ()  # in the prompt's order
    pooling: PoolingParams | None = None  # for `Engine.pool`, which reads no sampling field


class FinishReason(StrEnum):
    """Why a generation ended. The values are TGI's."""

    LENGTH = "length"
    EOS = "eos_token"
    STOP = "stop_sequence"


# (token id, logprob), likeliest first.
TopTokens = list[tuple[int, float]]


class OutputToken(Struct, gc=False):
    """One generated token."""

    id: int
    logprob: float
    text: str  # its own text, even if it is special; "" if it ends in mid-character
    # What to append to the answer. It leaves out special tokens, and holds back text that may be
    # the start of a stop string.
    delta: str
    special: bool = False
    top: TopTokens | None = None
    finish: FinishReason | None = None  # set on the last token alone
