"""What is being served, and the limits that a request must keep."""

import logging
from collections.abc import Sequence

from msgspec import Struct

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import Request
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings
from tgi_py.specs.pooling import Task

# TGI takes any `max_new_tokens` above this to mean "as many as fit", and clients rely on it.
_MAX_STRICT_NEW_TOKENS = 1024

log = logging.getLogger(__name__)


class PromptTooLong(InvalidRequest):
    """A prompt does not fit, alone or with the `requested` new tokens."""

    def __init__(self, message: str, field: str, num_tokens: int, requested: int | None) -> None:
        super().__init__(message, field=field)
        self.num_tokens, self.requested = num_tokens, requested


class EngineInfo(Struct, frozen=True, kw_only=True):
    """The served model and its length limits, as `/info` reports them."""

    model_id: str  # the first --served-model-name, or else --model-id
    model_names: tuple[str, ...]  # every name by which a request may ask for it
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
    task: Task = Task()  # with a `max_length` that the flags and the memory allow too

    def check(self, request: Request) -> int:
        """Validates a request, and returns how many tokens it may generate.

        The messages are TGI's, word for word, because scripts parse them.
        """
        if not self.task.generates:
            raise InvalidRequest(f"this model does not generate text: its task is {self.task.kind}")
        num_prompt_tokens, requested = len(request.prompt), request.max_new_tokens
        if not num_prompt_tokens:
            raise InvalidRequest("`inputs` cannot be empty", field="inputs")
        num_left = self.max_total_tokens - num_prompt_tokens
        if requested is not None and num_left < requested <= _MAX_STRICT_NEW_TOKENS:
            raise PromptTooLong(
                f"`inputs` tokens + `max_new_tokens` must be <= {self.max_total_tokens}. "
                f"Given: {num_prompt_tokens} `inputs` tokens and {requested} `max_new_tokens`",
                field="max_new_tokens",
                num_tokens=num_prompt_tokens,
                requested=requested,
            )
        if num_prompt_tokens > self.max_input_tokens:
            raise PromptTooLong(
                f"`inputs` must have less than {self.max_input_tokens} tokens. "
                f"Given: {num_prompt_tokens}",
                field="inputs",
                num_tokens=num_prompt_tokens,
                requested=requested,
            )
        # Mllama's image token has an embedding but no logit, so it lies past `vocab_size`.
        image_ids = {request.prompt[image.span.start] for image in request.images}
        self.check_token_ids(
            "prompt", list(set(request.prompt) - image_ids) if image_ids else request.prompt
        )
        self.check_token_ids(
            "logit_bias", [token_id for token_id, _ in request.sampling.logit_bias]
        )
        self.check_token_ids("stop_token_ids", request.stop_token_ids)
        self.check_token_ids("allowed_token_ids", request.sampling.allowed_token_ids)
        return num_left if requested is None else min(requested, num_left)

    def check_token_ids(self, field: str, ids: Sequence[int]) -> None:
        for token_id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise InvalidRequest(
                    f"`{field}` has the token id {token_id}, but the model's run from 0 to "
                    f"{self.vocab_size - 1}",
                    field=field,
                )


def length_limits(settings: Settings, capabilities: Capabilities, task: Task) -> tuple[int, int]:
    """`max_input_tokens` and `max_total_tokens`: as the flags ask, but no more than fits."""
    total = _clamp("--max-total-tokens", settings.max_total_tokens, capabilities.max_length)
    longest = total - 1 if task.generates else min(total, task.max_length)
    return _clamp("--max-input-tokens", settings.max_input_tokens, longest), total


def _clamp(flag: str, requested: int | None, limit: int) -> int:
    if requested and requested > limit:
        log.warning("%s is cut from %d to %d, the most that fits", flag, requested, limit)
    return min(requested or limit, limit)
