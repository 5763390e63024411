"""What a shard and its grammar sandboxes say to each other, and the socket that carries it."""

import socket
from contextlib import suppress
from typing import Any

from msgspec import Struct, msgpack

from tgi_py.protocol.request import Grammar

COMPILE_CPU_SECONDS = 5.0
# CPU time, so that a busy machine puts no small grammar behind the slow ones.
QUICK_CPU_SECONDS = 0.25
MAX_SANDBOX_BYTES = 256 << 20  # beyond what it has at its start


class Vocabulary(Struct, tag=True):
    """The first message to the process that forks the sandboxes."""

    tokenizer: bytes
    size: int
    eos_token_ids: tuple[int, ...]


class Compile(Struct, tag=True):
    """Replaces the sandbox's grammar. `Slow` may precede `Compiled`, `Refused` or `Ended`."""

    grammar: Grammar


class Follow(Struct, tag=True):
    """Advances a matcher, which is made on first use. The reply is `Mask` or `Ended`."""

    matcher: int
    tokens: list[int]
    finished: list[int]  # matchers that are no longer needed


class Slow(Struct, tag=True):
    """The compile has taken `QUICK_CPU_SECONDS`, and goes on at a low priority."""


class Compiled(Struct, tag=True):
    """The grammar is safe to compile, and this is what that takes."""

    cpu_seconds: float
    num_bytes: int  # the sandbox's growth since its start, which bounds the grammar's size
    eos_token_ids: list[int]


class Refused(Struct, tag=True):
    """The grammar is not valid."""

    message: str


class Mask(Struct, tag=True):
    """A bit for each token that may come next."""

    bits: bytes
    problem: str | None


class Ended(Struct, tag=True):
    """The sandbox is gone."""

    signal: int = 0  # that ended it, if that is known


Message = Vocabulary | Compile | Follow | Slow | Compiled | Refused | Mask | Ended
_decode = msgpack.Decoder(Message).decode


class Channel:
    """Length-prefixed messages on a blocking socket. A broken one reads as `Ended`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    def send(self, message: Message) -> None:
        data = msgpack.encode(message)
        with suppress(OSError):
            self.socket.sendall(len(data).to_bytes(4) + data)

    def receive(self) -> Any:
        try:
            return _decode(self._read(int.from_bytes(self._read(4))))
        except (OSError, EOFError):
            self.hang_up()  # after a timeout, a late reply must not answer the next question
            return Ended()

    def hang_up(self) -> None:
        """Ends the other side, and wakes a thread that waits in `receive`."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (piece := self.socket.recv(count - len(data))):
                raise EOFError
            data += piece
        return data
