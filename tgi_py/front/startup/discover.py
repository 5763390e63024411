"""Finds the repository that --model-id stands for: itself, its mirror, or its base model."""

import logging
from contextlib import AsyncExitStack

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.faults import FaultList
from tgi_py.front.startup.overrides import override_files
from tgi_py.front.startup.read_repo import is_adapter, open_location, read_repo, require_small_files
from tgi_py.front.text.files import VOCABULARIES
from tgi_py.settings import Settings
from tgi_py.specs.medusa import is_medusa
from tgi_py.store.errors import (
    FileMissing,
    LinksLost,
    RevisionNotFound,
    S3WrongPrefix,
)
from tgi_py.store.location import HubRepo, LocalFolder, locate, locate_model
from tgi_py.store.names import ADAPTER_CONFIG, CONFIG
from tgi_py.store.repo import Repo
from tgi_py.store.sources.mirror import Mirror

log = logging.getLogger(__name__)

# These mean that the mirror is incomplete. Any other fault may mean that it is damaged.
_NOT_MIRRORED = (S3WrongPrefix, RevisionNotFound, LinksLost, FileMissing)


async def discover(
    settings: Settings, exits: AsyncExitStack, *, is_draft: bool = False
) -> Discovery:
    """Finds the model that the settings name. `exits` closes the connections.

    It writes nothing, and collects faults instead of raising them. Medusa heads stand for their
    base model, as in TGI, unless they are wanted as the draft.
    """
    discovery = await _discover_source(settings, exits)
    if discovery.repo and not discovery.is_gguf and is_adapter(discovery.repo):
        discovery = await _discover_base_model(discovery, discovery.repo, exits)
    elif is_medusa(discovery.config) and not is_draft:
        discovery = await _discover_medusa_base(discovery, exits)
    with discovery.faults.collect():
        override_files(discovery.files, settings)
    return discovery


async def _discover_source(settings: Settings, exits: AsyncExitStack) -> Discovery:
    """Reads the repository that `settings.model_id` names, from the mirror if that has it."""
    discovery = Discovery(settings)
    with discovery.faults.collect():
        location, tag = locate_model(settings)
        if settings.s3_mirror and isinstance(location, HubRepo):
            discovery.mirror = Mirror(settings, settings.s3_mirror, location.repo_id)
            if mirrored := await _discover_in_mirror(settings, discovery.mirror, tag, exits):
                return mirrored
        elif settings.s3_mirror:
            log.warning(
                "--s3-mirror is not used: it mirrors the Hub, and %s is not there", location
            )
        await read_repo(discovery, await open_location(location, settings, exits), tag, exits)
    return discovery


async def _discover_in_mirror(
    settings: Settings, mirror: Mirror, tag: str | None, exits: AsyncExitStack
) -> Discovery | None:
    """The model as the mirror has it, or None if the mirror is incomplete or damaged."""
    discovery = Discovery(settings, mirror=mirror)
    with discovery.faults.collect():
        repo = await exits.enter_async_context(await mirror.open())
        require_small_files(repo, tag)
        await read_repo(discovery, repo, tag, exits)
    if not discovery.faults:
        return discovery
    is_incomplete = all(isinstance(fault, _NOT_MIRRORED) for fault in discovery.faults)
    mirror.lacking = discovery.repo is not None or is_incomplete
    mirror.damaged = not is_incomplete
    suffix = ", and the mirror is filled afterwards" if mirror.lacking else ""
    log.warning("The Hub is used instead of the mirror%s. %s", suffix, discovery.faults[0].problem)
    return None


async def _discover_base_model(adapter: Discovery, repo: Repo, exits: AsyncExitStack) -> Discovery:
    """Finds the base model of a PEFT repository, with settings that serve the adapter on it."""
    settings, discovery = adapter.settings, adapter
    with adapter.faults.collect():
        config = await repo.read_json(ADAPTER_CONFIG)
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not base or not isinstance(base, str) or settings.adapter_id:
            reason = (
                "--adapter-id names another" if settings.adapter_id else "it names no base model"
            )
            raise Fault(
                "adapter-as-model",
                f"{settings.model_id} is a PEFT adapter rather than a model, and {reason}",
                "pass its base model as --model-id, and the adapter as --adapter-id",
            )
        log.info("%s is a PEFT adapter; its base model is %s", settings.model_id, base)
        pin = f"@{settings.revision}" if settings.revision else ""
        base_settings = replace(
            settings,
            model_id=base,
            revision=revision if isinstance(revision, str) and revision.strip() else None,
            source="s3" if settings.source == "s3" else "hub",
            adapter_id=settings.model_id + pin,
            adapter_source="local" if _is_folder(settings) else settings.source,
        )
        discovery = await _discover_source(base_settings, exits)
        if discovery.repo and is_adapter(discovery.repo):
            discovery.faults.append(discovery.repo.missing(CONFIG))
        use_adapter_tokenizer(discovery, adapter.files)
        discovery.faults += adapter.faults
        discovery.adapter_repo = repo
    return discovery


async def _discover_medusa_base(heads: Discovery, exits: AsyncExitStack) -> Discovery:
    """Finds the base model of Medusa heads, with settings that have the heads draft for it."""
    settings, config = heads.settings, heads.config or {}
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or settings.draft_model:
        reason = "--draft-model names others" if settings.draft_model else "names no base model"
        fault = Fault(
            "draft-model-mismatch",
            f"{settings.model_id} has Medusa heads rather than a model, and {reason}",
            "pass their base model as --model-id, and the heads as --draft-model",
        )
        return Discovery(settings, faults=FaultList([fault]))
    log.info("%s has Medusa heads; their base model is %s", settings.model_id, base)
    location = locate(settings.model_id, settings.source, settings)
    heads_id = str(location) if isinstance(location, LocalFolder) else settings.model_id
    base_settings = replace(
        settings,
        model_id=base,
        revision=None,
        source="s3" if settings.source == "s3" else "hub",
        served_model_name=settings.served_model_name or (settings.model_id,),
        draft_model=None if settings.speculate == 0 else heads_id,
        draft_revision=None if settings.speculate == 0 else settings.revision,
    )
    return await _discover_source(base_settings, exits)


def use_adapter_tokenizer(discovery: Discovery, files: dict[str, bytes]) -> None:
    """Takes an adapter's tokenizer and chat template in place of the base's, if it has one."""
    if any(name in files for names in VOCABULARIES for name in names):
        from_base = {CONFIG, "generation_config.json"}
        base_files = {name: data for name, data in discovery.files.items() if name in from_base}
        discovery.files = base_files | {
            name: data for name, data in files.items() if name != CONFIG
        }


def _is_folder(settings: Settings) -> bool:
    return isinstance(locate(settings.model_id, settings.source, settings), LocalFolder)
