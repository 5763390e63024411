"""Checks, without importing transformers, that it can run a model of no built-in family."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.families.registry import model_type


def check_fallback(config: Mapping[str, Any], settings: Settings, num_shards: int = 1) -> str:
    """Returns the notice for the log, or raises the `Fault` that says what to add."""
    family = model_type(config)
    package = find_spec("transformers")
    if package is None or package.origin is None:
        raise Fault(
            "needs-transformers",
            f"A {family} model runs only through transformers, which is not installed",
            "run `pip install 'tgi-py[transformers]'`",
        )
    untrusted = config.get("auto_map") and not settings.trust_remote_code
    if untrusted and not _transformers_has(Path(package.origin).parent, family):
        raise needs_trust(family)
    if max(num_shards, settings.num_shard or 1) > 1:
        raise Fault(
            "fallback-flags",
            f"A {family} model runs through transformers, which cannot split it into shards",
            "pass --num-shard 1",
        )
    if flags := _unusable_flags(settings):
        raise Fault(
            "fallback-flags",
            f"A {family} model runs through transformers, which cannot take {', '.join(flags)}",
            "start without, or serve a model of a family that docs/models.md lists",
        )
    return (
        f"{family} is not one of the built-in families, so it runs through transformers: "
        "slower, one request after another in each step, and with no shared prefixes, "
        "speculation or adapters."
    )


def needs_trust(family: str) -> Fault:
    """The fault for a model that needs --trust-remote-code."""
    return Fault(
        "needs-trust-remote-code",
        f"This {family} model can only run the Python code in its own repository",
        "read that code, then pass --trust-remote-code, with a --revision to pin it",
    )


def _transformers_has(package: Path, family: str) -> bool:
    """Whether transformers' source names this model type.

    This is a quick check before the download; transformers itself decides when it loads.
    """
    sources = (package / "models" / "auto").glob("*.py")
    return any(f'("{family}", "' in source.read_text("utf-8") for source in sources)


def _unusable_flags(settings: Settings) -> list[str]:
    given = {
        "--quantize": settings.quantize,
        "--kv-cache-dtype": settings.kv_cache_dtype not in (None, "auto"),
        "--rope-scaling": settings.rope_scaling,
        "--rope-factor": settings.rope_factor,
        "--adapter-id": settings.adapter_id,
        "--lora-adapters": settings.lora_adapters,
        "--preloaded-adapter-ids": settings.preloaded_adapter_ids,
    }
    return [flag for flag, value in given.items() if value]
