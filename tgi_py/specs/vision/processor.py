"""The image processor's config, as the model's own files give it."""

import json
from collections.abc import Mapping
from typing import Any

from tgi_py.errors import Fault

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def image_processor_config(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The processor's keys, overlaid with its image processor's. Empty if it has none.

    transformers 5 nests the latter in processor_config.json, and prefers that to the older file.
    """
    separate, processor = (_read_object(files, name) for name in PROCESSOR_FILES)
    nested = processor.get("image_processor")
    own = nested if isinstance(nested, dict) else separate
    return processor | own if own else {}


def _read_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        values = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise Fault(
            "bad-config", f"{name} is not a JSON object", "take it from the model's original upload"
        )
    return values
