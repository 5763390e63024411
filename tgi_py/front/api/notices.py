"""Log lines about parts of a request that are accepted but have no effect. Each appears once."""

import logging
from functools import cache

log = logging.getLogger(__name__)

_MAX_NOTICES = 64  # the names are the callers', so there is no end to them
_MAX_NAME_LENGTH = 64

_skipped_tool_types: set[str] = set()


def image_detail(detail: str | None) -> None:
    """Notes OpenAI's `detail`, which chooses among the sizes of its own models."""
    if detail == "low":
        _note_low_detail()


@cache
def _note_low_detail() -> None:
    log.warning("An image's `detail` has no effect: --image-processor-kwargs sets images' sizes")


def skipped_tool(tool_type: str) -> None:
    """Notes a hosted tool, such as web search, which only the API's own provider can run."""
    tool_type = tool_type[:_MAX_NAME_LENGTH]
    if tool_type not in _skipped_tool_types and len(_skipped_tool_types) < _MAX_NOTICES:
        _skipped_tool_types.add(tool_type)
        log.warning("Tools of type %r cannot be served, so the model does not see them", tool_type)
