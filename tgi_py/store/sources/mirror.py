"""An S3 mirror of the Hub (`--s3-mirror`), in the layout of the Hub's cache."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from posixpath import join
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.store.cache.roots import is_offline
from tgi_py.store.cache.snapshot import CacheSnapshot, folder_name
from tgi_py.store.cache.trees import encode_tree
from tgi_py.store.files import Hasher, RepoFile, Source, format_bytes, is_safe_name
from tgi_py.store.formats.sniff import wrong_hash
from tgi_py.store.location import S3Prefix, s3_prefix
from tgi_py.store.open_s3 import open_bucket, open_s3
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import PART_BYTES, read_in_order
from tgi_py.system.tasks import cancel_and_wait

if TYPE_CHECKING:
    from tgi_py.store.sources.s3 import Bucket

log = logging.getLogger(__name__)

_MAX_PARTS = 10_000  # S3's limit
_MAX_CONCURRENT_UPLOADS = 4


class Mirror:
    """One repository's copy in the mirror: opens it for reading, and uploads what it lacks."""

    def __init__(self, settings: Settings, url: str, repo_id: str) -> None:
        root = s3_prefix(url)
        self.location = S3Prefix(root.bucket, join(root.prefix, folder_name(repo_id)))
        self.lacking = False  # whether `fill` has something to do
        self.damaged = False  # whether `fill` must overwrite the objects that are there
        self._settings = settings
        self._repo_id = repo_id

    async def open(self) -> Repo:
        repo = await open_s3(self.location, self._settings, self._settings.revision)
        commit = repo.listing.commit
        # With the Hub's own record of hashes, the files are the Hub's and share its cache.
        if commit and all(file.true_size is not None for file in repo.listing.files.values()):
            repo.snapshot = CacheSnapshot(self._settings, folder_name(self._repo_id), commit)
            repo.fallback = None if is_offline() else lambda file: self._from_hub(commit, file)
        return repo

    @asynccontextmanager
    async def _from_hub(
        self, commit: str, file: RepoFile
    ) -> AsyncIterator[tuple[Source, RepoFile]]:
        from tgi_py.store.sources import hub

        self.lacking = self.damaged = True
        source = hub.Hub(hub.operator_token())
        try:
            yield source, replace(file, key=hub.file_url(self._repo_id, commit, file.name))
        finally:
            await source.close()

    async def fill(self, repo: Repo, weights: list[RepoFile]) -> None:
        """Uploads the files that the mirror lacks. A failure is only a warning.

        The tree record goes first, so that a reader can tell what is still missing. The ref goes
        last.
        """
        listing, root, commit = repo.listing, self.location.prefix, repo.listing.commit
        files = [*(listing.files[name] for name in repo.small), *weights]
        if commit is None or not all(file.digest for file in files):
            return
        try:
            bucket = await open_bucket(self.location.bucket)
            try:
                known = [*listing.absent.values(), *listing.files.values()]
                await _put(bucket, f"{root}/trees/{commit}.json", encode_tree(known))
                for file in files:
                    key = f"{root}/snapshots/{commit}/{file.name}"
                    existing = None if self.damaged else await bucket.stat(key)
                    if existing is None or existing.size != file.size:
                        await _upload(bucket, key, *repo.nearest(file))
                if is_safe_name(repo.revision) and not commit.startswith(repo.revision):
                    await _put(bucket, f"{root}/refs/{repo.revision}", commit.encode())
            finally:
                await bucket.close()
        except Fault as fault:
            log.warning("The mirror was not filled. %s", fault)
        else:
            log.info(
                "Filled the mirror %s (%s)", self.location, format_bytes(sum(f.size for f in files))
            )


async def _put(bucket: "Bucket", key: str, data: bytes | bytearray) -> None:
    with bucket.translating_errors("write", key):
        await bucket.client.put_object(Bucket=bucket.name, Key=key, Body=data)


async def _verified_blocks(source: Source, file: RepoFile) -> AsyncIterator[bytearray]:
    """Yields the parts of an upload.

    The last is held back until the hash has passed, so that a damaged object is never completed.
    """
    hasher, block = Hasher(file), bytearray()
    async with aclosing(read_in_order(source, file)) as stream:
        async for data in stream:
            if len(block) >= max(PART_BYTES, file.size / _MAX_PARTS):
                yield block
                block = bytearray()
            await asyncio.to_thread(hasher.update, data)
            block += data
    if not hasher.matches:
        raise wrong_hash(source.where(file.key), hasher.hexdigest, file, "download it again")
    yield block


async def _upload(bucket: "Bucket", key: str, source: Source, file: RepoFile) -> None:
    if file.size <= PART_BYTES:
        async for block in _verified_blocks(source, file):
            await _put(bucket, key, block)
        return
    client, target = bucket.client, {"Bucket": bucket.name, "Key": key}
    uploads: list[asyncio.Task[dict[str, str]]] = []
    with bucket.translating_errors("write", key):
        target["UploadId"] = (await client.create_multipart_upload(**target))["UploadId"]
        try:
            async for block in _verified_blocks(source, file):
                upload = client.upload_part(**target, PartNumber=len(uploads) + 1, Body=block)
                uploads.append(asyncio.create_task(upload))
                if len(uploads) >= _MAX_CONCURRENT_UPLOADS:
                    await uploads[-_MAX_CONCURRENT_UPLOADS]
            parts = [{"PartNumber": n, "ETag": (await s)["ETag"]} for n, s in enumerate(uploads, 1)]
            await client.complete_multipart_upload(**target, MultipartUpload={"Parts": parts})
        except BaseException:
            await cancel_and_wait(uploads)
            with suppress(Exception):  # the parts of an unfinished upload are billed
                async with asyncio.timeout(2):
                    await client.abort_multipart_upload(**target)
            raise
