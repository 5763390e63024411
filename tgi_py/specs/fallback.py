"""Checks, without importing transformers, that it can run a model of no built-in family."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.families.registry import model_type
from tgi_py.specs.task import model_class, not_generative


def check_fallback(config: Mapping[str, Any], settings: Settings, num_shards: int = 1) -> str:
    """Returns the notice for the log, or raises the `Fault` that says what to add."""
    family = model_type(config)
    package = find_spec("transformers")
    if package is None or package.origin is None:
        raise Fault(
            "needs-transformers",
            f"A {family} model runs only through transformers, which is not installed",
            "run `pip install 'transformers>=5.5'`",
        )
    untrusted = config.get("auto_map") and not settings.trust_remote_code
    if untrusted and not _transformers_has(Path(package.origin).parent, family):
        raise needs_trust(family)
    _check_generates(config, settings, Path(package.origin).parent)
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
    reason = f"{family} is not one of the built-in families, so it"
    if settings.model_impl == "transformers":
        reason = f"As --model-impl asks, this {family} model"
    return (
        f"{reason} runs through transformers: "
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


@cache
def _auto_classes_source(package: Path) -> str:
    try:
        return (package / "models" / "auto" / "modeling_auto.py").read_text("utf-8")
    except OSError:
        return ""


def auto_model_types(package: Path, task: str) -> set[str]:
    """The model types of one of transformers' `AutoModelFor…` classes, such as "CAUSAL_LM".

    They are read from its source. The set is empty if that is laid out in an unknown way.
    """
    source = _auto_classes_source(package)
    table = re.search(
        rf"^MODEL_FOR_{task}_MAPPING_NAMES = .*?^\)", source, re.MULTILINE | re.DOTALL
    )
    return set(re.findall(r'\(\s*"([\w-]+)",\s*"', table[0])) if table else set()


def _check_generates(config: Mapping[str, Any], settings: Settings, package: Path) -> None:
    """Raises `Fault` if transformers has no class that generates text from this checkpoint."""
    family, name, own_code = model_type(config), model_class(config), config.get("auto_map")
    classes = own_code if settings.trust_remote_code and isinstance(own_code, Mapping) else ()
    if "AutoModelForCausalLM" in classes or "AutoModelForSeq2SeqLM" in classes:
        return
    causal, seq2seq, masked = (
        auto_model_types(package, task)
        for task in ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")
    )
    if not (causal and seq2seq):
        return  # loading it will tell
    # BERT and its kin have a causal class too, for the few that were trained as decoders.
    is_decoder = config.get("is_decoder") or config.get("causal") or family in seq2seq
    if (family in masked and not is_decoder) or name.endswith("EncoderModel"):
        raise not_generative(config, "an encoder of no built-in family")
    if family in (seq2seq if config.get("is_encoder_decoder") else causal | seq2seq):
        return
    if family in ("idefics", "idefics2"):  # they load whole, as image-to-text models
        return
    if "vision_config" in config:
        raise not_generative(config, "a vision model whose text part cannot be run alone")
    if own_code or _transformers_has(package, family):
        raise not_generative(config, "a model that transformers has no text-generation class for")
    raise Fault(
        "fallback-failed",
        f"{family} is neither a built-in family nor known to the installed transformers",
        "run `pip install --upgrade transformers`, or check model_type in config.json",
    )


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
