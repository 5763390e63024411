"""Logs the progress that a shard reports while it loads."""

import logging
from time import monotonic

from tgi_py.protocol.worker import LoadProgress

_LOG_INTERVAL_SECONDS = 10

log = logging.getLogger(__name__)


class ProgressLog:
    """A load's progress callback: logs each new phase, and a long phase's percentage."""

    def __init__(self) -> None:
        self._phase = ""
        self._logged_at = 0.0

    def __call__(self, progress: LoadProgress) -> None:
        now = monotonic()
        if progress.phase != self._phase or now - self._logged_at > _LOG_INTERVAL_SECONDS:
            percent = f" ({progress.done / progress.total:.0%})" if progress.total else ""
            text = progress.phase[:1].upper() + progress.phase[1:]
            log.info("%s%s", text, percent if progress.phase == self._phase else "")
            self._phase, self._logged_at = progress.phase, now
