"""Chooses the weight files of a repository, and locates every tensor from their headers alone."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tgi_py.errors import Fault, Faults
from tgi_py.specs.dtypes import dominant_dtype
from tgi_py.store.errors import NoWeights
from tgi_py.store.files import MAX_FILE_BYTES, RepoFile, format_bytes, is_safe_name, join_names
from tgi_py.store.formats.gguf import MAGIC as GGUF_MAGIC
from tgi_py.store.formats.pickles import UnsafePickle
from tgi_py.store.formats.safetensors import read_safetensors
from tgi_py.store.formats.sniff import sniff, wrong_size
from tgi_py.store.formats.tensors import (
    DTYPES,
    MalformedHeader,
    NeedMoreBytes,
    SparseFile,
    TensorInfo,
    Truncated,
)
from tgi_py.store.formats.torch_bin import ZIP_MAGIC, read_torch
from tgi_py.store.gather import each_fault, gather_faults
from tgi_py.store.names import INDEX, MODEL, WeightNames
from tgi_py.store.repo import Repo

log = logging.getLogger(__name__)

_MIN_READ_BYTES = 128 << 10
_MAX_FILES = 10_000
_NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_NOT_WEIGHTS = re.compile(r"adapter_|training_args|optimizer|scheduler|scaler|rng_state|openvino")
_OTHER_FORMATS = (".gguf", ".ggml", ".onnx", ".h5", ".msgpack", ".nemo", ".tar", ".tar.gz", ".zip")


@dataclass
class WeightIndex:
    """A checkpoint's files, and the tensors in each."""

    files: dict[RepoFile, dict[str, TensorInfo]]  # in the order in which they are fetched

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: info for tensors in self.files.values() for name, info in tensors.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: info.shape for name, info in self.tensors.items()}

    def renamed(self, names: Mapping[str, str]) -> "WeightIndex":
        """The index with only these tensors. `names` maps each one's new name to its old."""
        return WeightIndex(
            {
                file: {new: tensors[old] for new, old in names.items() if old in tensors}
                for file, tensors in self.files.items()
            }
        )

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def dtype(self) -> str:
        """torch's name for the float type that most of the values have."""
        # GGUF's blocks count as bf16, so that a GPU computes with the range that most models need.
        return dominant_dtype(
            (DTYPES.get(info.dtype, DTYPES["BF16"])[0], info.shape)
            for info in self.tensors.values()
        )

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the content may have changed."""
        identities = (file.blob or f"{file.key} {file.size} {file.version}" for file in self.files)
        return hashlib.sha256("\n".join(identities).encode(errors="replace")).hexdigest()


async def find_weights(
    repo: Repo, kind: WeightNames = MODEL, max_bytes: int = 64 * MAX_FILE_BYTES
) -> WeightIndex:
    """Indexes the weights without downloading them.

    Raises all the faults that it finds, together.
    """
    names, index = await _choose_files(repo, kind)
    looked_up = await gather_faults(repo.look_up(name) for name in names)
    files = [file for file in looked_up if file]
    size = sum(file.size for file in files)
    if size > max_bytes or any(file.size > MAX_FILE_BYTES for file in files):
        raise Fault(
            "file-too-large",
            f"The weights of {repo.listing.title} have {format_bytes(size)}, and at most "
            f"{format_bytes(min(max_bytes, MAX_FILE_BYTES))} are allowed",
            "use smaller ones; for an adapter the operator can raise --max-adapter-bytes",
        )
    absent = set(names) - {file.name for file in files}
    faults = [repo.missing(*absent)] if absent else []
    headers: dict[RepoFile, dict[str, TensorInfo]] = {}

    async def read(file: RepoFile) -> None:
        headers[file] = await _read_header(repo, file)

    try:
        await gather_faults(map(read, files))
    except Fault as fault:
        faults += each_fault(fault)
    ordered = {file: headers[file] for file in files if file in headers}
    weights = WeightIndex(_apply_index(repo, ordered, index, faults) if index else ordered)
    if not index and len(weights.tensors) < sum(map(len, ordered.values())):
        faults.append(
            Fault(
                "ambiguous-weights",
                f"{repo.listing.title} has no index, and tensor names recur in {join_names(names)}",
                "keep one version of the weights there, or add the index that says which to use",
            )
        )
    if faults:
        raise Faults(faults)
    return weights


async def find_module_weights(repo: Repo, folder: str) -> WeightIndex:
    """Indexes the one weight file of a subfolder. Its tensors' names begin with the folder's."""
    names = [f"{folder}/{name}" for name in MODEL]
    for name in names:
        if file := await repo.look_up(name):
            tensors = await _read_header(repo, file)
            return WeightIndex({file: {f"{folder}.{key}": info for key, info in tensors.items()}})
    raise repo.missing(names[0])


def has_weights(known: list[str]) -> bool:
    """Whether `find_weights` would take any of these files for a model's."""
    others = (name for name in known if _may_be_weights(name))
    endings = (".safetensors", ".bin", ".pt", ".pth")
    return bool(_candidates(known, MODEL)) or any(name.endswith(endings) for name in others)


async def _choose_files(repo: Repo, kind: WeightNames) -> tuple[list[str], dict[str, str]]:
    """Returns the weight files' names, and the index's `weight_map` if there is one.

    It takes the first candidate whose files are all present, or else the most complete one.
    """
    await gather_faults(repo.look_up(name + ending) for name in kind for ending in ("", INDEX))
    known = sorted({*repo.listing.files, *repo.listing.absent})
    partial = []
    for name in _candidates(known, kind):
        index = await _read_index(repo, name) if name.endswith(INDEX) and name in repo else {}
        names = sorted(set(index.values())) or sibling_names(name)
        if all(await gather_faults(repo.look_up(each) for each in names)):
            return names, index
        partial.append((names, index))
    if partial:
        return max(partial, key=lambda choice: sum(name in repo for name in choice[0]))
    nonstandard = [name for name in known if kind is MODEL and _may_be_weights(name)]
    for endings in (".safetensors", (".bin", ".pt", ".pth")):
        if names := [name for name in nonstandard if name.endswith(endings)]:
            return sorted({each for name in names for each in sibling_names(name)}), {}
    others = [name for name in known if name.endswith(_OTHER_FORMATS)]
    contents = join_names(others or known) or "no files"
    raise NoWeights(
        f"{repo.listing.title} has no {' or '.join(kind)}; it holds {contents}",
        "those formats are not read here, so unpack an archive, or use the safetensors release"
        if others
        else "name the folder or repository that holds the weights",
    )


def _candidates(known: list[str], kind: WeightNames) -> list[str]:
    """transformers' order: a single file, then its index; then numbered files with no index."""
    names = []
    for single in kind:
        stem, ending = single.rsplit(".", 1)
        numbered = [name for name in known if re.fullmatch(rf"{stem}-\d+-of-\d+\.{ending}", name)]
        indexed = single + INDEX in known
        names += [name for name in (single, single + INDEX) if name in known]
        names += [] if indexed else numbered[:1]
    return names


def _may_be_weights(name: str) -> bool:
    """Whether a file with a non-standard name could hold the weights."""
    return "/" not in name and not name.startswith(".") and not _NOT_WEIGHTS.match(name)


def sibling_names(name: str) -> list[str]:
    """All the files of `name-00001-of-00003.ext`."""
    match = _NUMBERED.fullmatch(name)
    if match is None or not 0 < int(match[3]) <= _MAX_FILES:
        return [name]
    stem, number, count, ending = match.groups()
    return [f"{stem}-{i:0{len(number)}}-of-{count}{ending}" for i in range(1, int(count) + 1)]


async def _read_index(repo: Repo, name: str) -> dict[str, str]:
    index = (await repo.read_json(name)).get("weight_map")
    if not isinstance(index, dict) or not index:
        problem = "has no weight_map"
    elif bad := [
        file for file in index.values() if type(file) is not str or not is_safe_name(file)
    ]:
        problem = f"names {str(bad[0])[:200]!r}, which is no file inside the model's folder"
    elif len(set(index.values())) > _MAX_FILES:
        problem = f"names more than {_MAX_FILES:,} files"
    else:
        return index
    raise Fault(
        "bad-index", f"{repo.where(repo.listing.files[name])} {problem}", repo.listing.remedy
    )


def _apply_index(
    repo: Repo,
    headers: dict[RepoFile, dict[str, TensorInfo]],
    index: dict[str, str],
    faults: list[Fault],
) -> dict[RepoFile, dict[str, TensorInfo]]:
    """Keeps the tensors that the index names, and adds a fault for any that it misplaces."""
    by_file = {file.name: tensors for file, tensors in headers.items()}
    missing = [
        f"{name} (in {file_name})"
        for name, file_name in index.items()
        if name not in by_file.get(file_name, (name,))
    ]
    if missing:
        faults.append(
            Fault(
                "index-mismatch",
                f"The index of {repo.listing.title} names tensors that their files lack: "
                f"{join_names(missing)}",
                "get the index and the weight files again, from one and the same revision",
            )
        )
    unlisted = {name for tensors in by_file.values() for name in tensors} - set(index)
    if unlisted:
        log.warning("Tensors that the index does not name are skipped: %s", join_names(unlisted))
    return {
        file: {name: info for name, info in tensors.items() if index.get(name) == file.name}
        for file, tensors in headers.items()
    }


async def _read_header(repo: Repo, file: RepoFile) -> dict[str, TensorInfo]:
    where, remedy, sparse = repo.where(file), repo.listing.remedy, SparseFile(file.size)

    async def read_more(start: int, end: int) -> bytes:
        start = max(0, min(start, file.size - _MIN_READ_BYTES))
        end = min(file.size, max(end, start + _MIN_READ_BYTES))
        sparse.ranges.append((start, await repo.read_range(file, start, end)))
        return sparse.ranges[-1][1]

    head = await read_more(0, 0)
    sniff(file, head, where, remedy)
    if head.startswith(GGUF_MAGIC):
        remedy = "end its name with .gguf if it is a model; an adapter must be in PEFT's format"
        raise Fault("bad-header", f"{where} is a GGUF file", remedy)
    # The content decides the format, since people rename files to satisfy a loader.
    is_torch = head[8:9] != b"{" and (
        head.startswith((ZIP_MAGIC, b"\x80\x02")) or not file.name.endswith(".safetensors")
    )
    while True:
        try:
            return await asyncio.to_thread(read_torch if is_torch else read_safetensors, sparse)
        except NeedMoreBytes as need:
            await read_more(need.start, need.end)
        except Truncated as truncated:
            raise wrong_size(where, file.size, truncated.expected, remedy) from None
        except MalformedHeader as problem:
            message = f"{where} is damaged: {problem}" if file.size else f"{where} is empty"
            raise Fault("bad-header", message, remedy) from None
        except UnsafePickle as name:
            raise Fault(
                "unsafe-pickle",
                f"{where} holds more than tensors (it names {name}), so none of it was run",
                "use safetensors weights; if you trust the file, load it yourself and save only "
                "its state_dict()",
            ) from None
