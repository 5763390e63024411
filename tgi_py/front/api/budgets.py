"""Caps on what callers hold all together: connections, and the bytes of their requests."""

import asyncio
import resource
from collections.abc import Hashable
from typing import Protocol

from tgi_py.errors import Overloaded

MAX_CONNECTIONS = 32_768
MAX_RESERVED_FILES = 1024  # for restarting shards, downloading adapters and fetching images
MAX_BODY_BYTES = 1 << 30
MAX_KEYLESS_BODY_BYTES = 4 << 20
_MIN_BODY_BYTES = 64 << 10  # that a request counts for, which also bounds their number


class CountedConnection(Protocol):
    """An HTTP or gRPC connection."""

    @property
    def is_idle(self) -> bool:
        """Whether closing it would cut no request short."""


class ConnectionBudget:
    """Keeps connections below the limit on open files. A new one displaces the longest idle."""

    def __init__(self) -> None:
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.limit = MAX_CONNECTIONS
        if max_files != resource.RLIM_INFINITY:
            self.limit = min(self.limit, max_files - min(max_files // 2, MAX_RESERVED_FILES))
        self._open: dict[CountedConnection, asyncio.Transport] = {}  # least recently used first

    def add(self, connection: CountedConnection, transport: asyncio.Transport) -> bool:
        """False if all the others are busy. The caller must then close this one."""
        if len(self._open) >= self.limit:
            idle = (
                other
                for other, its_transport in self._open.items()
                if other.is_idle and not its_transport.get_write_buffer_size()
            )
            if (oldest := next(idle, None)) is None:
                return False
            self._open.pop(oldest).close()
        self._open[connection] = transport
        return True

    def mark_used(self, connection: CountedConnection) -> None:
        if transport := self._open.pop(connection, None):
            self._open[connection] = transport

    def remove(self, connection: CountedConnection) -> None:
        self._open.pop(connection, None)


class BodyBudget:
    """Bounds the bytes of the bodies that are being read or served."""

    def __init__(self, max_bytes: int) -> None:
        self._num_free = max_bytes
        self._held: dict[Hashable, int] = {}

    def hold(self, owner: Hashable, num_bytes: int) -> None:
        """Replaces what `owner` holds. Raises `Overloaded`, unless it is the only one."""
        self.release(owner)
        num_bytes = max(num_bytes, _MIN_BODY_BYTES)
        if num_bytes > self._num_free and self._held:
            raise Overloaded("The bodies of other requests fill the memory for them")
        self._held[owner] = num_bytes
        self._num_free -= num_bytes

    def release(self, owner: Hashable) -> None:
        self._num_free += self._held.pop(owner, 0)
