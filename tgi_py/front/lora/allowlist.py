"""Where a request may make the server look for an adapter. The operator may name any place."""

import os
from pathlib import Path

from tgi_py.errors import Fault, Forbidden, InvalidRequest, RequestError
from tgi_py.settings import Settings
from tgi_py.store.cache.snapshot import cache_roots, is_offline, is_on
from tgi_py.store.location import HubRepo, LocalFolder, Location, S3Prefix, locate, s3_prefix
from tgi_py.store.open_repo import CallerToken


class SourceAllowlist:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._source = settings.default_adapter_source or settings.adapter_source
        self._lends_token = is_on("LORAX_USE_GLOBAL_HF_TOKEN")
        self._caches = [root.resolve() for root in cache_roots(settings)]
        self._hub: list[str] = []
        self._buckets: list[S3Prefix] = []
        self._folders: list[Path] = []
        self.places = settings.allow_adapters_from or self._implied()
        for place in self.places:
            self._allow(place)

    def _implied(self) -> tuple[str, ...]:
        """What a LoRAX command line asks for by itself."""
        if not self._settings.behaviour.allows_adapter_sources:
            return ()
        # Offline, nobody can say whether a cached adapter is private.
        places = [] if is_offline() else ["hub"]
        if self._source == "s3" and os.environ.get("PREDIBASE_MODEL_BUCKET"):
            places.append(str(locate("*", "s3", self._settings)).removesuffix("/*"))
        if self._source == "local":
            places += map(str, self._caches)
        return tuple(places)

    def _allow(self, place: str) -> None:
        if place == "hub" or place.startswith("hub:"):
            self._hub.append(place[4:].strip("/").lower())
        elif place.startswith("s3://"):
            self._buckets.append(s3_prefix(place))
        elif (folder := Path(place).expanduser().resolve()).is_dir() or folder in self._caches:
            self._folders.append(folder)
        else:
            raise Fault(
                "bad-adapter-flags",
                f"--allow-adapters-from names {place!r}, which is no folder",
                "write hub, hub:ORG, s3://bucket/prefix, or a folder that exists",
            )

    def admit(self, name: str, source: str | None) -> Location:
        """Where a request's id leads. Raises `RequestError` if barred, `Fault` if malformed."""
        source = source or self._source
        if source not in ("hub", "s3", "local"):
            message = f"`adapter_source` {source} is not supported: use hub, s3 or local"
            raise InvalidRequest(message, field="adapter_source")
        if source == "hub" and name.startswith("/"):
            source = "local"
        if not self.places:
            message = f"adapter {name!r} is not loaded, and requests may not load adapters"
            raise RequestError(f"{message}; the operator can pass --allow-adapters-from")
        if allowed := self._narrow(locate(name, source, self._settings, guess=False)):
            return allowed
        raise Forbidden(
            f"adapter {name!r} is not loaded, and is in no place that requests may load from; "
            "the operator can add it to --allow-adapters-from"
        )

    def points_at(self, name: str) -> bool:
        """Whether a name can only mean an adapter: a bare `hub` covers any model's name too."""
        if name.startswith("s3://"):
            return bool(self._buckets)
        if name.startswith("/"):
            return any(map(Path(name).is_relative_to, self._folders))
        return any(owner and _under(name.lower(), owner) for owner in self._hub)

    def caller(self, token: str | None) -> CallerToken | None:
        """None stands for the server's own token."""
        return None if self._lends_token and not token else CallerToken(token)

    def _narrow(self, location: Location) -> Location | None:
        match location:
            case HubRepo(repo_id):
                allowed = any(_under(repo_id.lower(), owner) for owner in self._hub)
                return location if allowed else None
            case S3Prefix(bucket, prefix, others):
                roots = [root.prefix for root in self._buckets if root.bucket == bucket]
                kept = [p for p in (prefix, *others) if any(_under(p, root) for root in roots)]
                return S3Prefix(bucket, kept[0], tuple(kept[1:])) if kept else None
            case LocalFolder(path):
                path = Path(os.path.realpath(path))
                allowed = any(map(path.is_relative_to, self._folders))
                return LocalFolder(path) if allowed and not self._is_cached(path) else None

    def _is_cached(self, path: Path) -> bool:
        """The cache holds what other callers' tokens fetched, so no path may lead into it."""
        return any(
            root.is_relative_to(path) or f"{path}/".startswith(f"{root}/models--")
            for root in self._caches
        )


def _under(name: str, root: str) -> bool:
    return not root or f"{name}/".startswith(f"{root}/")
