"""Log lines about parts of a request that are accepted but have no effect. Each appears once."""

import logging
from functools import cache

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 100  # for each notice, in the life of the process, since callers choose them
_MAX_NAME_LENGTH = 200


class NameNotice:
    """A warning about a name that a caller chose, which is logged once for each name."""

    def __init__(self, message: str) -> None:
        """`message` has one `%a`, for the name."""
        self._message = message
        self._logged: set[str] = set()

    @property
    def is_exhausted(self) -> bool:
        return len(self._logged) >= MAX_LOGGED_NAMES

    def __call__(self, name: str) -> None:
        name = name[:_MAX_NAME_LENGTH]
        if name in self._logged or self.is_exhausted:
            return
        self._logged.add(name)
        log.warning(self._message, name)
        if self.is_exhausted:
            log.warning("No more such names are logged, after %d", MAX_LOGGED_NAMES)


unknown_field = NameNotice("Requests have the unknown field %a, which is ignored")
unknown_model = NameNotice(
    "Requests ask for the model %a, which is no adapter here, so the base model answers them. "
    "With --strict-model-name they would get 404"
)
# A hosted tool, such as web search, which only the API's own provider can run.
skipped_tool = NameNotice("Tools of type %a cannot be served, so the model does not see them")


def image_detail(detail: str | None) -> None:
    """Notes OpenAI's `detail`, which chooses among the sizes of its own models."""
    if detail == "low":
        _note_low_detail()


@cache
def _note_low_detail() -> None:
    log.warning("An image's `detail` has no effect: --image-processor-kwargs sets images' sizes")


def context_management(options: object) -> None:
    """Notes that edits of a history are not made. Claude Code's usual one would change nothing."""
    if options not in (None, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}):
        _note_context_management()


@cache
def _note_context_management() -> None:
    log.warning("`context_management` has no effect: the model is given the whole history")
