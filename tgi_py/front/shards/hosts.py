"""The front's side of a group that spans hosts: each `tgi-py shard` calls in and is dialled."""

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

PULSE_SECONDS = 1  # between the messages that show a joined host that the front is there
_REMINDER_SECONDS = 15

log = logging.getLogger(__name__)


def join_port(settings: Settings) -> int:
    return settings.master_port + 1  # the port itself is torch.distributed's


def credentials(settings: Settings) -> dict[str, str]:
    if not settings.shard_secret:
        raise Fault(
            "shard-secret-missing",
            "Shards on other hosts talk over TCP, which needs a shared secret",
            "set SHARD_SECRET to the same long random text on every host",
        )
    return {"authorization": sha256(settings.shard_secret.encode()).hexdigest()}


def guarded_server(service: GroupBase | ShardBase, settings: Settings) -> Server:
    """A server that refuses every call without the secret, before it reads a message."""
    expected = credentials(settings)["authorization"].encode()

    async def refuse(stream: Stream) -> None:
        with sending_errors("checking a secret"):
            raise Fault(
                "shard-secret-wrong",
                "The hosts' secrets differ",
                "set SHARD_SECRET to the same text on every host",
            )

    async def check(event: RecvRequest) -> None:
        given = str(event.metadata.get("authorization", "")).encode()
        if not hmac.compare_digest(given, expected):
            event.method_func = refuse

    server = Server([service])
    listen(server, RecvRequest, check)
    return server


@dataclass(eq=False)
class _Member:
    rank: int
    client: ShardClient
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)


class RemoteHosts(GroupBase):
    """Waits for `wanted` shards beyond this host's own."""

    def __init__(self, settings: Settings, wanted: int) -> None:
        self._settings = settings
        self._wanted = wanted
        self._server = guarded_server(self, settings)
        self._members: list[_Member] = []
        self._gathered: list[_Member] = []
        self._arrival = asyncio.Event()

    async def open(self) -> None:
        address, port = self._settings.master_addr, join_port(self._settings)
        try:
            await self._server.start(_own_address(address), port)
        except OSError as error:
            raise Fault(
                "master-port-unusable",
                f"Cannot listen for other hosts on {address}:{port} ({error.strerror})",
                "set MASTER_ADDR to this host's address, and leave MASTER_PORT and the next free",
            ) from None

    def close(self) -> None:
        self._server.close()

    async def wait_for_all(self, seconds: float | None) -> list[ShardClient]:
        """The hosts in rank order, once they are all here. None waits without end."""
        try:
            async with asyncio.timeout(seconds):
                while self._missing:
                    log.info(
                        "Waiting for %d more shard(s) to join by `tgi-py shard`", self._missing
                    )
                    self._arrival.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_REMINDER_SECONDS):
                            await self._arrival.wait()
        except TimeoutError:
            raise Fault(
                "hosts-missing",
                f"{self._missing} shard(s) on other hosts did not join again in {seconds:g} s",
                "check those hosts and the network to them, then start the server again",
            ) from None
        self._gathered = sorted(self._members, key=lambda member: member.rank)
        return [member.client for member in self._gathered]

    def dismiss(self) -> None:
        """Tells the gathered hosts to start new shards and join again."""
        for member in self._gathered:
            member.dismissed.set()
        self._members = [member for member in self._members if not member.dismissed.is_set()]

    async def Join(self, stream: Stream[pb.Host, pb.Nothing]) -> None:
        async for host in stream:
            with sending_errors("admitting a host"):
                member = self._enrol(host, str((stream.peer.addr() or [""])[0]))
            try:
                while not member.dismissed.is_set():
                    await stream.send_message(pb.Nothing())
                    with suppress(TimeoutError):
                        async with asyncio.timeout(PULSE_SECONDS):
                            await member.dismissed.wait()
            finally:
                self._members = [other for other in self._members if other is not member]

    @property
    def _missing(self) -> int:
        return self._wanted - sum(member.client.shards for member in self._members)

    def _enrol(self, host: pb.Host, address: str) -> _Member:
        if host.version != __version__:
            raise Fault(
                "version-mismatch",
                f"The server runs tgi-py {__version__}, and this host {host.version}",
                "install the same version on every host",
            )
        if host.shards > self._wanted:
            raise Fault(
                "world-size-wrong",
                f"This host has {host.shards} shards, but the server needs only {self._wanted}",
                "set WORLD_SIZE to the sum of every host's --num-shard",
            )
        if host.shards > self._missing:  # perhaps its own last call, not yet seen to be dead
            raise GRPCError(Status.UNAVAILABLE, "the group is full")
        name, dial = f"Host {host.rank} ({address})", partial(Channel, address, host.port)
        log.info("%s joined with %d shard(s)", name, host.shards)
        client = ShardClient(name, dial, host.shards, credentials(self._settings))
        self._members.append(_Member(host.rank, client))
        self._arrival.set()
        return self._members[-1]


def _own_address(master_addr: str) -> str | None:
    """A name may resolve late, or to a service's address, so for one listen everywhere."""
    try:
        return str(ipaddress.ip_address(master_addr))
    except ValueError:
        return master_addr if master_addr == "localhost" else None
