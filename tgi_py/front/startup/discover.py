"""Finds a model's repository, and reads its small files and the headers of its weights."""

import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from tgi_py.errors import Fault, first_fault
from tgi_py.front.startup.faults import FaultList
from tgi_py.front.startup.gguf import read_gguf_model
from tgi_py.front.startup.model import ModelStorage
from tgi_py.front.startup.module_files import read_module_files
from tgi_py.front.startup.overrides import override_files
from tgi_py.front.text.files import OPTIONAL_FILES, TEMPLATE_FOLDER, VOCABULARIES
from tgi_py.settings import Settings
from tgi_py.specs.families.encoders import ENCODERS
from tgi_py.specs.medusa import is_medusa
from tgi_py.store.documents import plain_json, plain_text
from tgi_py.store.errors import (
    FileMissing,
    FolderNotFound,
    LinksLost,
    NoWeights,
    RevisionNotFound,
    S3WrongPrefix,
)
from tgi_py.store.files import join_names
from tgi_py.store.gguf.choose import is_gguf_model
from tgi_py.store.location import HubRepo, LocalFolder, Location, locate, locate_model
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG, CONFIG, INDEX, MODEL
from tgi_py.store.open_repo import open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.sources.mirror import Mirror
from tgi_py.store.sources.ranged_reads import gather_faults
from tgi_py.store.verify import check_tail
from tgi_py.store.weight_files import WeightIndex, find_weights
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

# Early GPTQ and AWQ checkpoints keep their quantization_config in these files.
_QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# These mean that the mirror is incomplete. Any other fault may mean that it is damaged.
_NOT_MIRRORED = (S3WrongPrefix, RevisionNotFound, LinksLost, FileMissing)


@dataclass
class Discovery:
    """The files of a model, as far as they could be found and read.

    A field that could not be learnt is None, and `faults` says why.
    """

    settings: Settings  # with a PEFT repository turned into its base model and an adapter
    repo: Repo | None = None
    weights_repo: Repo | None = None  # another one under --weights-cache-override
    adapter_repo: Repo | None = None  # the PEFT repository that was given as the model
    mirror: Mirror | None = None
    config: dict[str, Any] | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    weights: WeightIndex | None = None
    is_gguf: bool = False
    module_files: dict[str, bytes] = field(default_factory=dict)  # sentence-transformers' configs
    tables: tuple[Repo, WeightIndex] | None = None  # see `ModelStorage`
    faults: FaultList = field(default_factory=FaultList)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the checkpoint's tensors, and of those that the default adapter brings."""
        indexes = self.weights, self.tables and self.tables[1]
        return {name: shape for index in indexes if index for name, shape in index.shapes.items()}

    def storage(self) -> ModelStorage:
        """Where the model is. Raises the faults, if there are any."""
        self.faults.raise_if_any()
        assert self.repo and self.weights_repo and self.weights
        return ModelStorage(
            repo=self.repo,
            weights_repo=self.weights_repo,
            weights=self.weights,
            adapter_repo=self.adapter_repo,
            mirror=self.mirror,
            tables=self.tables,
        )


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
        await _read_repo(discovery, await _open(location, settings, exits), tag, exits)
    return discovery


async def _open(location: Location, settings: Settings, exits: AsyncExitStack) -> Repo:
    return await exits.enter_async_context(await open_repo(location, settings, settings.revision))


async def _discover_in_mirror(
    settings: Settings, mirror: Mirror, tag: str | None, exits: AsyncExitStack
) -> Discovery | None:
    """The model as the mirror has it, or None if the mirror is incomplete or damaged."""
    discovery = Discovery(settings, mirror=mirror)
    with discovery.faults.collect():
        repo = await exits.enter_async_context(await mirror.open())
        lacking = set(_small_file_names(repo)) - set(repo.listing.files)
        if lacking and not _is_gguf(repo, tag):
            raise repo.missing(*lacking)
        await _read_repo(discovery, repo, tag, exits)
    if not discovery.faults:
        return discovery
    is_incomplete = all(isinstance(fault, _NOT_MIRRORED) for fault in discovery.faults)
    mirror.lacking = discovery.repo is not None or is_incomplete
    mirror.damaged = not is_incomplete
    suffix = ", and the mirror is filled afterwards" if mirror.lacking else ""
    log.warning("The Hub is used instead of the mirror%s. %s", suffix, discovery.faults[0].problem)
    return None


def is_adapter(repo: Repo) -> bool:
    """Whether the repository is a PEFT adapter. One that also holds a full model is a model."""
    has_weights = any(name + suffix in repo for name in MODEL for suffix in ("", INDEX))
    has_adapter = CONFIG not in repo or any(name in repo for name in ADAPTER)
    return ADAPTER_CONFIG in repo and has_adapter and not (CONFIG in repo and has_weights)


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


async def read_adapter_files(repo: Repo) -> dict[str, bytes]:
    """The tokenizer's files and the chat templates of a PEFT repository. Raises `Fault`."""
    discovery = Discovery(repo.settings)
    await _look_up_small_files(repo)
    if is_adapter(repo):
        await _read_small_files(discovery, repo)
    discovery.faults.raise_if_any()
    return discovery.files


def _is_folder(settings: Settings) -> bool:
    return isinstance(locate(settings.model_id, settings.source, settings), LocalFolder)


def _small_file_names(repo: Repo) -> list[str]:
    """The small files to read, including those that a partial copy is known to lack."""
    known = {*repo.listing.files, *repo.listing.absent}
    vocabularies = [names for names in VOCABULARIES if known.issuperset(names)]
    present = [names for names in vocabularies if all(name in repo for name in names)]
    with_code = repo.settings.trust_remote_code
    return [
        *next(iter(present or vocabularies), ()),
        *(name for name in (*OPTIONAL_FILES, *_QUANTIZATION_FILES) if name in known),
        *(name for name in known if name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja")),
        *(name for name in known if with_code and name.endswith(".py")),
    ]


async def _look_up_small_files(repo: Repo) -> None:
    vocabularies = [name for names in VOCABULARIES for name in names]
    await gather_faults(map(repo.look_up, (*vocabularies, *OPTIONAL_FILES, *_QUANTIZATION_FILES)))


def _is_gguf(repo: Repo, tag: str | None) -> bool:
    """A PEFT repository that also has a GGUF file is an adapter, unless a tag asks for the file."""
    takes_other_weights = bool(repo.settings.weights_cache_override) and CONFIG in repo
    return is_gguf_model(repo.listing, tag) and bool(
        tag or not (is_adapter(repo) or takes_other_weights)
    )


async def _read_repo(
    discovery: Discovery, repo: Repo, tag: str | None, exits: AsyncExitStack
) -> None:
    discovery.repo, discovery.is_gguf = repo, _is_gguf(repo, tag)
    if discovery.is_gguf:
        discovery.config, discovery.files, weights = await read_gguf_model(repo, tag)
        discovery.weights_repo, discovery.weights = repo, weights
        await gather_faults(check_tail(repo, file) for file in weights.files)
        return
    await _look_up_small_files(repo)
    if is_adapter(repo):
        await _read_small_files(discovery, repo)
    else:
        await gather_or_cancel(
            [_read_small_files(discovery, repo), _read_weight_headers(discovery, repo, exits)]
        )
        await _read_modules(discovery, repo)


async def _read_modules(discovery: Discovery, repo: Repo) -> None:
    if discovery.config is None or not (discovery.weights and discovery.weights_repo):
        return
    is_encoder = str(discovery.config.get("model_type")) in ENCODERS
    with discovery.faults.collect():
        discovery.module_files, discovery.weights = await read_module_files(
            repo, discovery.weights_repo, discovery.weights, is_encoder
        )


async def _read_small_files(discovery: Discovery, repo: Repo) -> None:
    async def read(name: str) -> None:
        data = await repo.read(name)
        if name.endswith((".json", ".jinja", ".txt")):
            normalize = plain_json if name.endswith(".json") else plain_text
            data = normalize(data, repo.where(repo.listing.files[name]))
        discovery.files[name] = data

    names = _small_file_names(repo)
    with discovery.faults.collect():
        await gather_faults(read(name) for name in names if name in repo)
    if is_adapter(repo):
        return
    if CONFIG not in repo:
        discovery.faults.append(repo.missing(CONFIG))
    if CONFIG in discovery.files:
        with discovery.faults.collect():
            discovery.config = await _read_config(repo)
    if is_medusa(discovery.config):  # the tokenizer is the base model's
        return
    if not any(all(name in repo for name in names) for names in VOCABULARIES):
        expected = [name for name in names if any(name in each for each in VOCABULARIES)]
        any_tokenizer = (
            "a tokenizer (tokenizer.json, tokenizer.model, or vocab.json with merges.txt)"
        )
        discovery.faults.append(repo.missing(*expected or [any_tokenizer]))
    if lacking := [name for name in names if name not in repo and name != CONFIG]:
        log.warning("%s lacks %s: %s", repo.listing.title, join_names(lacking), repo.listing.remedy)


async def _read_config(repo: Repo) -> dict[str, Any]:
    """config.json, with the quantization_config that an early upload keeps beside it."""
    config = await repo.read_json(CONFIG)
    for name, method in _QUANTIZATION_FILES.items():
        if name in repo and not config.get("quantization_config"):
            config["quantization_config"] = {"quant_method": method} | await repo.read_json(name)
    return config


async def _read_weight_headers(discovery: Discovery, repo: Repo, exits: AsyncExitStack) -> None:
    """Indexes the weights: those of --weights-cache-override, if that folder has any."""
    settings = discovery.settings
    with discovery.faults.collect():
        if folder := settings.weights_cache_override:
            try:
                override = await _open(locate(folder, "local", settings), settings, exits)
                discovery.weights, repo = await find_weights(override), override
            except Fault as fault:
                if not isinstance(first_fault(fault), NoWeights | FolderNotFound):
                    raise
                log.warning("--weights-cache-override is not used. %s", fault.problem)
        discovery.weights = discovery.weights or await find_weights(repo)
        discovery.weights_repo = repo
        await gather_faults(check_tail(repo, file) for file in discovery.weights.files)
