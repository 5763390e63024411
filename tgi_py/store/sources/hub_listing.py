"""Lists a Hub repository with huggingface_hub, and retries what is temporary."""

import asyncio
import logging
import time
from typing import Any

from tgi_py import __version__
from tgi_py.errors import Fault
from tgi_py.store.errors import BadToken, HubUnreachable
from tgi_py.store.files import DIGEST, Listing, RepoFile, is_safe_name
from tgi_py.store.sources.hub import endpoint, file_url
from tgi_py.store.sources.hub_errors import HubReply, RateLimit, refusal, untrusted
from tgi_py.store.sources.hub_library import trust_extra_bundle
from tgi_py.store.sources.network import certificate_problem, is_valid_header_value
from tgi_py.store.sources.ranged_reads import backoff_seconds

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 5


async def list_repo(
    repo_id: str, revision: str, token: str | None, timeout: float, patience: float
) -> Listing:
    """Lists a repository, and checks that this token may read it.

    `patience` is the most seconds to wait between attempts, in all. With 0 there is one attempt.
    """
    if token and not is_valid_header_value(token):
        raise BadToken(
            f"The token given for {repo_id} holds a newline or another stray character",
            "copy it again, without any quotation marks",
        )
    rate_limit, failures = RateLimit(token, patience), 0
    while True:
        start = time.monotonic()
        try:
            return await asyncio.to_thread(_list_once, repo_id, revision, token, timeout)
        except Fault:
            raise
        except Exception as error:  # the HTTP library under huggingface_hub differs by version
            reply = _reply_of(error)
            if problem := certificate_problem(error):
                raise untrusted(endpoint(), problem) from None
            reason = type(error).__name__ if token and token in str(error) else str(error)
            reason = f"it answered {reply.status}" if reply else reason or type(error).__name__
        if reply and not reply.is_transient:
            raise refusal(endpoint(), repo_id, revision, token, reply)
        if reply and reply.status == 429:
            await asyncio.sleep(rate_limit.hit(endpoint(), reply))
            continue
        failures += 1
        if not patience or failures == _MAX_ATTEMPTS or time.monotonic() - start >= timeout:
            raise HubUnreachable(
                f"{endpoint()} could not be reached for {repo_id} ({reason[:200]})",
                "check the network, HF_ENDPOINT and HTTPS_PROXY, or pass a folder as --model-id",
            )
        log.debug("Listing %s again: %s", repo_id, reason)
        await asyncio.sleep(backoff_seconds(failures))


def _reply_of(error: Exception) -> HubReply | None:
    response = getattr(error, "response", None)
    if response is None:
        return None
    return HubReply(response.status_code, response.headers, response.content)


def _list_once(repo_id: str, revision: str, token: str | None, timeout: float) -> Listing:
    from huggingface_hub import HfApi

    trust_extra_bundle()
    api = HfApi(endpoint(), token or False, "tgi-py", __version__)
    info = api.model_info(repo_id, revision=revision, files_metadata=True, timeout=timeout)
    if not info.sha or not DIGEST.fullmatch(info.sha):
        raise ValueError("its answer names no commit")
    entries = _entries(api, repo_id, info, timeout)
    if info.gated:  # anyone may list a gated repository, so try to read a file
        name = next((name for name, _, _ in entries if name.endswith("config.json")), None)
        _head(api, file_url(repo_id, info.sha, name or entries[0][0]), timeout)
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
