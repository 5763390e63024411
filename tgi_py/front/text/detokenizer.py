"""Generated ids to text, a token at a time, up to the first stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence

from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.protocol.request import FinishReason, OutputToken, TopTokens


class Detokenizer:
    """One sequence's text. It reads as the continuation of `prompt`.

    Pass no prompt if the answer is a text of its own, as an encoder-decoder's is.
    """

    __slots__ = ("_at_start", "_keep_stop", "_partial", "_stops", "_tail", "_tokenizer")

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        stop: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = tuple(filter(None, stop))
        self._keep_stop = keep_stop
        self._at_start = tokenizer.special_ids.issuperset(prompt)
        self._tail = ""  # the end of the text, where it may be the start of a stop string
        last = b"".join(map(tokenizer.token_bytes, prompt[-3:]))
        self._partial = last[utf_8_decode(last, "replace", False)[1] :]  # of a character

    def push(
        self,
        id: int,
        logprob: float,
        finish: FinishReason | None = None,
        top: TopTokens | None = None,
    ) -> OutputToken:
        """The next token. Once one comes back with a `finish`, drop whatever follows it.

        `finish` is the shard's. It becomes `FinishReason.STOP` if the text reaches a stop string.
        """
        tokenizer = self._tokenizer
        special = id in tokenizer.special_ids
        data = tokenizer.token_bytes(id)
        if special:
            own, data = data.decode(), b""
            if finish is None and any(stop in own for stop in self._stops):
                finish = FinishReason.STOP
        elif finish is FinishReason.EOS:  # an end id that the tokenizer does not call special
            own, data, special = data.decode(errors="replace"), b"", True
        elif self._at_start:
            self._at_start = False
            if data.startswith(b" ") and not tokenizer.decode([id]).startswith(" "):
                data = data[1:]

        data = self._partial + data
        text, used = utf_8_decode(data, "replace", finish is not None)
        self._partial = data[used:]
        delta = text
        if self._stops:
            delta, stopped = self._release(text, last=finish is not None)
            if stopped:
                finish = FinishReason.STOP
                text = delta if self._keep_stop else text
        return OutputToken(id, logprob, own if special else text, delta, special, top, finish)

    def _release(self, text: str, last: bool) -> tuple[str, bool]:
        """What the answer grows by, and whether a stop string ends it."""
        seen = self._tail + text
        sent = len(self._tail) if self._keep_stop else 0
        # The stop that ends first wins, so the result does not depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := seen.find(stop)) >= 0]
        if found:
            end, start = min(found)
            return seen[sent : end if self._keep_stop else start], True
        safe = len(seen) if last else min(_possible_start(seen, stop) for stop in self._stops)
        self._tail = seen[safe:]
        return (text if self._keep_stop else seen[:safe]), False


def _possible_start(text: str, stop: str) -> int:
    """The first place from which the rest of `text` begins `stop`, else its length."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
