"""Flags that work, but not with this command, device or model. Each gets a notice."""

from collections.abc import Iterable, Mapping
from typing import Any

from tgi_py.cli.flags import COMPUTE, FLAGS, LIMITS, LORAX_DEFAULTS, SERVING, SHARDS, Flag
from tgi_py.settings import Settings

_EVERYWHERE = {"huggingface-hub-cache", "json-output", "log-level", "env"}
_OF_A_CONVERSION = {"model-id", "revision", "source", "no-cache"}
_OF_EACH_HOST = {
    *("weights-cache-override", "device", "num-shard", "sharded", "graceful-termination-timeout"),
    *("rank", "master-addr", "master-port", "shard-secret", "shard-timeout"),
    *("otlp-endpoint", "otlp-service-name"),
}
_UNREAD: dict[str, tuple[Iterable[Flag], str]] = {
    "download": ((*COMPUTE, *SHARDS, *LIMITS, *SERVING), "a download only fetches files"),
    "convert": (
        [flag for flag in FLAGS if flag.name not in _EVERYWHERE | _OF_A_CONVERSION],
        "a conversion only copies the model's tensors",
    ),
    "shard": (
        [flag for flag in FLAGS if flag.name not in _EVERYWHERE | _OF_EACH_HOST],
        "the server's own setting holds on every host",
    ),
}


def idle_in_command(command: str, words: Mapping[str, Any]) -> list[str]:
    """Variables are passed over, since all commands share one environment."""
    flags, why = _UNREAD[command]
    typed = (name for flag in flags for name in flag.spellings if words.get(name))
    return [f"{name} has no effect: {why}" for name in typed]


def idle_in_server(
    settings: Settings, *, device: str, other_hosts: bool, adapters: bool, traces: bool
) -> list[str]:
    """The keywords say what the server turned out to have."""
    idle: dict[str, str] = {}

    def note(why: str, *fields: str) -> None:
        idle.update(dict.fromkeys(fields, why))

    if settings.kernels == "reference":
        note("the reference kernels record no graphs", "cuda_graphs")
    if device == "cpu":
        note("the model runs on the CPU", "cuda_graphs", "cuda_memory_fraction")
    note("the host that runs the server always comes first", "rank")
    if not other_hosts:
        why = "other hosts join only if --world-size is above the shards on this one"
        note(why, "world_size", "master_addr", "master_port", "shard_secret")
    if not settings.preloaded_adapter_ids:
        note("there are no --preloaded-adapter-ids", "preloaded_adapter_source")
    if not adapters:
        why = "a merged model, or one that runs through transformers, takes no adapters"
        note(why, "allow_adapters_from", "default_adapter_source", "max_adapter_rank")
        note(why, "max_active_adapters", "adapter_memory_fraction")
    if not traces:
        note("no collector is named, or an OTEL_* variable turns tracing off", "otlp_service_name")
        note("an OTEL_* variable turns tracing off", "otlp_endpoint")

    defaults = Settings(**LORAX_DEFAULTS) if settings.mode == "lorax" else Settings()
    return [
        f"--{field.replace('_', '-')} has no effect: {why}"
        for field, why in idle.items()
        if getattr(settings, field) != getattr(defaults, field)
    ]
