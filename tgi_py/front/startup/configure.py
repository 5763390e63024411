"""Builds `Settings` from parsed flag values, for both the command line and the library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tgi_py.errors import Fault, Faults
from tgi_py.settings import Settings
from tgi_py.settings.conflicts import find_conflicts
from tgi_py.settings.modes import MODES
from tgi_py.system.devices import find_gpus


@dataclass(frozen=True, slots=True)
class Configuration:
    """The settings, plus the results of parsing that are not settings."""

    settings: Settings
    notices: list[str]  # to log as warnings
    download_only: bool
    show_environment: bool


def configure(
    given: Mapping[str, Any], faults: Sequence[Fault] = (), notices: Sequence[str] = ()
) -> Configuration:
    """Applies the mode's defaults, and translates flags that are shorthand for other settings.

    `faults` and `notices` come from parsing. All faults are raised together, as `Faults`.
    """
    values, notices = dict(given), list(notices)
    if faults := [*faults, *find_conflicts(values), *_check_sharded(values)]:
        raise Faults(faults)
    if values.get("quantize") == "fp8-kv":
        del values["quantize"]
        values.setdefault("kv_cache_dtype", "fp8_e4m3fn")
        notices.append("--quantize fp8-kv rounds the KV cache alone; --quantize fp8 rounds weights")
    if values.pop("sharded", None) is False:
        values["num_shard"] = 1
    if "payload_limit" in values:
        values.setdefault("image_payload_limit", values["payload_limit"])
    download_only, show = values.pop("download_only", False), values.pop("env", False)
    settings = Settings(**{**MODES[values["mode"]].defaults, **values})
    return Configuration(settings, notices, download_only, show)


def _check_sharded(values: Mapping[str, Any]) -> list[Fault]:
    """`--sharded true` with no count means one shard for each GPU."""
    if not values.get("sharded") or "world_size" in values or "num_shard" in values:
        return []
    if values.get("device") != "cpu" and len(find_gpus().gpus) > 1:
        return []
    problem = "--sharded true finds fewer than two GPUs"
    return [Fault("flags-conflict", problem, "give --num-shard instead")]
