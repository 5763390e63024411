"""The log: one line an event, plain or JSON, on standard error.

Modules log through `logging.getLogger(__name__)`. `extra={"fields": {...}}` adds named values.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from tgi_py.settings import Settings
from tgi_py.settings.values import LOG_LEVELS
from tgi_py.telemetry import tracing

_SECRET_VARIABLE = re.compile(r"(_TOKEN|_SECRET|SECRET_ACCESS_KEY|API_KEY|ADMIN_KEY)$")
_SHORTEST_SECRET = 6  # masking a shorter one would garble ordinary words, and so give it away
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def configure(settings: Settings, process: str = "front") -> None:
    """May be called again, as by a shard once it knows its settings."""
    level = LOG_LEVELS[settings.log_level]
    # Libraries log headers and signed addresses below this level.
    logging.basicConfig(
        handlers=[_handler(settings, process)], level=max(level, logging.WARNING), force=True
    )
    logging.getLogger("tgi_py").setLevel(level)
    logging.captureWarnings(True)


def configure_package(settings: Settings) -> None:
    """For the library: prints this package's log, and leaves the application's logging alone."""
    logger = logging.getLogger("tgi_py")
    logger.handlers, logger.propagate = [_handler(settings, "front")], False
    logger.setLevel(LOG_LEVELS[settings.log_level])


def _handler(settings: Settings, process: str) -> logging.Handler:
    from_variables = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    secrets = [settings.api_key, settings.admin_key, settings.shard_secret, *from_variables]
    handler = _StandardError()
    handler.setFormatter((_Json if settings.json_output else _Plain)(process, secrets))
    return handler


class _StandardError(logging.StreamHandler):
    """Looks the stream up each time, since a progress bar swaps it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


class _Masking(logging.Formatter):
    def __init__(self, process: str, secrets: Iterable[str | None]) -> None:
        super().__init__()
        self.process = process
        self._secrets = [secret for secret in secrets if len(secret or "") >= _SHORTEST_SECRET]

    def mask(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text

    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        given: dict[str, Any] = getattr(record, "fields", {})
        return {
            key: value if isinstance(value, int | float) else self.mask(str(value))
            for key, value in given.items()
            if value is not None
        }

    def traceback(self, record: logging.LogRecord) -> str:
        return self.mask(self.formatException(record.exc_info)) if record.exc_info else ""


class _Plain(_Masking):
    def format(self, record: logging.LogRecord) -> str:
        source = "" if self.process == "front" else f"[{self.process}] "
        values = "".join(f" {key}={value}" for key, value in self.fields(record).items())
        message = self.mask(record.getMessage()) + values
        lines = [f"{_timestamp(record)} {_level(record):5} {source}{message}"]
        lines += [f"    {line}" for line in self.traceback(record).splitlines()]
        # A caller's text can then neither forge a line nor drive the terminal.
        return "\n".join(_CONTROL.sub(lambda found: repr(found[0])[1:-1], line) for line in lines)


class _Json(_Masking):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "timestamp": _timestamp(record),
            "level": _level(record),
            "message": self.mask(record.getMessage()),
            "target": record.name,
            "process": self.process,
            **self.fields(record),
        }
        if traceparent := tracing.current().traceparent:
            _, event["trace_id"], event["span_id"], _ = traceparent.split("-")
        if traceback := self.traceback(record):
            event["traceback"] = traceback
        return json.dumps(event)


def _timestamp(record: logging.LogRecord) -> str:
    return f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"


def _level(record: logging.LogRecord) -> str:
    return {"WARNING": "WARN", "CRITICAL": "ERROR"}.get(record.levelname, record.levelname)
