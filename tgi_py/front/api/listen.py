"""Claims the ports before the model loads, so that a taken one is told at once."""

import errno
import socket
from dataclasses import dataclass

from tgi_py.errors import Fault
from tgi_py.front.api.limits import STALLED_READER_SECONDS
from tgi_py.settings import Settings

BACKLOG = 2048
LAST_WRITES_SECONDS = 2.0  # for the final events, once a drain has ended every generation


@dataclass(frozen=True, slots=True)
class Listeners:
    """Bound sockets. They refuse connections until the server listens, as TGI's port does."""

    http: socket.socket
    grpc: socket.socket | None


def bind(settings: Settings) -> Listeners:
    """Raises `Fault`."""
    host, grpc_port = settings.hostname, settings.grpc_port
    if grpc_port and grpc_port == settings.port:
        found = f"--port and --grpc-port are both {grpc_port}"
        raise Fault("port-taken", found, "give each a port of its own")
    http = _bind(host, settings.port, "--port")
    return Listeners(http, None if grpc_port is None else _bind(host, grpc_port, "--grpc-port"))


def opened(sock: socket.socket, flag: str = "--port") -> socket.socket:
    """The socket, listening. Raises `Fault`."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # for the next run's sake
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit it: the kernel drops one whose peer has stopped reading.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    try:
        sock.listen(BACKLOG)
    except OSError as error:
        host, port = sock.getsockname()[:2]
        raise _explain(error, host, port, flag) from None
    return sock


def address(sock: socket.socket) -> str:
    """Where a client on this machine finds the socket."""
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            sock.bind((host, port))
        except OSError:
            # The last run's connections may linger. This is only the second try, because it
            # lets another server bind the same port until one of us listens.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.bind((host, port))
    except OSError as error:
        raise _explain(error, host, port, flag) from None
    return sock


def _explain(error: OSError, host: str, port: int, flag: str) -> Fault:
    if error.errno == errno.EADDRINUSE:
        found = f"Port {port} on {host} is taken by another program"
        return Fault("port-taken", found, f"stop that program, or choose another {flag}")
    if error.errno == errno.EACCES:
        found = f"This user may not listen on port {port}"
        return Fault("port-forbidden", found, f"choose a {flag} of 1024 or more")
    found = f"Cannot listen on {host} ({error.strerror})"
    return Fault("bad-hostname", found, "set --hostname to 0.0.0.0 or an address of this machine")
