"""Parses a model or adapter id into a Hub repository, an S3 prefix or a local folder."""

import os
import re
from pathlib import Path

from msgspec import Struct

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.store.cache.roots import cache_roots
from tgi_py.store.cache.snapshot import folder_name

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"(?!.*(?:--|\.\.)){_WORD}(?:/{_WORD})?", re.ASCII)
_HUB_HOST = re.compile(r"^(?:https://)?(?:hf|huggingface)\.co/")  # as in Ollama's ids, or a link
_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)


class HubRepo(Struct, frozen=True):
    """A repository on the Hugging Face Hub."""

    repo_id: str

    def __str__(self) -> str:
        return self.repo_id


class S3Prefix(Struct, frozen=True):
    """A folder in an S3 bucket."""

    bucket: str
    prefix: str  # with no slash at either end
    others: tuple[str, ...] = ()  # prefixes to try if that one is empty

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")


class LocalFolder(Struct, frozen=True):
    """A folder on this machine."""

    path: Path  # absolute

    def __str__(self) -> str:
        return str(self.path)


Location = HubRepo | S3Prefix | LocalFolder


def locate(name: str, source: str, settings: Settings, *, guess: bool = True) -> Location:
    """Parses an id for a `source`: "hub", "s3" or "local".

    With `guess`, the source "hub" also accepts a folder, as TGI's `--model-id` does.
    """
    name = name.strip()
    if not name or not name.isprintable() or len(name) > 1024:
        raise _bad_id(name)
    if name.startswith("s3://"):
        return s3_prefix(name)
    if source == "s3":
        return _lorax_prefix(name.strip("/"))
    path = Path(os.path.abspath(os.path.expanduser(name)))
    repo_id = _HUB_HOST.sub("", name).rstrip("/")
    is_repo_id = _REPO_ID.fullmatch(repo_id) is not None
    # `models/llama.gguf` is a well-formed Hub id too, and so is `llama.gguf`.
    is_file = os.path.isfile(path) and ("/" in repo_id or repo_id.lower().endswith(".gguf"))
    exists_locally = guess and (os.path.isdir(path) or is_file)
    if source == "local" or exists_locally or (guess and not is_repo_id):
        if "://" in name:
            raise _bad_id(name)
        roots = cache_roots(settings)
        candidates = [path, *(root / name for root in roots)]
        candidates += [root / folder_name(repo_id) for root in roots if is_repo_id]
        return LocalFolder(Path(os.path.abspath(next(filter(os.path.isdir, candidates), path))))
    if not is_repo_id:
        raise _bad_id(name)
    return HubRepo(repo_id)


def locate_model(settings: Settings) -> tuple[Location, str | None]:
    """Where --model-id is, and the tag after any colon, which chooses among GGUF files.

    An S3 key or a path that exists keeps its colon.
    """
    name, source = settings.model_id.strip(), settings.source
    if _HUB_HOST.match(name.rpartition(":")[0]):
        # `locate` refuses a URL that has a tag. "latest" is Ollama's name for no tag.
        name = name.removeprefix("https://").removesuffix(":latest")
    whole = locate(name, source, settings)
    before, _, tag = name.rpartition(":")
    if isinstance(whole, LocalFolder) and before and tag and not os.path.lexists(whole.path):
        location = locate(before, source, settings)
        if isinstance(location, HubRepo) or os.path.isdir(str(location)):
            return location, tag
    return whole, None


def s3_prefix(url: str) -> S3Prefix:
    """Parses `s3://bucket/prefix`."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not _BUCKET.fullmatch(bucket) or {".", ".."} & {bucket, *prefix.split("/")}:
        raise _bad_id(url)
    return S3Prefix(bucket, prefix.strip("/"))


def _lorax_prefix(name: str) -> S3Prefix:
    """Resolves an id for `--source s3` as LoRAX does: as it is, then as a cache folder's name."""
    if root := os.environ.get("PREDIBASE_MODEL_BUCKET"):
        folders = [root.strip("/"), os.environ.get("PREDIBASE_MODEL_FOLDER", "").strip("/")]
    else:
        root, _, name = name.partition("/")
        folders = [root]
    plain, cached = (
        s3_prefix("/".join(filter(None, (*folders, leaf)))) for leaf in (name, folder_name(name))
    )
    return S3Prefix(plain.bucket, plain.prefix, (cached.prefix,) if name else ())


def _bad_id(name: str) -> Fault:
    return Fault(
        "bad-id",
        f"{name[:200]!r} is not a Hub id, an S3 address or a folder",
        "write it as org/name, s3://bucket/prefix or /path/to/folder",
    )
