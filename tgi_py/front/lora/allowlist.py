"""Limits where a request may load an adapter from. Adapters named by the operator are exempt."""

import os
from pathlib import Path

from tgi_py.errors import Fault, Forbidden, InvalidRequest, RequestError
from tgi_py.settings import Settings
from tgi_py.store.cache.roots import cache_roots, is_offline, is_on
from tgi_py.store.location import HubRepo, LocalFolder, Location, S3Prefix, locate, s3_prefix
from tgi_py.store.open_repo import CallerToken


class SourceAllowlist:
    """The Hub owners, S3 prefixes and folders that `--allow-adapters-from` allows."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._source = settings.default_adapter_source or settings.adapter_source
        self._use_server_token = is_on("LORAX_USE_GLOBAL_HF_TOKEN")
        self._caches = [root.resolve() for root in cache_roots(settings)]
        self._hub_owners: list[str] = []
        self._buckets: list[S3Prefix] = []
        self._folders: list[Path] = []
        self._folders_as_given: list[Path] = []  # with their symlinks
        self.places = settings.allow_adapters_from or self._default_entries()
        for entry in self.places:
            self._allow(entry)

    def _default_entries(self) -> tuple[str, ...]:
        """The sources that a LoRAX command line allows without the flag."""
        if not self._settings.behaviour.allows_adapter_sources:
            return ()
        # Offline, nobody can say whether a cached adapter is private.
        entries = [] if is_offline() else ["hub"]
        if self._source == "s3" and os.environ.get("PREDIBASE_MODEL_BUCKET"):
            entries.append(str(locate("*", "s3", self._settings)).removesuffix("/*"))
        if self._source == "local":
            entries += map(str, self._caches)
        return tuple(entries)

    def _allow(self, entry: str) -> None:
        if entry == "hub" or entry.startswith("hub:"):
            self._hub_owners.append(entry[4:].strip("/").lower())
        elif entry.startswith("s3://"):
            self._buckets.append(s3_prefix(entry))
        elif (folder := Path(entry).expanduser().resolve()).is_dir() or folder in self._caches:
            self._folders.append(folder)
            self._folders_as_given.append(Path(entry).expanduser().absolute())
        else:
            raise Fault(
                "bad-adapter-flags",
                f"--allow-adapters-from names {entry!r}, which is no folder",
                "write hub, hub:ORG, s3://bucket/prefix, or a folder that exists",
            )

    def admit(self, name: str, source: str | None) -> Location:
        """Resolves a request's adapter id to an allowed location.

        Raises `RequestError` if it is not allowed, and `Fault` if it is malformed.
        """
        source = source or self._source
        if source not in ("hub", "s3", "local"):
            message = f"`adapter_source` {source} is not supported: use hub, s3 or local"
            raise InvalidRequest(message, field="adapter_source")
        if source == "hub" and name.startswith("/"):
            source = "local"
        if not self.places:
            message = f"adapter {name!r} is not loaded, and requests may not load adapters"
            raise RequestError(f"{message}; the operator can pass --allow-adapters-from")
        if allowed := self._restrict(locate(name, source, self._settings, guess=False)):
            return allowed
        raise Forbidden(
            f"adapter {name!r} is not loaded, and is in no place that requests may load from; "
            "the operator can add it to --allow-adapters-from"
        )

    def points_at(self, name: str) -> bool:
        """Whether a name can only mean an adapter.

        A bare `hub` entry does not count, since it would match any base model's name too. For a
        path, it blocks on the disk.
        """
        if name.startswith("s3://"):
            return bool(self._buckets)
        if name.startswith("/"):
            if any(map(Path(name).is_relative_to, self._folders + self._folders_as_given)):
                return True
            can_resolve = bool(self._folders) and "\0" not in name
            return can_resolve and any(
                map(Path(os.path.realpath(name)).is_relative_to, self._folders)
            )
        return any(owner and _is_under(name.lower(), owner) for owner in self._hub_owners)

    def is_open_to_anyone(self, location: Location) -> bool:
        """Whether only a bare `hub` entry allows it, so that anyone could have published it."""
        return isinstance(location, HubRepo) and not self.points_at(location.repo_id)

    def caller(self, token: str | None) -> CallerToken | None:
        """The token to show the Hub for a request. None means the server's own."""
        return None if self._use_server_token and not token else CallerToken(token)

    def _restrict(self, location: Location) -> Location | None:
        """The part of a location that is allowed, if any."""
        match location:
            case HubRepo(repo_id):
                allowed = any(_is_under(repo_id.lower(), owner) for owner in self._hub_owners)
                return location if allowed else None
            case S3Prefix(bucket, prefix, others):
                roots = [root.prefix for root in self._buckets if root.bucket == bucket]
                kept = [p for p in (prefix, *others) if any(_is_under(p, root) for root in roots)]
                return S3Prefix(bucket, kept[0], tuple(kept[1:])) if kept else None
            case LocalFolder(path):
                path = Path(os.path.realpath(path))
                allowed = any(map(path.is_relative_to, self._folders))
                return LocalFolder(path) if allowed and not self._is_cached(path) else None

    def _is_cached(self, path: Path) -> bool:
        """Whether a path leads into the cache, which holds what other callers' tokens fetched."""
        return any(
            root.is_relative_to(path) or f"{path}/".startswith(f"{root}/models--")
            for root in self._caches
        )


def _is_under(name: str, root: str) -> bool:
    return not root or f"{name}/".startswith(f"{root}/")
