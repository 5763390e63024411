"""Incremental detokenization: turns generated ids into text, and matches stop strings."""

from codecs import utf_8_decode
from collections.abc import Sequence

from tgi_py.front.text.stops import StopMatcher
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import FinishReason, OutputToken, TopTokens


class Detokenizer:
    """The streaming decoder of one sequence. Its text continues that of `prompt`.

    Pass no prompt if the output is a separate text, as an encoder-decoder's is. With `keep_stop`,
    the output includes the stop string, as in TGI's API, or the text of the stop token. A stop
    string that ends within the first `min_tokens` tokens stops nothing.
    """

    __slots__ = (
        "_at_start",
        "_keep_stop",
        "_num_unstoppable",
        "_partial_utf8",
        "_stop_token_ids",
        "_stops",
        "_tokenizer",
        "stop_matcher",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        keep_stop: bool = False,
        stop_token_ids: Sequence[int] = (),
        min_tokens: int = 0,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = tuple(filter(None, stop))
        self._keep_stop = keep_stop
        self._stop_token_ids = stop_token_ids
        self._num_unstoppable = min_tokens  # counts down, and is below 0 once a token may stop
        self._at_start = tokenizer.special_ids.issuperset(prompt)
        self.stop_matcher = StopMatcher(self._stops, keep_stop)
        # A prompt of token ids may end in the middle of a character, which the output completes.
        last = b"".join(map(tokenizer.token_bytes, prompt[-3:]))
        self._partial_utf8 = last[utf_8_decode(last, "replace", False)[1] :]

    def push(
        self,
        id: int,
        logprob: float,
        finish: FinishReason | None = None,
        top: TopTokens | None = None,
    ) -> OutputToken:
        """Decodes the next token. After one that has a `finish`, the caller must drop the rest.

        `finish` is the shard's finish reason. It becomes `FinishReason.STOP` if the text completes
        a stop string, or the token is a stop token that is not special.
        """
        tokenizer = self._tokenizer
        special = id in tokenizer.special_ids
        data = tokenizer.token_bytes(id)
        self._num_unstoppable -= 1
        hidden = finish is FinishReason.EOS  # also where the tokenizer does not call it special
        if finish and not special and id in self._stop_token_ids:
            finish, hidden = FinishReason.STOP, not self._keep_stop
        if special:
            special_text, data = data.decode(), b""
            may_stop = finish is None and self._num_unstoppable < 0
            if may_stop and any(stop in special_text for stop in self._stops):
                finish = FinishReason.STOP
        elif hidden:
            special_text, data, special = data.decode(errors="replace"), b"", True
        elif self._at_start:
            # SentencePiece drops the leading space of a text's first token.
            self._at_start = False
            if data.startswith(b" ") and not tokenizer.decode([id]).startswith(" "):
                data = data[1:]

        data = self._partial_utf8 + data
        text, num_decoded = utf_8_decode(data, "replace", finish is not None)
        self._partial_utf8 = data[num_decoded:]
        delta = text
        if self._stops:
            delta = self.stop_matcher.feed(text, finish is not None, self._num_unstoppable < 0)
            if self.stop_matcher.matched:
                finish = FinishReason.STOP
                text = delta if self._keep_stop else text
        return OutputToken(
            id, logprob, special_text if special else text, delta, special, top, finish
        )
