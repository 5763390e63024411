"""Where an image's URL may point: --allow-images-from."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# `is_global` is wrong about some of these in the Python releases that we support.
_NOT_PUBLIC = (
    IPv4Network("192.0.0.0/24"),  # protocol assignments, where Oracle's cloud has its metadata
    IPv4Network("192.88.99.0/24"),  # 6to4 relays
    IPv4Network("168.63.129.16/32"),  # Azure's host agent, a public address in name only
    IPv6Network("2001::/23"),  # protocol assignments, among them Teredo's tunnels
    IPv6Network("2002::/16"),  # 6to4 tunnels, which can end at a private IPv4 address
    IPv6Network("3fff::/20"),  # documentation
)


class AddressAllowlist:
    """Decides whether a connection may be made. A place is `public`, a network or a host's name."""

    def __init__(self, places: Sequence[str]) -> None:
        self._allows_public = "public" in places
        self._networks: list[IPv4Network | IPv6Network] = []
        self._hosts: set[str] = set()
        for place in set(places) - {"public", "none"}:
            try:
                self._networks.append(ip_network(place, strict=False))
            except ValueError:
                self._hosts.add(place.lower().removesuffix("."))

    def may_allow(self, host: str) -> bool:
        """False if no address of `host` could be allowed, so that it need not be looked up."""
        return self._allows_public or bool(self._networks) or self._names(host)

    def allows(self, host: str, address: str) -> bool:
        """`address` is the IP address that the URL's `host` has been resolved to."""
        if self._names(host):
            return True
        try:
            target = _destination(ip_address(address))
        except ValueError:
            return False
        is_listed = any(target in network for network in self._networks)
        return is_listed or (self._allows_public and _is_public(target))

    def _names(self, host: str) -> bool:
        return host.lower().removesuffix(".") in self._hosts


def _destination(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 address stands for, if it does."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    is_special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not is_special
