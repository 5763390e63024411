"""Reads a GGUF model's headers, and refuses one that cannot be served before it is downloaded."""

import asyncio
import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tgi_py.errors import Fault
from tgi_py.specs.ggml import GGML_TYPES_BY_NAME
from tgi_py.store.files import MAX_FILE_BYTES, RepoFile, format_bytes, join_names
from tgi_py.store.formats.gguf import GgufHeader, UnsupportedGguf, read_gguf
from tgi_py.store.formats.sniff import sniff, wrong_size
from tgi_py.store.formats.tensors import MalformedHeader, NeedMoreBytes, Truncated
from tgi_py.store.gather import gather_faults
from tgi_py.store.gguf.architectures import ARCHITECTURES, Architecture
from tgi_py.store.gguf.choose import choose_files, list_quantization_folders
from tgi_py.store.gguf.configs import RawConfig
from tgi_py.store.gguf.metadata import Metadata, unsupported
from tgi_py.store.gguf.model import GgufModel
from tgi_py.store.gguf.tensors import TensorRenamer
from tgi_py.store.repo import Repo
from tgi_py.store.weight_files import WeightIndex

log = logging.getLogger(__name__)

# A header does not state its length. With its tokenizer it has 1 to 16 MB.
_FIRST_READ_BYTES, _GROWTH = 256 << 10, 4
_ROPE_TENSORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
_MAX_ROPE_PAIRS = 2048
_SPLIT_REMEDY = "get all the files again from one upload, and keep their names (-00001-of-…)"
# Keys that the tensors or other keys repeat, or that only images use.
_REDUNDANT_KEYS = (
    ".vocab_size", ".context_length", ".feed_forward_length", ".expert_", ".attention.head_count",
    ".attention.key_length", ".attention.value_length", ".attention.recurrent_layers",
    ".full_attention_interval", ".interleave_moe_layer_step", ".rope.dimension_",
    ".rope.scaling.finetuned", ".n_deepstack_layers", ".deepstack_mapping",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class GgufCheckpoint:
    """A GGUF model, in the terms of a transformers checkpoint."""

    metadata: Metadata
    config: RawConfig
    weights: WeightIndex


async def read_checkpoint(repo: Repo, tag: str | None) -> GgufCheckpoint:
    """Chooses the files and reads their headers. Raises `Fault`."""
    await list_quantization_folders(repo)
    names = choose_files(repo.listing, tag)
    files = [file for file in await gather_faults(map(repo.look_up, names)) if file]
    if len(files) < len(names):
        raise repo.missing(*set(names) - {file.name for file in files})
    parts = await gather_faults(_read_header(repo, file) for file in files)
    headers = dict(zip(files, parts, strict=True))
    if parts[0].metadata.get("split.no"):  # only the first part describes the model
        problem = f"{repo.where(files[0])} is a part of a split model, and not its first"
        raise Fault("index-mismatch", problem, _SPLIT_REMEDY)
    metadata = Metadata(parts[0].metadata, repo.where(files[0]))
    architecture = _architecture(metadata)
    _check_split(metadata, parts)
    _check_types(metadata, parts)

    shapes = {name: info.shape for part in parts for name, info in part.tensors.items()}
    model = GgufModel(metadata, shapes, await _read_rope_factors(repo, headers, metadata))
    config = architecture.config(model)
    renamer = TensorRenamer(architecture, model, config)
    weights = await asyncio.to_thread(
        lambda: WeightIndex({file: renamer.rename(part.tensors) for file, part in headers.items()})
    )
    if unread := [key[1:] for key in metadata.unread() if not key.startswith(_REDUNDANT_KEYS)]:
        log.warning("%s has settings that are not used: %s", metadata.where, join_names(unread))
    return GgufCheckpoint(metadata, config, weights)


async def _read_header(repo: Repo, file: RepoFile) -> GgufHeader:
    where, remedy = repo.where(file), repo.listing.remedy
    if file.size > MAX_FILE_BYTES:
        problem = f"{where} has more than {format_bytes(MAX_FILE_BYTES)}"
        raise Fault("file-too-large", problem, "split it with llama-gguf-split")
    head = await repo.read_range(file, 0, min(file.size, _FIRST_READ_BYTES))
    sniff(file, head, where, remedy)
    while True:
        try:
            return await asyncio.to_thread(read_gguf, head, file.size)
        except NeedMoreBytes as need:
            end = min(file.size, max(need.end, _GROWTH * len(head)))
            head += await repo.read_range(file, len(head), end)
        except Truncated as truncated:
            raise wrong_size(where, file.size, truncated.expected, remedy) from None
        except MalformedHeader as problem:
            message = f"{where} is damaged: {problem}" if file.size else f"{where} is empty"
            raise Fault("bad-header", message, remedy) from None
        except UnsupportedGguf as problem:
            remedy = "use another GGUF file of the model, or its safetensors release"
            raise unsupported(f"{where} {problem}", remedy) from None


def _architecture(metadata: Metadata) -> Architecture:
    name, where = metadata.architecture, metadata.where
    if name == "clip":
        raise unsupported(f"{where} holds only a vision tower", "name the model's own GGUF file")
    if (kind := metadata.get("general.type", str, "model")) != "model":
        remedy = "name a model's GGUF file; an adapter must be in PEFT's format"
        raise unsupported(f"{where} is a GGUF file of type {kind!r:.40}, not a model", remedy)
    if name not in ARCHITECTURES:
        raise unsupported(
            f"{where} has the architecture {name!r:.80}, which is not read from GGUF",
            f"use the model's safetensors release; GGUF is read for {', '.join(ARCHITECTURES)}",
        )
    is_causal = metadata.get(".attention.causal", bool, True)
    if metadata.integer(".pooling_type", 0, minimum=0) or not is_causal:
        raise metadata.unsupported(
            "is an embedding or reranking model, which is not read from GGUF"
        )
    if any("hadamard" in key for key in metadata.values):
        raise metadata.unsupported("has weights that need a Hadamard transform of their inputs")
    return ARCHITECTURES[name]


def _check_split(metadata: Metadata, parts: Sequence[GgufHeader]) -> None:
    count = metadata.integer("split.count", 0, minimum=0) or 1
    numbers = [part.metadata.get("split.no", 0) for part in parts]
    names = [name for part in parts for name in part.tensors]
    expected = metadata.integer("split.tensors.count", len(names), minimum=0)
    is_whole = len(parts) == count and numbers == list(range(count))
    if not is_whole or not len(set(names)) == len(names) == expected:
        raise Fault(
            "index-mismatch",
            f"{metadata.where} is one of {count} files with {expected} tensors, and the "
            f"{len(parts)} found, with {len(names)} tensors, are not those",
            _SPLIT_REMEDY,
        )


def _check_types(metadata: Metadata, parts: Sequence[GgufHeader]) -> None:
    types = {info.dtype for part in parts for info in part.tensors.values()}
    if others := [name for name in types if not GGML_TYPES_BY_NAME[name].supported]:
        supported = (name for name, kind in GGML_TYPES_BY_NAME.items() if kind.supported)
        raise unsupported(
            f"{metadata.where} has tensors of type {join_names(others)}, which cannot be read",
            f"use a quantisation such as Q4_K_M, whose types are among {', '.join(supported)}",
        )


async def _read_rope_factors(
    repo: Repo, headers: dict[RepoFile, GgufHeader], metadata: Metadata
) -> dict[str, list[float]]:
    """These small tensors belong to the config, so they are read with the header."""
    factors = {}
    for file, header in headers.items():
        for name in _ROPE_TENSORS:
            if (info := header.tensors.get(f"{name}.weight")) is None:
                continue
            if info.dtype != "F32" or len(info.shape) > 1 or info.shape[0] > _MAX_ROPE_PAIRS:
                raise metadata.damaged(f"has a {name} that is not a short vector of F32")
            data = await repo.read_range(file, info.offset, info.offset + info.nbytes)
            factors[name] = list(struct.unpack(f"<{info.shape[0]}f", data))
    return factors
