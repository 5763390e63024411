"""Where the cache is, and whether it is offline, from the flags and Hugging Face's variables."""

import os
from pathlib import Path

from tgi_py.settings import Settings


def is_on(variable: str) -> bool:
    """Whether an environment variable is set to a true value, as huggingface_hub reads them."""
    return os.environ.get(variable, "").strip().upper() in ("1", "ON", "YES", "TRUE")


def is_offline() -> bool:
    return is_on("HF_HUB_OFFLINE") or is_on("TRANSFORMERS_OFFLINE")


def configured_roots(settings: Settings) -> list[Path]:
    names = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
    roots = [settings.huggingface_hub_cache, *map(os.environ.get, names)]
    if os.environ.get("HF_HOME") or not any(roots):
        home = os.environ.get("HF_HOME") or _default_home()
        # TGI's images set HF_HOME=/data, and their older releases kept models in /data itself.
        roots += [f"{home}/hub", home]
    return [_absolute(root) for root in roots if root]


def _default_home() -> str:
    return f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)))


def cache_roots(settings: Settings) -> list[Path]:
    """The cache folders. All are read, and the first is written.

    If the configured one is read-only, the user's default cache goes first.
    """
    roots, fallback = configured_roots(settings), _absolute(f"{_default_home()}/hub")
    if not os.access(nearest_existing(roots[0]), os.W_OK) and os.access(
        nearest_existing(fallback), os.W_OK
    ):
        roots.insert(0, fallback)
    return list(dict.fromkeys(roots))
