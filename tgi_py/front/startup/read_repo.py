"""Reads one repository's small files, and the headers of its weights."""

import logging
from contextlib import AsyncExitStack
from typing import Any

from tgi_py.errors import Fault, first_fault
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.gguf import read_gguf_model
from tgi_py.front.startup.module_files import read_module_files
from tgi_py.front.text.files import OPTIONAL_FILES, TEMPLATE_FOLDER, VOCABULARIES
from tgi_py.settings import Settings
from tgi_py.specs.families.encoders import ENCODERS
from tgi_py.specs.medusa import is_medusa
from tgi_py.store.documents import plain_json, plain_text
from tgi_py.store.errors import (
    FolderNotFound,
    NoWeights,
)
from tgi_py.store.files import join_names
from tgi_py.store.gather import gather_faults
from tgi_py.store.gguf.choose import is_gguf_model
from tgi_py.store.location import Location, locate
from tgi_py.store.names import ADAPTER, ADAPTER_CONFIG, CONFIG, INDEX, MODEL
from tgi_py.store.open_repo import open_repo
from tgi_py.store.repo import Repo
from tgi_py.store.verify import check_tail
from tgi_py.store.weight_files import find_weights
from tgi_py.system.tasks import gather_or_cancel

log = logging.getLogger(__name__)

# Early GPTQ and AWQ checkpoints keep their quantization_config in these files.
_QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


async def open_location(location: Location, settings: Settings, exits: AsyncExitStack) -> Repo:
    """Opens a repository at --revision, until `exits` closes it."""
    return await exits.enter_async_context(await open_repo(location, settings, settings.revision))


async def read_repo(
    discovery: Discovery, repo: Repo, tag: str | None, exits: AsyncExitStack
) -> None:
    """Fills in `discovery` from the repository. `tag` chooses among GGUF files."""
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


async def read_adapter_files(repo: Repo) -> dict[str, bytes]:
    """The tokenizer's files and the chat templates of a PEFT repository. Raises `Fault`."""
    discovery = Discovery(repo.settings)
    await _look_up_small_files(repo)
    if is_adapter(repo):
        await _read_small_files(discovery, repo)
    discovery.faults.raise_if_any()
    return discovery.files


def is_adapter(repo: Repo) -> bool:
    """Whether the repository is a PEFT adapter. One that also holds a full model is a model."""
    has_weights = any(name + suffix in repo for name in MODEL for suffix in ("", INDEX))
    has_adapter = CONFIG not in repo or any(name in repo for name in ADAPTER)
    return ADAPTER_CONFIG in repo and has_adapter and not (CONFIG in repo and has_weights)


def require_small_files(repo: Repo, tag: str | None) -> None:
    """Raises `Fault` if a partial copy lacks any, even an optional one."""
    lacking = set(_small_file_names(repo)) - set(repo.listing.files)
    if lacking and not _is_gguf(repo, tag):
        raise repo.missing(*lacking)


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
                override = await open_location(locate(folder, "local", settings), settings, exits)
                discovery.weights, repo = await find_weights(override), override
            except Fault as fault:
                if not isinstance(first_fault(fault), NoWeights | FolderNotFound):
                    raise
                log.warning("--weights-cache-override is not used. %s", fault.problem)
        discovery.weights = discovery.weights or await find_weights(repo)
        discovery.weights_repo = repo
        await gather_faults(check_tail(repo, file) for file in discovery.weights.files)
