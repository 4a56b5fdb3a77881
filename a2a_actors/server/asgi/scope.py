"""An ASGI scope as the head of a request, and who may reach an app that does not own its socket. No I/O."""

from collections.abc import MutableMapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

from ...net.url import ip_of, is_loopback
from ...protocol.errors import ConfigError, PermissionDenied
from ..http.messages import RequestHead, joined_headers
from ..options import SiteOptions
from ..security.origins import Arrival, Exposure

Scope: TypeAlias = MutableMapping[str, Any]


class MountedHead(RequestHead, frozen=True):
    root: str = ""  # the path at which the app is mounted, which `path` is without
    is_local: bool = False  # from this machine, to a loopback address


class RawHead(NamedTuple):
    """All of a scope that decides its route, as a key."""

    method: str
    scheme: str
    path: str
    raw_path: bytes | None
    root: str
    query: bytes
    headers: tuple[tuple[bytes, ...], ...]
    client: tuple[Any, ...]
    server: tuple[Any, ...]

    @classmethod
    def of(cls, scope: Scope) -> "RawHead":
        return cls(
            scope.get("method", "GET"),
            scope.get("scheme", "http"),
            scope["path"],
            scope.get("raw_path"),
            scope.get("root_path", ""),
            scope.get("query_string", b""),
            tuple(map(tuple, scope["headers"])),
            tuple(scope.get("client") or ("",)),
            tuple(scope.get("server") or ("",)),
        )

    def parsed(self) -> MountedHead:
        root = self.root.rstrip("/")
        # The raw path tells a slash in an id from one between segments.
        path = self.raw_path.partition(b"?")[0].decode("latin-1") if self.raw_path else quote(self.path, "/:")
        if f"{self.path}/".startswith(f"{root}/"):
            path = "/" + "/".join(path.split("/")[root.count("/") + 1 :])
        fields = [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in self.headers]
        headers = joined_headers(fields)
        headers.pop("content-length", None)
        peer = str(ip_of(self.client[0]) or "")
        return MountedHead(
            self.method,
            path,
            self.query.decode("latin-1"),
            headers,
            self.scheme.replace("ws", "http"),
            peer,
            root=quote(root),
            is_local=is_loopback(self.server[0]) and (not peer or is_loopback(peer)),
        )

    def body_size(self) -> int | None:
        """None if the head does not tell."""
        size = 0 if self.method in ("GET", "HEAD") else None
        for name, value in self.headers:
            if name == b"content-length" and value.isdigit() and len(value) < 20:
                size = int(value)
            elif name == b"transfer-encoding":
                return None
        return size


class MountedExposure(Exposure):
    """Where `serve` judges the address that it listens on, this judges the one that each request came to."""

    def __init__(self, options: SiteOptions) -> None:
        super().__init__("127.0.0.1", options)
        self._from_outside = None
        if options.get("authenticator") or options.get("public"):
            self._from_outside = Exposure("0.0.0.0", options)
            self.is_on_loopback = False
        if options.get("inspect"):
            raise ConfigError("The inspector is served by serve(), not by AsgiApp.")
        if options.get("card_signer") and not self.public_url:
            raise ConfigError("A signed card names one address. Give it as public_url=.")

    def receive(self, head: RequestHead, own_url: str) -> Arrival:
        assert isinstance(head, MountedHead)
        if head.is_local:
            arrival = super().receive(head, own_url)
        elif self._from_outside is not None:
            arrival = self._from_outside.receive(head, own_url)
        else:
            raise PermissionDenied(
                "This agent serves only its own machine, on loopback. Give AsgiApp an authenticator=, "
                "or say that it is meant for all with public=True."
            )
        return arrival._replace(base_url=self._with_root(arrival.base_url, head))

    def fixed_url(self, head: RequestHead, own_url: str) -> str:
        assert isinstance(head, MountedHead)
        return self._with_root(self.public_url, head)

    def _with_root(self, base_url: str, head: MountedHead) -> str:
        """A public URL with a path is that of the mount itself."""
        return base_url if self.public_url.count("/") > 2 else base_url + head.root
