"""A Hub on the loopback, with the real one's routes, redirects, signed links and refusals.

As on the real one, a link that was asked for with a `Range` serves only that range, a link expires,
its query must come back byte for byte, and only the Hub, not its CDN, counts requests.

with fake_hub() as hub:
    hub.add("org/name", folder, token="hf_x")  # private; `gated=True` for a gated one
    serve("org/name", env={"HF_ENDPOINT": hub.url})
"""

import hashlib
import math
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from tests.support.loopback import serve_app

LARGE = (".safetensors", ".gguf", ".bin")


@dataclass
class FakeHubRepo:
    """One repository of the fake Hub."""

    token: str | None
    gated: bool
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)  # each is {name: (content, entry of the tree)}


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if name.endswith(LARGE):
        entry["lfs"] = {
            "oid": hashlib.sha256(data).hexdigest(),
            "size": len(data),
            "pointerSize": 1,
        }
    return entry


def _refuse(status, code):
    raise status(headers={"X-Error-Code": code})


def _redirect(status, location, headers=None):
    """aiohttp's own redirects would rewrite the escapes in `location`."""
    return web.Response(status=status, headers={"Location": location, **(headers or {})})


class FakeHub:
    """The fake Hub's state, which a test may change while it runs, and its routes."""

    def __init__(self):
        self.url = self.cdn = ""
        self.repos = {}
        self.requests = []  # (method, path)
        self.lacks = set()  # as a mirror may: "blobs", "tree", "ranges", "cdn-ranges" (403)
        self.failures = []  # statuses that the next requests for large files get; None passes
        self.served = {}  # file name: what is sent instead of its content
        self.down = False
        self.links = {}  # the query of each link that has not expired: the Range it is signed for
        self.link_uses = math.inf  # the requests that the CDN serves before all links expire
        self.ranges_end = math.inf  # a range that starts past this byte gets 403
        self.cdn_requests = []  # the Range of each
        self.renamed = {}  # old id: new id
        self.errors = {"api": [], "resolvers": []}  # (status, headers) for the next requests
        self._limit_seconds, self._limited_until = {}, {}
        self.refused = 0  # requests that met the rate limit

    def rate_limit(self, bucket, seconds):
        """Spends the quota of "api" or "resolvers", for so many seconds from its next request."""
        self._limit_seconds[bucket] = seconds

    def add(self, repo_id, folder, *, revision="main", token=None, gated=False):
        """Commits a folder, and returns the commit."""
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        contents = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        files = {name: (data, _entry(name, data)) for name, data in sorted(contents.items())}
        commit = hashlib.sha1(repr([entry for _, entry in files.values()]).encode()).hexdigest()
        repo = self.repos.setdefault(repo_id, FakeHubRepo(token, gated))
        repo.refs[revision], repo.commits[commit] = commit, files
        return commit

    def fetched(self):
        """The names of the files that were asked for."""
        paths = (path for method, path in self.requests if method == "GET" and "/resolve/" in path)
        return {path.split("/", 5)[5] for path in paths}

    @web.middleware
    async def _gate(self, request, handler):
        """What the Hub does before it looks at a repository."""
        if request.path.startswith("/cdn/"):
            return await handler(request)
        bucket = "api" if request.path.startswith("/api/models/") else "resolvers"
        now = time.monotonic()
        if bucket in self._limit_seconds:
            self._limited_until[bucket] = now + self._limit_seconds.pop(bucket)
        if (left := self._limited_until.get(bucket, 0) - now) > 0:
            self.refused += 1
            headers = {
                "RateLimit": f'"{bucket}";r=0;t={math.ceil(left)}',
                "RateLimit-Policy": f'"fixed window";"{bucket}";q=3000;w=300',
            }
            return web.Response(status=429, headers=headers)
        if self.errors[bucket]:
            status, headers = self.errors[bucket].pop(0)
            return web.Response(status=status, headers=headers)
        for old, new in self.renamed.items():
            if f"/{old}/" in f"{request.path}/":
                return _redirect(307, request.raw_path.replace(old, new, 1))
        return await handler(request)

    def _find(self, request, *, content=False):
        self.requests.append((request.method, request.path))
        if self.down:
            raise web.HTTPServiceUnavailable
        repo = self.repos.get("{org}/{name}".format(**request.match_info))
        allowed = repo and repo.token in (None, request.headers.get("Authorization", "")[7:])
        if not repo or not (allowed or repo.gated):
            _refuse(web.HTTPUnauthorized, "RepoNotFound")
        if content and not allowed:
            _refuse(web.HTTPUnauthorized, "GatedRepo")
        revision = request.match_info.get("revision", "main")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            _refuse(web.HTTPNotFound, "RevisionNotFound")
        return repo, commit, repo.commits[commit]

    async def _info(self, request):
        repo, commit, files = self._find(request)
        siblings = [{"rfilename": name} for name in files]
        if request.query.get("blobs") and "blobs" not in self.lacks:
            for sibling, (_, entry) in zip(siblings, files.values(), strict=True):
                sibling |= {"size": entry["size"], "blobId": entry["oid"]}
                if lfs := entry.get("lfs"):
                    sibling["lfs"] = lfs | {"sha256": lfs["oid"]}
        info = {"id": "{org}/{name}".format(**request.match_info), "sha": commit}
        info |= {"gated": repo.gated and "manual", "pipeline_tag": "text-generation"}
        return web.json_response(info | {"siblings": siblings})

    async def _tree(self, request):
        _, _, files = self._find(request)
        if "tree" in self.lacks:
            raise web.HTTPNotFound
        return web.json_response([entry for _, entry in files.values()])

    async def _resolve(self, request):
        _, commit, files = self._find(request, content=True)
        if (name := request.match_info["file"]) not in files:
            _refuse(web.HTTPNotFound, "EntryNotFound")
        data, entry = files[name]
        headers = {"X-Repo-Commit": commit}
        path = quote("{org}/{name}/".format(**request.match_info) + f"{commit}/{name}")
        if lfs := entry.get("lfs"):
            headers |= {"X-Linked-Etag": f'"{lfs["oid"]}"', "X-Linked-Size": str(len(data))}
            query = f"filename=UTF-8%27%27x%3B&Signature={time.monotonic_ns()}%7E"
            self.links[query] = request.headers.get("Range")
            return _redirect(302, f"{self.cdn}/cdn/{path}?{query}", headers)
        if not request.path.startswith("/api/resolve-cache/"):
            return _redirect(307, f"/api/resolve-cache/models/{path}", headers)
        return self._content(request, name, data, headers | {"ETag": f'"{entry["oid"]}"'})

    async def _deliver(self, request):
        if "Authorization" in request.headers:
            raise web.HTTPBadRequest(text="the token reached the CDN")
        asked, query = request.headers.get("Range"), request.raw_path.partition("?")[2]
        if query not in self.links:
            raise web.HTTPForbidden(text="Auth failed: expired or altered")
        unserved = "cdn-ranges" in self.lacks or (request.http_range.start or 0) > self.ranges_end
        if self.links[query] not in (None, asked) or (asked and unserved):
            raise web.HTTPForbidden(text="Auth failed: invalid range")
        self.cdn_requests.append(asked)
        if len(self.cdn_requests) % self.link_uses == 0:
            self.links.clear()
        if self.failures and (status := self.failures.pop(0)):
            return web.Response(status=status)
        route = request.match_info
        files = self.repos[f"{route['org']}/{route['name']}"].commits[route["commit"]]
        return self._content(request, route["file"], files[route["file"]][0], {})

    def _content(self, request, name, data, headers):
        data = self.served.get(name, data)
        if "Range" not in request.headers or "ranges" in self.lacks:
            return web.Response(body=data, headers=headers)
        start, end, _ = request.http_range.indices(len(data))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return web.Response(status=206, body=data[start:end], headers=headers)

    def _app(self):
        app = web.Application(middlewares=[self._gate])
        cached = "/api/resolve-cache/models/{org}/{name}/{revision}/{file:.+}"
        app.router.add_get(cached, self._resolve)
        app.router.add_get("/api/models/{org}/{name}", self._info)
        app.router.add_get("/api/models/{org}/{name}/revision/{revision}", self._info)
        app.router.add_get("/api/models/{org}/{name}/tree/{revision}", self._tree)
        app.router.add_get("/cdn/{org}/{name}/{commit}/{file:.+}", self._deliver)
        app.router.add_get("/{org}/{name}/resolve/{revision}/{file:.+}", self._resolve)
        return app


@contextmanager
def fake_hub(tls=None):
    """`tls` is a server's `SSLContext`."""
    hub = FakeHub()
    # The second port is another origin, as the CDN is.
    with serve_app(hub._app(), tls, num_ports=2) as [hub.url, hub.cdn]:
        yield hub
