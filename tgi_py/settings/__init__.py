"""The operator's settings: their flags, their validation, and what each `--mode` changes."""

from tgi_py.settings.settings import DEFAULT_MODEL, Settings

__all__ = ["DEFAULT_MODEL", "Settings"]
