"""Which of this host's addresses and interfaces lead to the other shards."""

import socket

import psutil


def own_address(master_addr: str) -> str:
    """This host's address on the route to the master. Raises `OSError`."""
    candidates = socket.getaddrinfo(master_addr, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(candidates)  # IPv4 if there is one
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # for UDP this sends nothing, and only chooses a route
        return str(probe.getsockname()[0])


def interface_towards(master_addr: str) -> str | None:
    """The name of the network interface on the route to the master, or None if unknown."""
    try:
        address = own_address(master_addr)
    except OSError:
        return None
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            return name
    return None
