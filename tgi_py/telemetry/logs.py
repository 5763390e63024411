"""Logging set-up: one line for each event, plain or JSON, on standard error.

Modules log through `logging.getLogger(__name__)`. `extra={"fields": {...}}` adds named values.
"""

import atexit
import json
import logging
import os
import re
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from tgi_py.settings import Settings
from tgi_py.settings.values import LOG_LEVELS
from tgi_py.telemetry import tracing
from tgi_py.telemetry.log_writer import LogWriter

_SECRET_VARIABLE = re.compile(r"(_TOKEN|_SECRET|SECRET_ACCESS_KEY|API_KEY|ADMIN_KEY)$")
_MIN_SECRET_LENGTH = 6  # masking a shorter one would hit ordinary words, and so reveal it
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_EXIT_FLUSH_SECONDS = 2.0
# A line for a file is waited for, so that a crash loses none. A disk that stalls costs this once.
_FILE_WAIT_SECONDS = 0.1

_writer: LogWriter | None = None
_num_dropped_by_shards = 0


def configure(settings: Settings, process: str = "front") -> None:
    """Sets up the root logger. It may be called again, as a shard does once it has settings."""
    level = LOG_LEVELS[settings.log_level]
    # Other libraries stay at WARNING or above: below it they log headers and signed URLs.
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


def never_block() -> None:
    """From now on, drops lines rather than wait for a pipe's reader or a stalled disk."""
    global _writer
    with suppress(OSError):
        if not _writer:
            is_file = stat.S_ISREG(os.fstat(2).st_mode)
            _writer = LogWriter(2, _describe_gap, _FILE_WAIT_SECONDS if is_file else 0)
            atexit.register(_writer.flush, _EXIT_FLUSH_SECONDS)


def count_dropped(num_lines: int) -> None:
    """Adds the lines that a shard has dropped to those of this process."""
    global _num_dropped_by_shards
    _num_dropped_by_shards += num_lines


def take_num_dropped() -> int:
    """The lines dropped since the last call."""
    global _num_dropped_by_shards
    num_lines, _num_dropped_by_shards = _num_dropped_by_shards, 0
    return num_lines + (_writer.take_num_dropped() if _writer else 0)


def _describe_gap(num_lines: int) -> str:
    message = "%d log lines were dropped here, since standard error was blocked"
    record = logging.LogRecord(__name__, logging.WARNING, "", 0, message, (num_lines,), None)
    return logging.root.handlers[0].format(record)


def _handler(settings: Settings, process: str) -> logging.Handler:
    env_secrets = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    secrets = [settings.api_key, settings.admin_key, settings.shard_secret, *env_secrets]
    handler = _StderrHandler()
    handler.setFormatter(
        (_JsonFormatter if settings.json_output else _PlainFormatter)(process, secrets)
    )
    return handler


class _StderrHandler(logging.StreamHandler):
    """A handler that writes to whatever `sys.stderr` is at the time, through `_writer` if set.

    A progress bar replaces that stream, to keep log lines above itself.
    """

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        if not (_writer and self.stream is sys.__stderr__):
            super().emit(record)
            return
        try:
            _writer.write(self.format(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        if not _writer:
            super().flush()


class _MaskingFormatter(logging.Formatter):
    """The base of both formatters: it replaces secrets in any text with `***`."""

    def __init__(self, process: str, secrets: Iterable[str | None]) -> None:
        super().__init__()
        self.process = process
        self._secrets = [secret for secret in secrets if len(secret or "") >= _MIN_SECRET_LENGTH]

    def mask(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text

    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        fields: dict[str, Any] = getattr(record, "fields", {})
        return {
            key: value if isinstance(value, int | float) else self.mask(str(value))
            for key, value in fields.items()
            if value is not None
        }

    def traceback(self, record: logging.LogRecord) -> str:
        return self.mask(self.formatException(record.exc_info)) if record.exc_info else ""


class _PlainFormatter(_MaskingFormatter):
    """Formats a record as a line of text, with any traceback indented below it."""

    def format(self, record: logging.LogRecord) -> str:
        source = "" if self.process == "front" else f"[{self.process}] "
        values = "".join(f" {key}={value}" for key, value in self.fields(record).items())
        message = self.mask(record.getMessage()) + values
        lines = [f"{_timestamp(record)} {_level(record):5} {source}{message}"]
        lines += [f"    {line}" for line in self.traceback(record).splitlines()]
        # Control characters are escaped, so that a client's text can neither forge a log line
        # nor send commands to the terminal.
        return "\n".join(
            _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], line) for line in lines
        )


class _JsonFormatter(_MaskingFormatter):
    """Formats a record as one JSON object, with the ids of the current trace and span."""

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
