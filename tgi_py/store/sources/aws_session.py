"""An aioboto3 session whose every connection checks the server's certificate and host name.

aiobotocore 2.25, which aioboto3 pins, checks no host name, and behind a proxy no certificate.
"""

import logging
from functools import lru_cache
from typing import Any

import aioboto3
import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from aiobotocore.utils import AioContainerMetadataFetcher, _RefCountedSession

from tgi_py.store.sources.network import tls_context


class _VerifyingHttp(AIOHTTPSession):
    def _create_connector(self, proxy_url: str | None) -> aiohttp.TCPConnector:
        # botocore passes on AWS_CA_BUNDLE, `ca_bundle` or REQUESTS_CA_BUNDLE, if one is set.
        bundle = self._verify if isinstance(self._verify, str) else None
        return aiohttp.TCPConnector(
            limit=self._max_pool_connections, ssl=tls_context(bundle), **self._connector_args
        )


class _VerifyingContainerHttp(_VerifyingHttp, _RefCountedSession):
    """For a container's credential endpoint, which is called without a client."""


class _VerifyingSession(AioSession):
    """Covers the clients that botocore makes for itself too, such as those of STS and SSO."""

    def create_client(self, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        verifying = AioConfig(connect_timeout=5).merge(config or AioConfig())
        verifying.http_session_cls = _VerifyingHttp  # `merge` does not carry it over
        return super().create_client(*args, config=verifying, **kwargs)


@lru_cache(maxsize=1)
def aws_session(environment: tuple[tuple[str, str], ...]) -> aioboto3.Session:
    """A session is slow to create and caches its credentials, so it is reused. Blocks.

    `environment` is the cache key: a change in the AWS variables makes a new session.
    """
    core = _VerifyingSession()
    session = aioboto3.Session(
        botocore_session=core, region_name=dict(environment).get("AWS_REGION") or None
    )
    http = _VerifyingContainerHttp(
        verify=core.get_config_variable("ca_bundle") or True,
        timeout=AioContainerMetadataFetcher.TIMEOUT_SECONDS,
    )
    container = core.get_component("credential_provider").get_provider("container-role")
    container._fetcher = AioContainerMetadataFetcher(http)
    return session


def _without_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


# It logs a traceback for each failed refresh of the credentials, which we report as a fault.
logging.getLogger("aiobotocore.credentials").addFilter(_without_traceback)
