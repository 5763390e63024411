"""Decides whether a repository is served from GGUF, and from which of its files."""

import re
from posixpath import basename, join
from typing import cast

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.store.errors import NoWeights
from tgi_py.store.files import ListableSource, Listing, is_safe_name, join_names
from tgi_py.store.names import CONFIG
from tgi_py.store.repo import Repo
from tgi_py.store.weight_files import has_weights, sibling_names

# These accompany a model: a vision tower, calibration data, and a draft head.
_COMPANION = re.compile(r"(^|[-._])(mmproj|imatrix\.gguf$)|^(mtp-|imatrix[._])", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|B?F16|F32|MXFP4)\w*)(?:-\d+-of-\d+)?\.gguf$", re.IGNORECASE
)
_MAX_LISTED = 40


def is_gguf_model(listing: Listing, tag: str | None) -> bool:
    """A repository that also has a config and other weights is GGUF only if a file is asked for."""
    if tag or listing.named_file:
        return True
    known = sorted({*listing.files, *listing.absent})
    return any(map(_is_gguf, known)) and not (CONFIG in known and has_weights(known))


def has_vision_tower(listing: Listing) -> bool:
    return any("mmproj" in name.lower() for name in (*listing.files, *listing.absent))


async def list_quantization_folders(repo: Repo) -> None:
    """Adds the GGUF files in subfolders such as `Q4_K_M/` to the listing of a folder or a prefix.

    Repositories keep split files there, and a copy of one must offer the same choices.
    """
    listing, source = repo.listing, cast(ListableSource, repo.source)
    if listing.folder is None or not listing.listed:
        return
    for folder in (await source.children(listing.folder)).folders:
        if _quantization(f"{folder}.gguf"):
            for file in (await source.children(join(listing.folder, folder))).files.values():
                name = join(folder, file.name)
                if _is_gguf(name) and is_safe_name(name) and name not in listing.absent:
                    listing.files.setdefault(name, replace(file, name=name))


def choose_files(listing: Listing, tag: str | None) -> list[str]:
    """The names of one model's files, in order. `tag` is a quantisation or a file's name."""
    if listing.named_file:
        return sibling_names(listing.named_file)
    known = _models({*listing.files, *listing.absent})
    # A cache knows of every quantisation in the repository, but holds only those that were used.
    choices = _matching(known, tag) if tag else _models(set(listing.files)) or known
    if len(choices) == 1:
        return sibling_names(choices[0])
    if not known:
        remedy = f"leave out :{tag}" if tag else "add the model that those files accompany"
        contents = join_names(listing.files) or "no files"
        raise NoWeights(f"{listing.title} has no GGUF model; it holds {contents}", remedy)
    labels = _labels(choices or known, known)
    found = "several GGUF models" if choices else f"no GGUF model that matches {tag!r}; it has"
    how = f"end --model-id with :{labels[0]}"
    if listing.title.startswith("s3://"):
        labels, how = choices or known, "add the file's name to --model-id"
    raise Fault(
        "gguf-choice",
        f"{listing.title} has {found}: {join_names(labels, _MAX_LISTED)}",
        f"choose one; for example, {how}",
    )


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not basename(name).startswith(".")


def _models(names: set[str]) -> list[str]:
    """The first file of each model."""
    models = (name for name in names if _is_gguf(name) and not _COMPANION.search(basename(name)))
    return sorted({sibling_names(name)[0] for name in models})


def _quantization(name: str) -> str:
    found = _QUANTIZATION.search(basename(name))
    return found[1] if found else ""


def _matching(models: list[str], tag: str) -> list[str]:
    """The models that fit the tag best. Q4_K is not Q4_K_M, and Q4_K_XL may be UD-Q4_K_XL."""
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    return (
        [name for name in models if tag in sibling_names(name)]
        or [name for name in models if _quantization(name).lower() == tag.lower()]
        or [name for name in models if word.search(name)]
    )


def _labels(models: list[str], known: list[str]) -> list[str]:
    """A tag that chooses each model: its quantisation, unless another file has the same."""
    tags = ((name, _quantization(name)) for name in models[:_MAX_LISTED])
    labels = [tag if tag and _matching(known, tag) == [name] else name for name, tag in tags]
    return labels + models[_MAX_LISTED:]
