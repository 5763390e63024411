"""Finds the files of a model's sentence-transformers modules: their configs and their weights."""

import logging

from tgi_py.specs.sentence_transformers import (
    MODEL_CONFIG,
    MODULES,
    TRANSFORMER_CONFIGS,
    read_modules,
)
from tgi_py.specs.task import has_lm_head
from tgi_py.store.documents import plain_text
from tgi_py.store.errors import FileMissing
from tgi_py.store.gather import gather_faults
from tgi_py.store.repo import Repo
from tgi_py.store.weight_files import WeightIndex, find_module_weights

log = logging.getLogger(__name__)


async def read_module_files(
    repo: Repo, weights_repo: Repo, weights: WeightIndex, is_encoder: bool
) -> tuple[dict[str, bytes], WeightIndex]:
    """The modules' configs by name, and `weights` with their tensors, under their folders' names.

    Raises `Fault`, unless the model can still generate text without them.
    """
    if repo.listing.pipeline_tag == "text-generation" and not is_encoder:
        return {}, weights
    try:
        return await _read(repo, weights_repo, weights)
    except FileMissing as fault:
        if is_encoder or not has_lm_head(weights.tensors):
            raise
        log.warning("%s, so it only generates text", fault.problem)
        return {}, weights


async def _read(
    repo: Repo, weights_repo: Repo, weights: WeightIndex
) -> tuple[dict[str, bytes], WeightIndex]:
    files: dict[str, bytes] = {}

    async def read(name: str, required: bool) -> None:
        if file := await repo.look_up(name):
            files[name] = plain_text(await repo.read(name), repo.where(file))
        elif required or name in repo.listing.absent:
            raise repo.missing(name)

    await read(MODULES, required=False)
    if not (modules := read_modules(files)):
        return {}, weights
    for name in (MODEL_CONFIG, *TRANSFORMER_CONFIGS):
        await read(name, required=False)
    for module in modules:
        if module.config:
            await read(module.config, required=True)
    folders = (module.path for module in modules if module.has_weights)
    indexes = await gather_faults(find_module_weights(weights_repo, path) for path in folders)
    return files, WeightIndex({f: t for each in (weights, *indexes) for f, t in each.files.items()})
