"""Fetches one whole file with huggingface_hub, for when our ranged reads fail on it.

The library runs in a child process, since a download on a thread could not be cancelled.
"""

import asyncio
import json
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tgi_py import __version__
from tgi_py.store.sources.network import extra_bundle, quoted, tls_context
from tgi_py.system.children import python_command, python_environment

_factory_lock = threading.Lock()


class LibraryError(Exception):
    """huggingface_hub could not fetch the file."""


class LibraryFetcher(NamedTuple):
    """One commit of a repository, as `hf_hub_download` takes it."""

    endpoint: str
    repo_id: str
    revision: str
    token: str | None

    def __repr__(self) -> str:
        return f"LibraryFetcher({self.repo_id})"

    async def fetch(self, name: str, folder: Path) -> Path:
        """Downloads a file into an empty folder, and returns its path. It is not verified."""
        # The cache is the empty folder too, or the library would copy a damaged blob from it.
        arguments = self._asdict() | {"filename": name, "token": self.token or False}
        arguments |= {"local_dir": str(folder / "files"), "cache_dir": str(folder / "cache")}
        environment = python_environment() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment.setdefault("HF_XET_CACHE", str(folder / "xet"))  # HOME may be read-only
        child = await asyncio.create_subprocess_exec(
            *python_command(__name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=environment,
        )
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(arguments).encode() + b"\n")  # `ps` would show a token
            output = (await child.stdout.read()).decode(errors="replace")
            await child.wait()
        finally:
            child.stdin.close()
            with suppress(ProcessLookupError):
                child.kill()
            await child.wait()
        if child.returncode:
            output = output.replace(self.token, "***") if self.token else output
            raise LibraryError(quoted(output, 200) or f"status {child.returncode}")
        return folder / "files" / name


def trust_extra_bundle() -> None:
    """Makes huggingface_hub honour REQUESTS_CA_BUNDLE, as it did before its version 1.

    Its client is global, so it is left alone unless there is such a bundle.
    """
    with _factory_lock:
        if bundle := extra_bundle():
            _replace_client(bundle)


@cache
def _replace_client(bundle: str) -> None:
    from huggingface_hub import get_session, set_client_factory

    context, client = tls_context(), get_session()  # of httpx or httpx2, by the library's version
    set_client_factory(
        lambda: type(client)(
            verify=context,
            event_hooks=client.event_hooks,
            follow_redirects=True,
            timeout=client.timeout,
        )
    )


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def _main() -> int:
    arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        from huggingface_hub import hf_hub_download

        trust_extra_bundle()
        hf_hub_download(**arguments, library_name="tgi-py", library_version=__version__)
    except Exception as error:
        # Its messages quote the signed link, which grants access to the file.
        status = getattr(getattr(error, "response", None), "status_code", None)
        print(f"it got {status}" if status else f"{type(error).__name__}: {error}".split("?")[0])
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
