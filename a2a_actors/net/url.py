"""URLs and hosts: parsing, printing and telling loopback. No I/O, so no name is ever resolved."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from types import MappingProxyType
from typing import Self, final
from urllib.parse import SplitResult, quote, urlsplit

from msgspec import Struct

HTTP_SCHEMES = ("http", "https")

_DEFAULT_PORTS = MappingProxyType({"http": 80, "ws": 80, "https": 443, "wss": 443})
_HOST = re.compile(r"[a-z0-9_.-]{1,253}|[0-9a-f:.]{2,45}")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_LEGAL_IN_TARGET = "%/?:@!$&'()*+,;=[]"


@final
class Url(Struct, frozen=True):
    scheme: str
    host: str  # ASCII, and without brackets
    port: int
    target: str  # the path and the query, which may be a secret

    @classmethod
    def parse(cls, url: str, schemes: tuple[str, ...] = HTTP_SCHEMES) -> Self:
        """Raises ValueError, whose text quotes nothing of the URL."""
        if not url.isprintable() or " " in url:
            raise ValueError("holds a space or a control character")
        try:
            parts = urlsplit(url)
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise ValueError("has a malformed host or port") from None
        if parts.scheme not in schemes:
            raise ValueError(f"must start with {' or '.join(f'{scheme}://' for scheme in schemes)}")
        if "@" in parts.netloc:
            raise ValueError("must not hold a user or password; put credentials in a header")
        if not _HOST.fullmatch(host) or port == 0:
            raise ValueError("has a malformed host or port" if host else "has no host")
        return cls.from_parts(parts, host)

    @classmethod
    def from_parts(cls, parts: SplitResult, host: str) -> Self:
        """For a caller that has checked the parts and normalized the host by its own rules."""
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(parts.scheme, host, port, quote(target, _LEGAL_IN_TARGET))

    @property
    def is_encrypted(self) -> bool:
        return self.scheme in ("https", "wss")

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def may_be_this_machine(self) -> bool:
        """Wider than `is_loopback`: it also counts spellings such as 127.1 and 0.0.0.0."""
        host = self.host.removesuffix(".")
        host = str(literal_address(host) or host)
        return is_local_name(host) or ((ip := ip_of(host)) is not None and ip.is_unspecified)

    @property
    def host_and_port(self) -> str:
        return host_and_port(self.host, self.port)

    @property
    def authority(self) -> str:
        return self.host_and_port.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @property
    def origin(self) -> str:
        """Safe to print, even if a card named it."""
        return f"{self.scheme}://{self.authority}"

    def __repr__(self) -> str:
        return f"<Url {self.origin}>"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def redacted(url: str) -> str:
    """Without userinfo, query and fragment. It goes by punctuation alone, since the URL may not parse."""
    scheme = found[0] if (found := _SCHEME.match(url)) else ""
    userinfo, at, rest = url.removeprefix(scheme).rpartition("@")
    if "?" in userinfo or "#" in userinfo:
        return f"{scheme}***"  # a password with a ? looks just like a query with an @
    return scheme + ("***@" if at else "") + re.sub(r"(?s)([?#]).*", r"\1***", rest)


def ip_of(host: str) -> IPv4Address | IPv6Address | None:
    """None for a name. An IPv4 address written as IPv6 comes back as IPv4."""
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return ip.ipv4_mapped or ip if isinstance(ip, IPv6Address) else ip


def literal_address(host: str) -> IPv4Address | IPv6Address | None:
    """The address that a host spells, in any of the ways that the system's resolver would read."""
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))  # 127.1, 0x7f000001, 2130706433
    return None


def is_loopback(host: str) -> bool:
    """Whether a connection to it is sure to stay on this machine."""
    if host in ("127.0.0.1", "localhost"):
        return True
    ip = ip_of(host)
    return ip is not None and ip.is_loopback


def is_local_name(host: str) -> bool:
    """Loopback, or a name under .localhost. Browsers keep those local, but a resolver may not."""
    return is_loopback(host) or host.endswith(".localhost")
