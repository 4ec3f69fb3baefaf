"""The SSRF policy: which IP addresses a URL from an agent may reach. `transport` enforces it."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Network = IPv4Network | IPv6Network

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Not public, although `is_global` is True for them in some or all releases of Python 3.11.
_RESERVED_NETWORKS = [
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("192.0.0.0/24"),  # protocol assignments, including Oracle Cloud's metadata service
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("224.0.0.0/4"),  # multicast
    ip_network("2001::/23"),  # protocol assignments, including Teredo
    ip_network("3fff::/20"),  # documentation
]


def _unwrap_ipv4(address: IPv6Address) -> IPv4Address | IPv6Address:
    """Return the IPv4 destination of a NAT64, IPv4-mapped or 6to4 `address`, or else `address` itself."""
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not any(address in network for network in _RESERVED_NETWORKS)


def is_address_allowed(host: str, allowed_networks: Iterable[Network] = ()) -> bool:
    """Return whether the IP address `host` is public or in `allowed_networks`. A non-standard form is neither."""
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        address = _unwrap_ipv4(address)
    return _is_public(address) or any(address in network for network in allowed_networks)
