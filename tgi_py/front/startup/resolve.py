"""Finds a model's files and reads the small ones and the headers, gathering every fault."""

import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.front.text.files import OPTIONAL_FILES, TEMPLATE_FOLDER, VOCABULARIES
from tgi_py.settings import Settings
from tgi_py.store.documents import parse_json, plain_json, plain_text
from tgi_py.store.files import join_names
from tgi_py.store.location import HubRepo, LocalFolder, Location, locate
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG, CONFIG, INDEX, MODEL
from tgi_py.store.open_repo import open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.sources.disk import unreadable
from tgi_py.store.sources.mirror import Mirror
from tgi_py.store.sources.ranged_reads import each_fault, gather_faults
from tgi_py.store.verify import check_tail
from tgi_py.store.weight_files import WeightIndex, find_weights
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

# Where GPTQ and AWQ checkpoints said how they were made, before config.json did.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MIRROR_LACKS = {"s3-wrong-prefix", "revision-not-found", "links-lost", "file-missing"}


@dataclass
class Resolution:
    """What could not be learnt is None, and `faults` says why."""

    settings: Settings  # with a PEFT repository turned into its base model and an adapter
    repo: Repo | None = None
    weights_repo: Repo | None = None  # another one under --weights-cache-override
    adapter_repo: Repo | None = None  # the PEFT repository that was given as the model
    mirror: Mirror | None = None
    config: dict[str, Any] | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    weights: WeightIndex | None = None
    faults: list[Fault] = field(default_factory=list)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            known = set(map(str, self.faults))
            self.faults += [each for each in each_fault(fault) if str(each) not in known]


async def resolve_model(settings: Settings, exits: AsyncExitStack) -> Resolution:
    """Writes nothing and raises no `Fault`. `exits` closes the connections."""
    found = await _survey_any(settings, exits)
    if found.repo and is_adapter(found.repo):
        found = await _survey_base(found, found.repo, exits)
    if settings.tokenizer_config_path:
        with found.gathering():
            path = Path(settings.tokenizer_config_path).expanduser()
            _override_tokenizer_config(found.files, path)
    return found


async def _survey_any(settings: Settings, exits: AsyncExitStack) -> Resolution:
    found = Resolution(settings)
    with found.gathering():
        location = locate(settings.model_id, settings.source, settings)
        if settings.s3_mirror and isinstance(location, HubRepo):
            found.mirror = Mirror(settings, settings.s3_mirror, location.repo_id)
            if mirrored := await _survey_mirror(settings, found.mirror, exits):
                return mirrored
        elif settings.s3_mirror:
            log.warning(
                "--s3-mirror is not used: it mirrors the Hub, and %s is not there", location
            )
        await _read(found, await _open(location, settings, exits), exits)
    return found


async def _open(location: Location, settings: Settings, exits: AsyncExitStack) -> Repo:
    return await exits.enter_async_context(await open_repo(location, settings, settings.revision))


async def _survey_mirror(
    settings: Settings, mirror: Mirror, exits: AsyncExitStack
) -> Resolution | None:
    """None unless the mirror holds all that the Hub would give."""
    found = Resolution(settings, mirror=mirror)
    with found.gathering():
        repo = await exits.enter_async_context(await mirror.open())
        if lacking := set(_small_names(repo)) - set(repo.listing.files):
            raise repo.missing(*lacking)
        await _read(found, repo, exits)
    if not found.faults:
        return found
    codes = {fault.code for fault in found.faults}
    mirror.lacking = found.repo is not None or codes <= _MIRROR_LACKS
    mirror.damaged = not codes <= _MIRROR_LACKS
    then = ", and the mirror is filled afterwards" if mirror.lacking else ""
    log.warning("The Hub is used instead of the mirror%s. %s", then, found.faults[0].problem)
    return None


def is_adapter(repo: Repo) -> bool:
    whole = CONFIG in repo and any(name + end in repo for name in MODEL for end in ("", INDEX))
    adapted = CONFIG not in repo or any(name in repo for name in ADAPTER)
    return ADAPTER_CONFIG in repo and adapted and not whole


async def _survey_base(adapter: Resolution, repo: Repo, exits: AsyncExitStack) -> Resolution:
    settings, found = adapter.settings, adapter
    with adapter.gathering():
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
        found = await _survey_any(base_settings, exits)
        if found.repo and is_adapter(found.repo):
            found.faults.append(found.repo.missing(CONFIG))
        # A fine-tune often brings its own chat template and special tokens.
        if any(name in adapter.files for names in VOCABULARIES for name in names):
            kept = {CONFIG, "generation_config.json"}
            found.files = {n: data for n, data in found.files.items() if n in kept} | {
                name: data for name, data in adapter.files.items() if name != CONFIG
            }
        found.faults += adapter.faults
        found.adapter_repo = repo
    return found


def _is_folder(settings: Settings) -> bool:
    return isinstance(locate(settings.model_id, settings.source, settings), LocalFolder)


def _small_names(repo: Repo) -> list[str]:
    """The small files that are wanted, of those that the repository has or should have."""
    known = {*repo.listing.files, *repo.listing.absent}
    whole = [names for names in VOCABULARIES if known.issuperset(names)]
    present = [names for names in whole if all(name in repo for name in names)]
    code = repo.settings.trust_remote_code
    return [
        *next(iter(present or whole), ()),
        *(name for name in (*OPTIONAL_FILES, *_QUANTIZATION_FILES) if name in known),
        *(name for name in known if name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja")),
        *(name for name in known if code and name.endswith(".py")),
    ]


async def _read(found: Resolution, repo: Repo, exits: AsyncExitStack) -> None:
    found.repo = repo
    vocabularies = [name for names in VOCABULARIES for name in names]
    await gather_faults(map(repo.look_up, (*vocabularies, *OPTIONAL_FILES, *_QUANTIZATION_FILES)))
    if is_adapter(repo):
        await _read_small(found, repo)
    else:
        await gather_or_cancel([_read_small(found, repo), _read_weights(found, repo, exits)])


async def _read_small(found: Resolution, repo: Repo) -> None:
    async def read(name: str) -> None:
        data = await repo.read(name)
        if name.endswith((".json", ".jinja", ".txt")):
            plain = plain_json if name.endswith(".json") else plain_text
            data = plain(data, repo.where(repo.listing.files[name]))
        found.files[name] = data

    names = _small_names(repo)
    with found.gathering():
        await gather_faults(read(name) for name in names if name in repo)
    if is_adapter(repo):
        return
    if CONFIG not in repo:
        found.faults.append(repo.missing(CONFIG))
    if not any(all(name in repo for name in names) for names in VOCABULARIES):
        listed = [name for name in names if any(name in each for each in VOCABULARIES)]
        wanted = "a tokenizer (tokenizer.json, tokenizer.model, or vocab.json with merges.txt)"
        found.faults.append(repo.missing(*listed or [wanted]))
    if lacking := [name for name in names if name not in repo and name != CONFIG]:
        log.warning("%s lacks %s: %s", repo.listing.title, join_names(lacking), repo.listing.remedy)
    if CONFIG in found.files:
        with found.gathering():
            found.config = await _read_config(repo)


async def _read_config(repo: Repo) -> dict[str, Any]:
    config = await repo.read_json(CONFIG)
    for name, method in _QUANTIZATION_FILES.items():
        if name in repo and not config.get("quantization_config"):
            config["quantization_config"] = {"quant_method": method} | await repo.read_json(name)
    return config


async def _read_weights(found: Resolution, repo: Repo, exits: AsyncExitStack) -> None:
    settings = found.settings
    with found.gathering():
        if folder := settings.weights_cache_override:
            try:
                override = await _open(locate(folder, "local", settings), settings, exits)
                found.weights, repo = await find_weights(override), override
            except Fault as fault:
                if fault.code not in ("no-weights", "folder-not-found"):
                    raise
                log.warning("--weights-cache-override is not used. %s", fault.problem)
        found.weights = found.weights or await find_weights(repo)
        found.weights_repo = repo
        await gather_faults(check_tail(repo, file) for file in found.weights.files)


def _override_tokenizer_config(files: dict[str, bytes], path: Path) -> None:
    try:
        data = plain_json(path.read_bytes(), str(path))
    except OSError as error:
        raise unreadable(path, error) from None
    files["tokenizer_config.json"] = data
    # These would win over the template that the operator has just given.
    if "chat_template" in parse_json(data, str(path)):
        for name in [name for name in files if "chat_template" in name]:
            del files[name]
