"""What the router, the key check and the OpenAPI document know of a route."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

from aiohttp.typedefs import Handler


class Access(Enum):
    OPEN = auto()
    KEY = auto()
    ADMIN = auto()


@dataclass(frozen=True, slots=True)
class Route:
    line: str  # the method and the path
    handler: Handler
    summary: str = ""  # without one, the route is left out of the document
    _: KW_ONLY
    access: Access = Access.KEY
    # Each is a type, or a tuple of those that may occur.
    takes: Any = None
    gives: Any = None
    streams: Any = None
    example: dict[str, Any] | None = None

    @property
    def method(self) -> str:
        return self.line.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.line.partition(" ")[2]
