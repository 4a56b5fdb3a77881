"""Which addresses a webhook may have. Pure: no name is resolved here."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import TypeAlias
from urllib.parse import urlsplit

from ..net.url import HTTP_SCHEMES, Url, is_local_name, literal_address
from ..protocol.errors import ConfigError, InvalidParams

Address: TypeAlias = IPv4Address | IPv6Address

_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9_])?")
# Stricter than the resolver and `ipaddress`, which accept any text after a space or in a zone.
_IPV6 = re.compile(r"[0-9a-f:.]+(%[\w.-]+)?", re.ASCII)
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Not public, though `is_global` says otherwise on some supported Pythons. The last is a cloud's host agent.
_ALSO_PRIVATE = (IPv4Network("192.0.0.0/24"), IPv4Network("192.88.99.0/24"), IPv4Network("168.63.129.16/32"))
_LOOPBACK = (IPv4Address("127.0.0.1"), IPv6Address("::1"))


def parse_target(url: str) -> Url:
    """Laxer than `Url.parse` about spaces and IPv6 zones. No error quotes the URL, which may be secret."""
    try:
        parts = urlsplit(url.strip())
        host, port = _ascii_host(parts.hostname or ""), parts.port
    except ValueError:
        raise InvalidParams("The webhook's url is not a valid URL.") from None
    if port == 0:
        raise InvalidParams("The webhook's url must not have port 0.")
    is_host = _HOST_NAME.fullmatch(host) or (_IPV6.fullmatch(host) and literal_address(host))
    if parts.scheme not in HTTP_SCHEMES or not is_host:
        raise InvalidParams("The webhook's url must be http or https, with a host.")
    if parts.username is not None:
        raise InvalidParams("The webhook's url must not hold credentials. Put them in `authentication`.")
    return Url.from_parts(parts, host)


def _ascii_host(host: str) -> str:
    return host.encode("idna").decode().lower().removesuffix(".")


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not (address.is_multicast or any(address in n for n in _ALSO_PRIVATE))
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if carried := address.ipv4_mapped or address.sixtofour:
        return is_public(carried)
    return address in _GLOBAL_UNICAST and address.is_global


class AddressPolicy:
    """Public addresses, and whatever `allowed` names: hosts, addresses and CIDR ranges."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        names, networks = set(), []
        for entry in [allowed] if isinstance(allowed, str) else allowed:
            try:
                networks.append(ip_network(entry.strip().strip("[]"), strict=False))
            except ValueError:
                names.add(_allowed_name(entry))
        self._names, self._networks = frozenset(names), tuple(networks)

    def admits(self, host: str, address: Address) -> bool:
        """Whether `host` may be called at this address."""
        plain = getattr(address, "ipv4_mapped", None) or address
        return is_public(address) or host in self._names or any(plain in net for net in self._networks)

    def check(self, host: str) -> None:
        """Refuse what can be seen to be wrong without a look-up."""
        known: tuple[Address, ...] = ()
        if literal := literal_address(host):
            known = (literal,)
        elif is_local_name(host):
            known = _LOOPBACK
        if known and not any(self.admits(host, address) for address in known):
            raise InvalidParams(
                f"The webhook's host {host!r} is not public. The agent's operator can admit it "
                "with --allow-webhook, or allow_webhooks= in Python."
            )


def _allowed_name(entry: str) -> str:
    with suppress(ValueError):
        if _HOST_NAME.fullmatch(name := _ascii_host(entry.strip())):
            return name
    raise ConfigError(
        f"An allowed webhook is a host, an address or a CIDR range, with no port, not {entry!r}."
    )
