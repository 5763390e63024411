"""Turns the Hub's refusals into faults, and decides how long to wait for its rate limit."""

import json
import logging
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from tgi_py.errors import Fault
from tgi_py.store.errors import (
    BadToken,
    HubRateLimited,
    HubRefused,
    HubUntrusted,
    RepoGated,
    RepoNotFound,
    RevisionNotFound,
)
from tgi_py.store.sources.network import certificate_remedy, quoted

log = logging.getLogger(__name__)

START_PATIENCE_SECONDS = 960.0  # three of the Hub's 5-minute windows
REQUEST_PATIENCE_SECONDS = 10.0  # while an API caller waits for an adapter
UNSTATED_WAIT_SECONDS = 10.0
JITTER_SECONDS = 1.0

# One policy of the header, as in `"resolvers";r=0;t=20`: requests remaining, seconds to the reset.
_RATE_LIMIT = re.compile(r";\s*r\s*=\s*(\d{1,9})\s*;\s*t\s*=\s*(\d{1,9})")


class HubReply(NamedTuple):
    """An error reply. Its headers are looked up without regard to case."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""

    @property
    def is_transient(self) -> bool:
        return self.status >= 500 or self.status in (408, 429)

    def message(self, token: str | None) -> str:
        """The Hub's explanation, if it gave one."""
        text = self.headers.get("X-Error-Message", "")
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(self.body)["error"])  # a header cannot hold all of Unicode
        return quoted(text.replace(token, "***") if token else text)

    def retry_after(self) -> float | None:
        """The seconds for which the reply asks the client to stay away."""
        policies = _RATE_LIMIT.findall(self.headers.get("RateLimit", ""))
        if spent := [int(reset) for remaining, reset in policies if int(remaining) == 0]:
            return max(spent)
        value = self.headers.get("Retry-After", "").strip()
        with suppress(ValueError):
            if value.isdigit():
                return int(value[:9])
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        return None


class RateLimit:
    """The waiting that the Hub has asked for, shared by concurrent requests."""

    def __init__(self, token: str | None, patience: float) -> None:
        self._has_token = bool(token)
        self._patience = patience
        self._waited = 0.0
        self._resume_at = 0.0

    @property
    def remaining(self) -> float:
        """The seconds until the next request may go out."""
        return max(0.0, self._resume_at - time.monotonic())

    def hit(self, host: str, reply: HubReply) -> float:
        """Records a 429, and returns the seconds to wait. Raises once that is too long."""
        if self.remaining:  # the reply to a request that was already on its way
            return self.remaining
        asked = reply.retry_after()
        # The reset is rounded to whole seconds, and replicas should not all return at once.
        seconds = UNSTATED_WAIT_SECONDS if asked is None else asked
        seconds += JITTER_SECONDS * random.uniform(0.5, 1.0)
        scope = "this account" if self._has_token else "this IP address"
        if self._waited + seconds > self._patience:
            raise HubRateLimited(
                f"{host} is rate-limiting {scope}"
                + ("" if asked is None else f" for another {asked:.0f} s"),
                "try again later, or start replicas from one shared cache or --s3-mirror"
                + ("" if self._has_token else "; a token (HF_TOKEN) has a limit of its own"),
            )
        log.warning("%s is rate-limiting %s; waiting %.0f s", host, scope, seconds)
        self._waited += seconds
        self._resume_at = time.monotonic() + seconds
        return seconds

    def passed(self) -> None:
        """Records that a request was let through."""
        self._waited = 0.0


def refusal(
    endpoint: str, repo_id: str, revision: str, token: str | None, reply: HubReply
) -> Fault:
    """The fault for a reply that is not worth retrying."""
    code, status, message = reply.headers.get("X-Error-Code"), reply.status, reply.message(token)
    credentials = "with the token given" if token else "without a token"
    if code == "GatedRepo":
        return RepoGated(
            f"{repo_id} is gated, and cannot be read {credentials}"
            + (f" ({message})" if message else ""),
            f"accept its terms at {endpoint}/{repo_id}, and give that account's token (HF_TOKEN)",
        )
    if code == "RevisionNotFound":
        return RevisionNotFound(
            f"{repo_id} has no branch, tag or commit {revision!r}",
            f"choose --revision among those at {endpoint}/{repo_id}/tree/main",
        )
    if token and status == 401 and code != "RepoNotFound":
        return BadToken(
            f"{endpoint} rejects the token given for {repo_id}",
            f"make a new one at {endpoint}/settings/tokens, or unset HF_TOKEN for a public model",
        )
    if code == "RepoNotFound" or status in (401, 404) or (status == 403 and not message):
        return RepoNotFound(
            f"{endpoint} shows no repository {repo_id} {credentials} (it answered {status})",
            "check the spelling; a private one needs a token (HF_TOKEN), and a folder must exist",
        )
    remedies = {
        402: "raise the account's download allowance, or serve from a full cache or --s3-mirror",
        403: f"check the token's permissions at {endpoint}/settings/tokens, and the model's page",
    }
    return HubRefused(
        f"{endpoint} refuses {repo_id} {credentials} ({status}: {message or 'no reason given'})",
        remedies.get(status, "check HF_ENDPOINT and HTTPS_PROXY"),
    )


def untrusted(host: str, problem: str) -> Fault:
    return HubUntrusted(
        f"The certificate of {host} was refused ({problem})",
        certificate_remedy(problem, "REQUESTS_CA_BUNDLE"),
    )
