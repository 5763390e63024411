"""Where this package keeps the files that it can make again."""

import os
from pathlib import Path


def cache_home() -> Path:
    """The parent of compiled kernels and packed weights. It is relative if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tgi-py")
