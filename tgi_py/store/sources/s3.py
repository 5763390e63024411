"""An S3 bucket as a source, with boto's errors turned into faults that name a remedy."""

import asyncio
import hashlib
import os
import posixpath
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import lru_cache
from typing import Any, Self

import aioboto3
import aiohttp
from aiobotocore.config import AioConfig
from botocore import UNSIGNED
from botocore import exceptions as boto

from tgi_py.errors import Fault, FileChanged
from tgi_py.store.cache.roots import is_on
from tgi_py.store.errors import (
    S3AccessDenied,
    S3BadSettings,
    S3NoBucket,
    S3NoCredentials,
    S3Refused,
    S3UnknownKey,
    S3Unreachable,
    S3WrongSecret,
)
from tgi_py.store.files import Children, RepoFile, S3Address, TransientError
from tgi_py.store.sources.ranged_reads import CONNECTIONS, is_valid_header_value, stall_seconds

PAGE_SIZE = 1000
MAX_LISTED = 100_000  # names in one folder

_NETWORK = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
_NETWORK_BELOW_BOTO = (aiohttp.ClientError, ConnectionError, TimeoutError)
_CREDENTIAL_SOURCES = {
    "env": "AWS_ACCESS_KEY_ID",
    "shared-credentials-file": "the AWS credentials file",
    "config-file": "the AWS config file",
    "iam-role": "the instance's role",
    "container-role": "the container's role",
}


@lru_cache(maxsize=1)
def _session(environment: tuple[tuple[str, str], ...]) -> aioboto3.Session:
    """A session is slow to create and caches its credentials, so it is reused.

    `environment` is the cache key: a change in the AWS variables makes a new session.
    """
    return aioboto3.Session(region_name=dict(environment).get("AWS_REGION") or None)


def _endpoint() -> str | None:
    """The endpoint from LoRAX's variables. With None, botocore reads its own settings."""
    if account := os.environ.get("R2_ACCOUNT_ID"):
        return f"https://{account}.r2.cloudflarestorage.com"
    return os.environ.get("S3_ENDPOINT_URL") or None


class Bucket:
    """The `ListableSource` for one S3 bucket. Its keys are object keys."""

    def __init__(
        self, name: str, client: Any, credential_source: str | None, exits: AsyncExitStack
    ) -> None:
        self.name = name
        self.client = client
        self.address = S3Address(name)
        self._credential_source = credential_source  # where the credentials came from
        self._exits = exits

    @classmethod
    async def open(cls, name: str) -> Self:
        """Creates a client. Without credentials it is unsigned, since the bucket may be public."""
        exits = AsyncExitStack()
        for variable in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"):
            if not is_valid_header_value(os.environ.get(variable, "")):
                raise _bad_settings(f"{variable} holds a newline or another stray character")
        try:
            variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
            session = await asyncio.to_thread(_session, tuple(variables))
            credentials = None if is_on("AWS_NO_SIGN_REQUEST") else await session.get_credentials()
            config = AioConfig(
                signature_version=None if credentials else UNSIGNED,
                max_pool_connections=4 * CONNECTIONS,
                connect_timeout=5,
                read_timeout=stall_seconds(),
                retries={"mode": "standard", "total_max_attempts": 3},
                # Many S3-compatible stores refuse the checksums that botocore adds by default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            opening = session.client("s3", endpoint_url=_endpoint(), config=config)
            client = await exits.enter_async_context(opening)
        except (boto.BotoCoreError, boto.ClientError, ValueError) as error:
            raise _bad_settings(error) from None
        credential_source = (
            _CREDENTIAL_SOURCES.get(credentials.method, credentials.method) if credentials else None
        )
        return cls(name, client, credential_source, exits)

    def borrowed(self) -> "Bucket":
        """A `Bucket` that shares this client, and does not close it."""
        return Bucket(self.name, self.client, self._credential_source, AsyncExitStack())

    async def close(self) -> None:
        await self._exits.aclose()

    def where(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    @property
    def context(self) -> str:
        """The endpoint and where the credentials came from, for messages."""
        credential_source = (
            f"credentials from {self._credential_source}"
            if self._credential_source
            else "no credentials"
        )
        scheme, _, host = self.client.meta.endpoint_url.partition("://")
        return f"endpoint {scheme}://{host.rpartition('@')[2]}, {credential_source}"

    async def children(self, folder: str) -> Children:
        children, prefix = Children({}, set(), {}), f"{folder}/" if folder else ""
        pages = self.client.get_paginator("list_objects_v2")
        with self.translating_errors("list", prefix):
            async for page in pages.paginate(
                Bucket=self.name, Prefix=prefix, Delimiter="/", MaxKeys=PAGE_SIZE
            ):
                for item in page.get("Contents", ()):
                    if name := item["Key"].removeprefix(prefix):
                        children.files[name] = _file(
                            item["Key"], item["Size"], item.get("ETag", "")
                        )
                for item in page.get("CommonPrefixes", ()):
                    children.folders.add(item["Prefix"].removeprefix(prefix).rstrip("/"))
                if len(children.files) + len(children.folders) > MAX_LISTED:
                    raise Fault(
                        "listing-too-long",
                        f"{self.where(prefix)} holds more than {MAX_LISTED:,} names",
                        "name the prefix of the model itself",
                    )
        return children

    async def stat(self, key: str) -> RepoFile | None:
        with self.translating_errors("read", key):
            try:
                head = await self.client.head_object(Bucket=self.name, Key=key)
            except boto.ClientError as error:
                # Without the right to list, AWS denies a missing key.
                if _status(error) in (403, 404):
                    return None
                raise
        return _file(key, head["ContentLength"], head.get("ETag", ""))

    async def read(self, file: RepoFile, start: int, end: int) -> AsyncGenerator[bytes, None]:
        precondition = {"IfMatch": file.version} if file.version else {}
        with self.translating_errors("read", file.key, retryable=True):
            reply = await self.client.get_object(
                Bucket=self.name, Key=file.key, Range=f"bytes={start}-{end - 1}", **precondition
            )
            async with reply["Body"] as response:
                if file.version and reply.get("ETag", file.version) != file.version:
                    raise self._changed(file.key)
                if start and not reply.get("ContentRange", "").startswith(f"bytes {start}-"):
                    raise TransientError("the server ignored the range that was asked for")
                async for chunk in response.content.iter_any():
                    yield chunk

    @contextmanager
    def translating_errors(
        self, action: str, key: str, *, retryable: bool = False
    ) -> Iterator[None]:
        """Turns boto's errors into faults.

        With `retryable`, a temporary failure raises `TransientError` instead, for the caller to
        retry.
        """
        try:
            yield
            return
        except boto.ClientError as error:
            if _status(error) < 500 and _status(error) not in (408, 429):
                raise self._refusal(error, action, key) from None
            reason = f"it answered {_status(error)} {error.response['Error'].get('Code')}"
        except _NETWORK + _NETWORK_BELOW_BOTO as error:
            reason = type(error).__name__
        except boto.BotoCoreError as error:
            raise _bad_settings(error) from None
        if retryable:
            raise TransientError(reason)
        raise S3Unreachable(
            f"S3 could not be reached to {action} {self.where(key)} ({reason}; {self.context})",
            "check the network, and AWS_ENDPOINT_URL if the store is not AWS",
        )

    def _refusal(self, error: boto.ClientError, action: str, key: str) -> Fault:
        code, what = error.response["Error"].get("Code"), f"{self.where(key)} ({self.context})"
        if code == "NoSuchBucket":
            return S3NoBucket(
                f"There is no bucket {self.name!r}, so nothing at {what}",
                "check its name and the endpoint; with --source s3 the bucket is "
                "PREDIBASE_MODEL_BUCKET, else the id's first part",
            )
        if code in ("PreconditionFailed", "NoSuchKey", "InvalidRange"):
            return self._changed(key)
        if code == "SignatureDoesNotMatch":
            return S3WrongSecret(
                f"The secret key does not match the access key, for {what}",
                "check AWS_SECRET_ACCESS_KEY, or the profile, for a typo or a stray newline",
            )
        if code in ("InvalidAccessKeyId", "ExpiredToken", "InvalidToken", "InvalidTokenId"):
            return S3UnknownKey(
                f"The access key is unknown or has expired ({code}), for {what}",
                "renew the credentials, and check that they belong to this endpoint",
            )
        if _status(error) in (401, 403) and not self._credential_source:
            return S3NoCredentials(
                f"No AWS credentials were found, and the public may not {action} {what}",
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or attach a role",
            )
        if code in ("AccessDenied", "403"):
            permission = {"list": "s3:ListBucket", "read": "s3:GetObject"}.get(
                action, "s3:PutObject"
            )
            return S3AccessDenied(
                f"The credentials are valid but may not {action} {what}",
                f"grant them {permission} there",
            )
        return S3Refused(
            f"S3 refused to {action} {what} with {code} ({error.response['Error'].get('Message')})",
            "check the endpoint, AWS_REGION, this machine's clock and the object's storage class",
        )

    def _changed(self, key: str) -> Fault:
        return FileChanged(
            f"{self.where(key)} was replaced or deleted while it was being read",
            "start again once the upload has finished",
        )


def _status(error: boto.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _file(key: str, size: int, etag: str) -> RepoFile:
    identity = hashlib.sha1(f"{key}\0{size}\0{etag}".encode()).hexdigest()
    name = posixpath.basename(key)
    return RepoFile(name=name, size=size, key=key, blob=f"etag-{identity}", version=etag)


def _bad_settings(error: Exception | str) -> Fault:
    return S3BadSettings(
        f"The AWS settings cannot be used ({error})",
        "check AWS_PROFILE, AWS_ENDPOINT_URL and the other AWS_ variables",
    )
