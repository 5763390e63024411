"""The description of a route, shared by the router, authentication and the OpenAPI document."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

from aiohttp.typedefs import Handler

from tgi_py.front.api.types import ErrorResponse


class Access(Enum):
    """The key that a route requires: none, --api-key if one is set, or --admin-key."""

    OPEN = auto()
    KEY = auto()
    ADMIN = auto()


@dataclass(frozen=True, slots=True)
class Route:
    """One HTTP route."""

    line: str  # the method and the path
    handler: Handler
    summary: str = ""  # without one, the route is left out of the document
    _: KW_ONLY
    access: Access = Access.KEY
    # For the OpenAPI document. Each is a type, or a tuple of alternative types.
    request_type: Any = None
    response_type: Any = None
    event_type: Any = None
    error_type: Any = ErrorResponse
    example: dict[str, Any] | None = None  # a request's body
    examples: dict[str, dict[str, Any]] | None = None  # or several, by their titles

    @property
    def method(self) -> str:
        return self.line.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.line.partition(" ")[2]
