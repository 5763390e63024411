"""What is being served, and the limits that a request must keep."""

import logging

from msgspec import Struct

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import Request
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings

# TGI takes any `max_new_tokens` above this to mean "as many as fit", and clients rely on it.
_OPEN_ENDED = 1024

log = logging.getLogger(__name__)


class EngineInfo(Struct, frozen=True, kw_only=True):
    model_id: str
    model_sha: str | None
    pipeline_tag: str | None
    dtype: str
    device: str
    shards: int
    vocab_size: int
    adapter_slots: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_total_tokens: int
    max_batch_prefill_tokens: int

    def check(self, request: Request) -> int:
        """How many tokens the request may generate. Scripts parse these messages of TGI's."""
        given, asked = len(request.prompt), request.max_new_tokens
        if not given:
            raise InvalidRequest("`inputs` cannot be empty", field="inputs")
        room = self.max_total_tokens - given
        if asked is not None and room < asked <= _OPEN_ENDED:
            raise InvalidRequest(
                f"`inputs` tokens + `max_new_tokens` must be <= {self.max_total_tokens}. "
                f"Given: {given} `inputs` tokens and {asked} `max_new_tokens`",
                field="max_new_tokens",
            )
        if given > self.max_input_tokens:
            raise InvalidRequest(
                f"`inputs` must have less than {self.max_input_tokens} tokens. Given: {given}",
                field="inputs",
            )
        self._check_ids("prompt", request.prompt)
        self._check_ids("logit_bias", [id for id, _ in request.sampling.logit_bias])
        return room if asked is None else min(asked, room)

    def _check_ids(self, field: str, ids: list[int]) -> None:
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id < self.vocab_size:
                raise InvalidRequest(
                    f"`{field}` has the token id {id}, but the model's run from 0 to "
                    f"{self.vocab_size - 1}",
                    field=field,
                )


def length_limits(settings: Settings, capabilities: Capabilities) -> tuple[int, int]:
    """The most input tokens and total tokens: those asked for, or else all that fit."""
    total = _within("--max-total-tokens", settings.max_total_tokens, capabilities.max_length)
    return _within("--max-input-tokens", settings.max_input_tokens, total - 1), total


def _within(flag: str, asked: int | None, most: int) -> int:
    if asked and asked > most:
        log.warning("%s is cut from %d to %d, the most that fits", flag, asked, most)
    return min(asked or most, most)
