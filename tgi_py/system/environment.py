"""What `--env` logs: the facts that a bug report needs."""

import logging
import platform
from importlib.metadata import distributions

from tgi_py import __version__
from tgi_py.system.devices import find_gpus
from tgi_py.system.memory import available_memory, usable_cores

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "triton", "numba", "tokenizers", "huggingface_hub", "transformers")


def log_environment() -> None:
    log.info(
        "tgi-py %s on Python %s, %s", __version__, platform.python_version(), platform.platform()
    )
    versions = [
        f"{name} {package.version}" for name in _LIBRARIES for package in distributions(name=name)
    ]
    log.info("Libraries: %s", ", ".join(versions))
    log.info("CPU: %d usable cores, %.1f GiB available", usable_cores(), available_memory() / 2**30)
    gpus, obstacle = find_gpus()
    for index, gpu in enumerate(gpus):
        log.info("GPU %d: %s, %.1f GiB", index, gpu.name, gpu.memory / 2**30)
    if obstacle:
        log.info("%s", obstacle.problem)
