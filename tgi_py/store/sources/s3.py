"""An S3 bucket as a source."""

import asyncio
import hashlib
import logging
import os
import posixpath
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any, Self

from aiobotocore.config import AioConfig
from botocore import UNSIGNED
from botocore import exceptions as boto

from tgi_py.errors import Fault
from tgi_py.store.cache.roots import is_on
from tgi_py.store.errors import S3CredentialsUnreachable, S3Unreachable
from tgi_py.store.files import Children, RepoFile, S3Address, TransientError
from tgi_py.store.sources.aws_session import aws_session
from tgi_py.store.sources.network import is_valid_header_value, tls_context
from tgi_py.store.sources.ranged_reads import (
    CONNECTIONS,
    backoff_seconds,
    stall_seconds,
)
from tgi_py.store.sources.s3_errors import (
    BOTO_ERRORS,
    bad_settings,
    changed,
    is_about_credentials,
    refusal,
    setup_fault,
    status_of,
    transient_reason,
)

log = logging.getLogger(__name__)

PAGE_SIZE = 1000
MAX_LISTED = 100_000  # names in one folder
CREDENTIAL_PATIENCE_SECONDS = 30.0

_CREDENTIAL_SOURCES = {
    "env": "AWS_ACCESS_KEY_ID",
    "shared-credentials-file": "the AWS credentials file",
    "config-file": "the AWS config file",
    "iam-role": "the instance's role",
    "container-role": "the container's role",
}


async def _credentials(session: Any) -> Any:
    """The session's credentials, fetched now. None if there are none, or none are wanted.

    On a new node, the agent that serves a pod's credentials can start after the pod.
    """
    deadline, failures = time.monotonic() + CREDENTIAL_PATIENCE_SECONDS, 0
    while not is_on("AWS_NO_SIGN_REQUEST"):
        try:
            if credentials := await session.get_credentials():
                await credentials.get_frozen_credentials()  # a role is assumed on first use
            return credentials
        except BOTO_ERRORS as error:
            if (reason := transient_reason(error)) is None:
                raise
        if time.monotonic() >= deadline:
            raise S3CredentialsUnreachable(
                f"AWS credentials could not be fetched for {CREDENTIAL_PATIENCE_SECONDS:g} s "
                f"({reason})",
                "check the way to STS, or the agent behind AWS_CONTAINER_CREDENTIALS_FULL_URI",
            )
        if not failures:
            log.warning("AWS credentials could not be fetched (%s); trying again", reason)
        failures += 1
        await asyncio.sleep(backoff_seconds(min(failures, 4)))
    return None


def _requester_pays() -> bool:
    """AWS has no variable for this, so it is GDAL's, whose value is the header's."""
    payer = os.environ.get("AWS_REQUEST_PAYER", "").strip()
    if payer not in ("", "requester"):
        raise bad_settings(f"AWS_REQUEST_PAYER is {payer!r}, and its only value is 'requester'")
    return bool(payer)


def _accept_charges(request: Any, **_: object) -> None:
    request.headers["x-amz-request-payer"] = "requester"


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
                raise bad_settings(f"{variable} holds a newline or another stray character")
        requester_pays = _requester_pays()
        try:
            variables = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
            session = await asyncio.to_thread(aws_session, tuple(variables))
            # Loading the CAs takes long enough to stall running streams.
            bundle = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")
            await asyncio.to_thread(tls_context, bundle)
            credentials = await _credentials(session)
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
        # OSError: a token file is missing. RuntimeError: the credentials came already expired.
        except (*BOTO_ERRORS, ValueError, OSError, RuntimeError) as error:
            raise setup_fault(error) or bad_settings(error) from None
        if requester_pays:
            client.meta.events.register("before-sign.s3", _accept_charges)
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
                if status_of(error) in (403, 404) and not is_about_credentials(error):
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
                    raise changed(self.where(file.key))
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
        except BOTO_ERRORS as error:
            if (reason := transient_reason(error)) is None:
                where, is_signed = self.where(key), self._credential_source is not None
                raise setup_fault(error) or refusal(
                    error, action, self.name, where, self.context, is_signed=is_signed
                ) from None
        if retryable:
            raise TransientError(reason)
        raise S3Unreachable(
            f"S3 could not be reached to {action} {self.where(key)} ({reason}; {self.context})",
            "check the network, and AWS_ENDPOINT_URL if the store is not AWS",
        )


def _file(key: str, size: int, etag: str) -> RepoFile:
    identity = hashlib.sha1(f"{key}\0{size}\0{etag}".encode()).hexdigest()
    name = posixpath.basename(key)
    return RepoFile(name=name, size=size, key=key, blob=f"etag-{identity}", version=etag)
