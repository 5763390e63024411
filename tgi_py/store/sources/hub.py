"""The Hub as a source: huggingface_hub lists a repository, and ranged GETs read its files."""

import os
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from tgi_py import __version__
from tgi_py.errors import Fault
from tgi_py.store.errors import (
    BadToken,
    FileMissing,
    HubUnreachable,
    RepoGated,
    RepoNotFound,
    RevisionNotFound,
)
from tgi_py.store.files import DIGEST, HubAddress, Listing, RepoFile, TransientError, is_safe_name
from tgi_py.store.sources.ranged_reads import is_valid_header_value

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN")
_HUB_PATH = re.compile(r"/(?P<repo>.+?)/resolve/")


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def operator_token() -> str | None:
    """The server's own Hub token, from the environment or huggingface_hub's token file."""
    from huggingface_hub import get_token

    tokens = (os.environ.get(name, "").strip() for name in _TOKEN_VARIABLES)
    try:
        return next(filter(None, tokens), None) or get_token()
    except OSError:  # a home that this user may not read
        return None


def file_url(repo_id: str, commit: str, name: str) -> str:
    return f"{endpoint()}/{repo_id}/resolve/{commit}/{quote(name)}"


class Hub:
    """The `Source` for the Hugging Face Hub. Its keys are URLs."""

    def __init__(self, token: str | None) -> None:
        self.address = HubAddress(token)
        self._session: aiohttp.ClientSession | None = None
        # Where each file was redirected to. The Hub limits requests; its CDN does not.
        self._redirects: dict[str, Any] = {}

    def where(self, key: str) -> str:
        return key

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def read(self, file: RepoFile, start: int, end: int) -> AsyncGenerator[bytes, None]:
        self._session = self._session or aiohttp.ClientSession(
            headers={"User-Agent": f"tgi-py/{__version__}", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            read_bufsize=1 << 20,
        )
        url, token = self._redirects.get(file.key, file.key), self.address.token
        headers = {"Range": f"bytes={start}-{end - 1}"}
        if token and file.key not in self._redirects:
            headers["Authorization"] = f"Bearer {token}"
        try:
            async with self._session.get(url, headers=headers, proxy=_proxy(url)) as reply:
                if reply.status not in (200, 206):
                    self._redirects.pop(file.key, None)
                    if url != file.key or _is_transient(reply.status):
                        raise TransientError(f"it answered {reply.status}")
                    raise self._refusal(file, reply.status, reply.headers)
                if reply.url.origin() != (reply.history or (reply,))[0].url.origin():
                    self._redirects[file.key] = reply.url
                skip = start if reply.status == 200 else 0  # a mirror that ignores Range
                async for chunk in reply.content.iter_any():
                    yield chunk[skip:]
                    start += max(0, len(chunk) - skip)
                    skip = max(0, skip - len(chunk))
                    if start >= end and reply.status == 200:
                        return
        except aiohttp.ClientError as error:
            raise TransientError(type(error).__name__) from None

    def _refusal(self, file: RepoFile, status: int, headers: Mapping[str, str]) -> Fault:
        match = _HUB_PATH.match(file.key.removeprefix(endpoint()))
        if match and status in (401, 403):
            return _fault_for_status(match["repo"], "", self.address.token, status, headers)
        return FileMissing(
            f"{file.key} is listed, but the Hub answers {status} for it",
            "check HF_ENDPOINT, since a mirror may hold only some of a repository's files",
        )


def _proxy(url: object) -> str | None:
    """The proxy for a URL. aiohttp's `trust_env` is avoided: it also sends ~/.netrc's logins."""
    address = urlsplit(str(url))
    return None if proxy_bypass(address.netloc) else getproxies().get(address.scheme)


def _is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def list_repo(repo_id: str, revision: str, token: str | None, timeout: float) -> Listing:
    """Lists a repository, and checks that this token may read it. Blocks."""
    from huggingface_hub import HfApi, errors

    if token and not is_valid_header_value(token):
        raise BadToken(
            f"The token given for {repo_id} holds a newline or another stray character",
            "copy it again, without any quotation marks",
        )
    api = HfApi(endpoint(), token or False, "tgi-py", __version__)
    try:
        info = api.model_info(repo_id, revision=revision, files_metadata=True, timeout=timeout)
        if not info.sha or not DIGEST.fullmatch(info.sha):
            raise ValueError("its answer names no commit")
        entries = _entries(api, repo_id, info, timeout)
        if info.gated:  # anyone may list a gated repository, so try to read a file
            name = next((name for name, _, _ in entries if name.endswith("config.json")), None)
            _head(api, file_url(repo_id, info.sha, name or entries[0][0]), timeout)
    except errors.HfHubHTTPError as error:
        status, headers = error.response.status_code, error.response.headers
        if _is_transient(status):
            raise _unreachable(repo_id, f"it answered {status}") from None
        raise _fault_for_status(repo_id, revision, token, status, headers) from None
    except Exception as error:  # the HTTP library under huggingface_hub differs by version
        reason = type(error).__name__ if token and token in str(error) else str(error)
        raise _unreachable(repo_id, reason or type(error).__name__) from None
    files = {
        name: RepoFile(name=name, size=size, key=file_url(repo_id, info.sha, name), blob=blob)
        for name, size, blob in entries
        if is_safe_name(name) and DIGEST.fullmatch(blob) and size >= 0
    }
    return Listing(
        title=repo_id,
        layout=f"repository on {endpoint()}",
        files=files,
        remedy="try another --revision, or ask the repository's owner to fix it",
        commit=info.sha,
        pipeline_tag=info.pipeline_tag,
    )


def _entries(api: Any, repo_id: str, info: Any, timeout: float) -> list[tuple[str, int, str]]:
    """(name, size, hash) of each file, by the first of three ways that the endpoint offers."""
    from huggingface_hub import errors

    def entry(name: str, item: Any) -> tuple[str, int, str]:
        return name, int(item.size), str(item.lfs.sha256 if item.lfs else item.blob_id)

    siblings = info.siblings or []
    if siblings and all(item.size is not None and item.blob_id for item in siblings):
        return [entry(item.rfilename, item) for item in siblings]
    try:
        tree = api.list_repo_tree(repo_id, revision=info.sha, recursive=True)
        return [entry(item.path, item) for item in tree if hasattr(item, "blob_id")]
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in (403, 404, 405, 501):
            raise
    names = [item.rfilename for item in siblings]
    heads = {name: _head(api, file_url(repo_id, info.sha, name), timeout) for name in names}
    return [(name, head.size or 0, head.etag or "") for name, head in heads.items()]


def _head(api: Any, url: str, timeout: float) -> Any:
    return api.get_hf_file_metadata(url=url, timeout=timeout)


def _unreachable(repo_id: str, reason: str) -> Fault:
    return HubUnreachable(
        f"{endpoint()} could not be reached for {repo_id} ({reason[:200]})",
        "check the network, HF_ENDPOINT and HTTPS_PROXY, or pass a folder as --model-id",
    )


def _fault_for_status(
    repo_id: str, revision: str, token: str | None, status: int, headers: Mapping[str, str]
) -> Fault:
    """Turns the Hub's refusal into a fault with a remedy."""
    code = headers.get("X-Error-Code")
    credentials = "with the token given" if token else "without a token"
    if code == "GatedRepo":
        return RepoGated(
            f"{repo_id} is gated, and cannot be read {credentials}",
            f"accept its terms at {endpoint()}/{repo_id}, and give that account's token (HF_TOKEN)",
        )
    if code == "RevisionNotFound":
        return RevisionNotFound(
            f"{repo_id} has no branch, tag or commit {revision!r}",
            f"choose --revision among those at {endpoint()}/{repo_id}/tree/main",
        )
    if token and status == 401 and code != "RepoNotFound":
        return BadToken(
            f"{endpoint()} rejects the token given for {repo_id}",
            f"make a new one at {endpoint()}/settings/tokens, or unset HF_TOKEN for a public model",
        )
    return RepoNotFound(
        f"{endpoint()} shows no repository {repo_id} {credentials} (it answered {status})",
        "check the spelling; a private one needs a token (HF_TOKEN), and a folder must exist",
    )
