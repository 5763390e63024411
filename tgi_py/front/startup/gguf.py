"""Turns a GGUF model into what start-up reads from a transformers checkpoint's files."""

import asyncio
import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from tgi_py import specs
from tgi_py.errors import Fault
from tgi_py.front.text.gguf import tokenizer_files
from tgi_py.settings import Settings
from tgi_py.specs.tensors import abbreviate
from tgi_py.store.gguf.choose import has_vision_tower
from tgi_py.store.gguf.metadata import Metadata, unsupported
from tgi_py.store.gguf.read import GgufCheckpoint, read_checkpoint
from tgi_py.store.names import CONFIG
from tgi_py.store.repo import Repo
from tgi_py.store.weight_files import WeightIndex

log = logging.getLogger(__name__)


class GgufFiles(NamedTuple):
    """The fields of a `Discovery` that a GGUF model's headers give."""

    config: dict[str, Any]
    files: dict[str, bytes]
    weights: WeightIndex


async def read_gguf_model(repo: Repo, tag: str | None) -> GgufFiles:
    """Raises `Fault`. Files beside the model, such as a config.json, are not read."""
    if repo.settings.model_impl == "transformers":
        raise unsupported(
            "--model-impl transformers cannot load a GGUF file", "leave that flag out"
        )
    checkpoint = await read_checkpoint(repo, tag)
    metadata, config, weights = checkpoint.metadata, checkpoint.config, checkpoint.weights
    await asyncio.to_thread(_check_tensors, checkpoint)
    files = await asyncio.to_thread(tokenizer_files, metadata)
    files[CONFIG] = json.dumps(config).encode()
    if has_vision_tower(repo.listing) or _mentions_images(metadata, files):
        log.warning(
            "Only text is served from a GGUF file: no mmproj is read, and images are refused"
        )
    if repo.settings.weights_cache_override:
        log.warning("--weights-cache-override is not used with a GGUF file")
    types = {name: info.dtype for name, info in weights.tensors.items()}
    quantization = {"quant_method": "gguf", "tensor_types": types}
    return GgufFiles(config | {"quantization_config": quantization}, files, weights)


def _check_tensors(checkpoint: GgufCheckpoint) -> None:
    """Checks the tensors against the metadata here, where a fault can name the file.

    A tensor that the family has no use for is refused, since llama.cpp would compute with it.
    """
    metadata = checkpoint.metadata
    try:
        spec = specs.spec_from_config(checkpoint.config, Settings())
        assert spec is not None
        match = specs.match_tensors(spec, checkpoint.weights.shapes)
        match.raise_faults()
    except Fault as fault:
        problem = fault.problem.replace("config.json", "its config")
        raise metadata.damaged(f"is not a sound {metadata.architecture} model. {problem}") from None
    if match.unexpected:
        names = abbreviate(match.unexpected)
        raise metadata.unsupported(f"has tensors that {spec.family} has no use for: {names}")


def _mentions_images(metadata: Metadata, files: Mapping[str, bytes]) -> bool:
    """Whether the model seems to have had a vision tower, of which its own file says nothing."""
    return "vl" in metadata.architecture or b"image" in files.get("chat_template.jinja", b"")
