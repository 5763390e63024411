"""Warnings about supported flags that have no effect with this command, device or model."""

from collections.abc import Container

from tgi_py.settings.flags import FLAGS, Deployment, FlagReader
from tgi_py.settings.settings import Settings

_WHY_UNREAD = {
    FlagReader.DOWNLOAD: "a download only fetches files",
    FlagReader.CONVERT: "a conversion only copies the model's tensors",
    FlagReader.SHARD: "the server's own setting holds on every host",
    FlagReader.OFFLINE: "no server is started",
}


def unread_flags(reader: FlagReader, given: Container[str]) -> list[str]:
    """A notice for each of the `given` spellings that `reader` does not read."""
    return [
        f"{name} has no effect: {_WHY_UNREAD[reader]}"
        for flag in FLAGS
        for name in flag.spellings
        if name in given and reader not in (flag.read_by or FlagReader.NONE)
    ]


def ineffective_flags(
    settings: Settings,
    *,
    gpu: bool,
    other_hosts: bool,
    adapters: bool,
    traces: bool,
    images: bool = True,
    pools: bool = True,
) -> list[str]:
    """A notice for each setting that was changed, and that the started engine cannot use."""
    deployment = Deployment(
        gpu=gpu,
        records_graphs=settings.kernels != "reference",
        other_hosts=other_hosts,
        adapters=adapters,
        preloaded_adapters=bool(settings.preloaded_adapter_ids),
        traces=traces,
        images=images,
        pools=pools,
        draft_model=bool(settings.draft_model),
    )
    defaults, notices = Settings(**settings.behaviour.defaults), []
    for flag in FLAGS:
        unmet = [
            requirement.reason
            for requirement in flag.requires
            if not requirement.is_met(deployment)
        ]
        if unmet and getattr(settings, flag.field) != getattr(defaults, flag.field):
            notices.append(f"--{flag.name} has no effect: {unmet[0]}")
    return notices
