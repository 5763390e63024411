"""Finds flags that contradict each other."""

from collections.abc import Iterator, Mapping
from typing import Any

from tgi_py.errors import Fault

# (smaller field, larger field, minimum difference)
_ORDERED = (
    ("max_input_tokens", "max_total_tokens", 1),
    ("max_input_tokens", "max_batch_total_tokens", 1),
    ("max_total_tokens", "max_batch_total_tokens", 0),
    ("num_shard", "world_size", 0),
)


def find_conflicts(values: Mapping[str, Any]) -> list[Fault]:
    """A fault for each contradiction. `values` has the given flags' values, by field name."""
    return [Fault("flags-conflict", problem, remedy) for problem, remedy in _conflicts(values)]


def _conflicts(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def as_flag(field: str) -> str:
        return f"--{field.replace('_', '-')} {str(values[field]).lower()}"

    for small, large, gap in _ORDERED:
        if small in values and large in values and values[small] + gap > values[large]:
            relation = "is not less than" if gap else "is more than"
            yield (
                f"{as_flag(small)} {relation} {as_flag(large)}",
                "lower the first or raise the second",
            )
    shards = next((field for field in ("world_size", "num_shard") if field in values), None)
    if "sharded" in values and shards and values["sharded"] != (values[shards] > 1):
        yield f"{as_flag('sharded')} contradicts {as_flag(shards)}", "leave --sharded out"
    cache = values.get("kv_cache_dtype", "fp8")
    if values.get("quantize") == "fp8-kv" and not cache.startswith("fp8"):
        yield f"{as_flag('quantize')} contradicts {as_flag('kv_cache_dtype')}", "give only one"
    if values.get("draft_model") and values.get("speculate") == 0:
        yield "--draft-model contradicts --speculate 0", "give only one"
    adapters = {entry.partition("=")[0] for entry in values.get("lora_adapters", ())}
    for name in sorted(adapters.intersection(values.get("served_model_name", ()))):
        yield f"--served-model-name and --lora-adapters both have the name {name}", "rename one"
    if "admin_key" in values and values["admin_key"] == values.get("api_key"):
        yield "--admin-key is the same as --api-key", "choose one that callers lack"
