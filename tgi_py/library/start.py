"""Starts the engine behind an `LLM` or an `AsyncLLM`."""

import logging
import os
import weakref
from collections.abc import Mapping

from tgi_py.errors import Fault
from tgi_py.library.engine_thread import EngineThread
from tgi_py.library.flags import read_keywords
from tgi_py.system.environment import log_environment
from tgi_py.telemetry import logs

log = logging.getLogger(__name__)

_LOG_FLAGS = ("log_level", "json_output", "env")


def start_engine(
    owner: object, model: str | os.PathLike[str] | None, flags: Mapping[str, object]
) -> EngineThread:
    """The engine stops at the latest when `owner` is collected, or when Python exits."""
    if model is not None:
        if "model_id" in flags:
            raise Fault("flags-conflict", "model and model_id are one setting", "give only one")
        flags = {**flags, "model_id": model}
    if flags.get("env"):
        flags = {"log_level": "info", **flags}
    configuration = read_keywords(flags)
    if any(flags.get(name) for name in _LOG_FLAGS):
        logs.configure_package(configuration.settings)
    for notice in configuration.notices:
        log.warning("%s", notice)
    if configuration.show_environment:
        log_environment()
    engine = EngineThread(configuration.settings)
    weakref.finalize(owner, engine.close)
    return engine
