"""What a host's spelling says of where it is. No name is ever resolved."""

from ipaddress import IPv4Address, IPv6Address, ip_address


def ip_of(host: str) -> IPv4Address | IPv6Address | None:
    """None for a name. An IPv4 address written as IPv6 comes back as IPv4."""
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return ip.ipv4_mapped or ip if isinstance(ip, IPv6Address) else ip


def is_loopback(host: str) -> bool:
    """Whether a connection to it is sure to stay on this machine."""
    if host in ("127.0.0.1", "localhost"):
        return True
    ip = ip_of(host)
    return ip is not None and ip.is_loopback


def is_local_name(host: str) -> bool:
    """Also the names under .localhost, which browsers keep on this machine and a resolver may not."""
    return is_loopback(host) or host.endswith(".localhost")
