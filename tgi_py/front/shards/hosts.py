"""The front's side of multi-host tensor parallelism.

Each other host runs `tgi-py shard`, which calls `Join` here. The front then connects back to
that host's `Shard` service.
"""

import asyncio
import hmac
import ipaddress
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.events import RecvRequest, listen
from grpclib.server import Server, Stream

from tgi_py import __version__
from tgi_py.errors import Fault
from tgi_py.front.shards.client import ShardClient
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.grpc_errors import sending_errors
from tgi_py.protocol.shard_grpc import GroupBase, ShardBase
from tgi_py.settings import Settings

_KEEPALIVE_SECONDS = 1  # between the messages that show a joined host that the front is there
_WAITING_LOG_SECONDS = 15

log = logging.getLogger(__name__)


def join_port(settings: Settings) -> int:
    return settings.master_port + 1  # the port itself is torch.distributed's


def credentials(settings: Settings) -> dict[str, str]:
    """The gRPC metadata that authenticates a call between hosts. Raises `Fault`."""
    if not settings.shard_secret:
        raise Fault(
            "shard-secret-missing",
            "Shards on other hosts talk over TCP, which needs a shared secret",
            "set SHARD_SECRET to the same long random text on every host",
        )
    return {"authorization": sha256(settings.shard_secret.encode()).hexdigest()}


def guarded_server(service: GroupBase | ShardBase, settings: Settings) -> Server:
    """A gRPC server that refuses any call without the shared secret, before reading a message."""
    expected = credentials(settings)["authorization"].encode()

    async def refuse(stream: Stream) -> None:
        with sending_errors("checking a secret"):
            raise Fault(
                "shard-secret-wrong",
                "The hosts' secrets differ",
                "set SHARD_SECRET to the same text on every host",
            )

    async def check(event: RecvRequest) -> None:
        received = str(event.metadata.get("authorization", "")).encode()
        if not hmac.compare_digest(received, expected):
            event.method_func = refuse

    server = Server([service])
    listen(server, RecvRequest, check)
    return server


@dataclass(eq=False)
class _JoinedHost:
    """Another host, for as long as its `Join` call is open."""

    rank: int
    client: ShardClient
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)


class RemoteHosts(GroupBase):
    """The `Group` service, where other hosts join until they bring `num_shards` shards in all."""

    def __init__(self, settings: Settings, num_shards: int) -> None:
        self._settings = settings
        self._num_shards = num_shards
        self._server = guarded_server(self, settings)
        self._joined: list[_JoinedHost] = []
        self._in_group: list[_JoinedHost] = []
        self._host_joined = asyncio.Event()

    async def open(self) -> None:
        """Starts listening. Raises `Fault`."""
        address, port = self._settings.master_addr, join_port(self._settings)
        try:
            await self._server.start(_listen_address(address), port)
        except OSError as error:
            raise Fault(
                "master-port-unusable",
                f"Cannot listen for other hosts on {address}:{port} ({error.strerror})",
                "set MASTER_ADDR to this host's address, and leave MASTER_PORT and the next free",
            ) from None

    def close(self) -> None:
        self._server.close()

    async def wait_for_all(self, seconds: float | None) -> list[ShardClient]:
        """The hosts' clients in rank order, once all have joined. With None there is no timeout."""
        try:
            async with asyncio.timeout(seconds):
                while self._num_missing:
                    log.info(
                        "Waiting for %d more shard(s) to join by `tgi-py shard`", self._num_missing
                    )
                    self._host_joined.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_WAITING_LOG_SECONDS):
                            await self._host_joined.wait()
        except TimeoutError:
            raise Fault(
                "hosts-missing",
                f"{self._num_missing} shard(s) on other hosts did not join again in {seconds:g} s",
                "check those hosts and the network to them, then start the server again",
            ) from None
        self._in_group = sorted(self._joined, key=lambda joined: joined.rank)
        return [joined.client for joined in self._in_group]

    def dismiss(self) -> None:
        """Ends the hosts' `Join` calls, upon which they restart their shards and join again."""
        for joined in self._in_group:
            joined.dismissed.set()
        self._joined = [joined for joined in self._joined if not joined.dismissed.is_set()]

    async def Join(self, stream: Stream[pb.Host, pb.Nothing]) -> None:
        """Registers a host, and sends it keepalives until it is dismissed or the call breaks."""
        async for host in stream:
            with sending_errors("admitting a host"):
                joined = self._register(host, str((stream.peer.addr() or [""])[0]))
            try:
                while not joined.dismissed.is_set():
                    await stream.send_message(pb.Nothing())
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_KEEPALIVE_SECONDS):
                            await joined.dismissed.wait()
            finally:
                self._joined = [other for other in self._joined if other is not joined]

    @property
    def _num_missing(self) -> int:
        return self._num_shards - sum(joined.client.num_shards for joined in self._joined)

    def _register(self, host: pb.Host, address: str) -> _JoinedHost:
        if host.version != __version__:
            raise Fault(
                "version-mismatch",
                f"The server runs tgi-py {__version__}, and this host {host.version}",
                "install the same version on every host",
            )
        if host.shards > self._num_shards:
            raise Fault(
                "world-size-wrong",
                f"This host has {host.shards} shards, but the server needs only {self._num_shards}",
                "set WORLD_SIZE to the sum of every host's --num-shard",
            )
        # The host retries after this status: its place may be held by its own earlier call,
        # which is not yet known to be dead.
        if host.shards > self._num_missing:
            raise GRPCError(Status.UNAVAILABLE, "the group is full")
        name, connect = f"Host {host.rank} ({address})", partial(Channel, address, host.port)
        log.info("%s joined with %d shard(s)", name, host.shards)
        client = ShardClient(name, connect, host.shards, credentials(self._settings))
        self._joined.append(_JoinedHost(host.rank, client))
        self._host_joined.set()
        return self._joined[-1]


def _listen_address(master_addr: str) -> str | None:
    """The address to bind, or None for every interface.

    A host name may resolve only later, or to a service's address that is not this host's.
    """
    try:
        return str(ipaddress.ip_address(master_addr))
    except ValueError:
        return master_addr if master_addr == "localhost" else None
