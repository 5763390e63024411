"""Authentication by `--api-key` and `--admin-key`, for both HTTP and gRPC."""

from hashlib import sha256
from hmac import compare_digest

from tgi_py.errors import Forbidden
from tgi_py.front.api.errors import Unauthorized
from tgi_py.settings import Settings


class Caller:
    """What a client's `Authorization` header, or Anthropic's `x-api-key`, entitles it to."""

    def __init__(self, settings: Settings, authorization: str, x_api_key: str = "") -> None:
        scheme, _, token = authorization.partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        self._settings = settings
        # Claude Code may send both headers, with the key in either.
        keys = (bearer, x_api_key.strip())
        self.is_admin = any(_matches(key, settings.admin_key) for key in keys)
        self.is_authorized = (
            not settings.api_key
            or self.is_admin
            or any(_matches(key, settings.api_key) for key in keys)
        )
        # With no --api-key, the bearer token is the client's Hub token, for private adapters.
        # This server's own keys must never be forwarded to the Hub.
        self.hub_token = None if settings.api_key or self.is_admin else bearer or None

    def require_key(self) -> None:
        if not self.is_authorized:
            raise Unauthorized(
                "This server needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            )

    def require_admin(self) -> None:
        if not self._settings.admin_key:
            raise Forbidden("This route is off: start the server with --admin-key to turn it on")
        if not self.is_admin:
            raise Unauthorized("This route needs the admin key, as `Authorization: Bearer KEY`")


def _matches(token: str, key: str | None) -> bool:
    """Compares digests in constant time, so that timing leaks neither the key nor its length."""
    return compare_digest(_digest(token), _digest(key)) if key else False


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogateescape")).digest()
