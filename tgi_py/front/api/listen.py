"""Binds the ports before the model loads, so that a port in use is reported at once."""

import errno
import socket
from dataclasses import dataclass

from tgi_py.errors import Fault
from tgi_py.front.api.limits import STALLED_READER_SECONDS
from tgi_py.settings import Settings

BACKLOG = 2048
FLUSH_SECONDS = 2.0  # to send the last events, after a drain has ended every generation


@dataclass(frozen=True, slots=True)
class Listeners:
    """Bound sockets. They refuse connections until the server listens, as TGI's port does."""

    http: socket.socket
    grpc: socket.socket | None


def bind(settings: Settings) -> Listeners:
    """Binds the HTTP port, and the gRPC port if there is one. Raises `Fault`."""
    host, grpc_port = settings.hostname, settings.grpc_port
    if grpc_port and grpc_port == settings.port:
        problem = f"--port and --grpc-port are both {grpc_port}"
        raise Fault("port-taken", problem, "give each a port of its own")
    http = _bind(host, settings.port, "--port")
    return Listeners(http, None if grpc_port is None else _bind(host, grpc_port, "--grpc-port"))


def start_listening(sock: socket.socket, flag: str = "--port") -> socket.socket:
    """Makes a bound socket accept connections, and returns it. Raises `Fault`."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # lets a restart bind at once
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit it: the kernel drops one whose peer has stopped reading.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    try:
        sock.listen(BACKLOG)
    except OSError as error:
        host, port = sock.getsockname()[:2]
        raise _translate_error(error, host, port, flag) from None
    return sock


def address(sock: socket.socket) -> str:
    """The `host:port` at which a client on this machine reaches the socket."""
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            sock.bind((host, port))
        except OSError:
            # A previous run's connections may be in TIME_WAIT. SO_REUSEADDR is only the fallback,
            # because it lets a second server bind the same port until one of the two listens.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.bind((host, port))
    except OSError as error:
        raise _translate_error(error, host, port, flag) from None
    return sock


def _translate_error(error: OSError, host: str, port: int, flag: str) -> Fault:
    if error.errno == errno.EADDRINUSE:
        problem = f"Port {port} on {host} is taken by another program"
        return Fault("port-taken", problem, f"stop that program, or choose another {flag}")
    if error.errno == errno.EACCES:
        problem = f"This user may not listen on port {port}"
        return Fault("port-forbidden", problem, f"choose a {flag} of 1024 or more")
    problem = f"Cannot listen on {host} ({error.strerror})"
    return Fault("bad-hostname", problem, "set --hostname to 0.0.0.0 or an address of this machine")
