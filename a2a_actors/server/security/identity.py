"""Credentials, identities, and the built-in authenticators. Nothing here depends on a binding."""

import hashlib
import re
from collections.abc import Mapping
from math import inf
from typing import Any, Protocol, final

from msgspec import Struct

from ...protocol.card import (
    APIKeySecurityScheme,
    HTTPAuthSecurityScheme,
    MutualTlsSecurityScheme,
    SecurityScheme,
)
from ...protocol.errors import ConfigError, Unauthenticated

_API_KEY_HEADER = "X-API-Key"
_TOKEN = re.compile(r"[!-~]+")


@final
class Credentials(Struct, frozen=True):
    """The parts of a request that may identify its sender."""

    headers: Mapping[str, str]  # by lower-case name
    address: str = ""  # the client's, behind any trusted proxy
    certificate: Mapping[str, Any] | None = None  # verified by TLS; in the form of `SSLSocket.getpeercert`

    @property
    def bearer_token(self) -> str:
        """Empty if there is none."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""

    def __repr__(self) -> str:
        return f"Credentials(address={self.address!r})"


@final
class Identity(Struct, frozen=True):
    """An empty `caller` is anonymous. It is held to `tenant`, "" included, or may name any if that is None.

    For `valid_for` seconds, the same credentials on the same connection are not checked again.
    """

    caller: str
    tenant: str | None = None
    valid_for: float = 0


class Authenticator(Protocol):
    @property
    def security_schemes(self) -> Mapping[str, SecurityScheme]:
        """For the card and the challenge. Any one of them must be enough."""

    async def authenticate(self, credentials: Credentials) -> Identity:
        """Raise Unauthenticated, PermissionDenied or Unavailable to refuse. The caller reads the message."""


@final
class Tokens:
    """Fixed tokens, sent as a bearer token or as `X-API-Key`.

    `callers` has each caller's token, or a list of them while one replaces another. `tenants` has such a
    table for each tenant, whose callers are held to it and nobody else may name.
    """

    def __init__(
        self,
        callers: Mapping[str, str | list[str]] | None = None,
        *,
        tenants: Mapping[str, Mapping[str, str | list[str]]] | None = None,
    ) -> None:
        # By digest, so that the time of a look-up says nothing about a token.
        self._identities: dict[bytes, Identity] = {}
        for tenant, table in (("" if tenants else None, callers or {}), *(tenants or {}).items()):
            for caller, tokens in table.items():
                for token in tokens if isinstance(tokens, list) else [tokens]:
                    self._add(Identity(caller, tenant, inf), token)
        if not self._identities:
            raise ConfigError('There is no token, so nobody could call. Add one: caller = "token"')

    def _add(self, identity: Identity, token: object) -> None:
        if not (identity.caller and f"{identity.caller}{identity.tenant}".isprintable()):
            raise ConfigError("The name of each caller and tenant must be printable, and not empty.")
        if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise ConfigError(
                f"The token of {identity.caller!r} must be a string of printable ASCII, without spaces."
            )
        first = self._identities.setdefault(_digest(token), identity)
        if first != identity:
            raise ConfigError(f"{first.caller!r} and {identity.caller!r} have the same token.")

    @property
    def security_schemes(self) -> Mapping[str, SecurityScheme]:
        api_key = APIKeySecurityScheme(location="header", name=_API_KEY_HEADER)
        return {
            "bearer": SecurityScheme(http_auth_security_scheme=HTTPAuthSecurityScheme(scheme="Bearer")),
            "apiKey": SecurityScheme(api_key_security_scheme=api_key),
        }

    async def authenticate(self, credentials: Credentials) -> Identity:
        token = credentials.bearer_token or credentials.headers.get(_API_KEY_HEADER.lower())
        if not token:
            raise Unauthenticated(f"Send a token, as Authorization: Bearer TOKEN or as {_API_KEY_HEADER}.")
        identity = self._identities.get(_digest(token))
        if identity is None:
            raise Unauthenticated("The token is not known here.")
        return identity


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


@final
class ClientCertificates:
    """The caller is the common name of its TLS certificate, or else its first alternative name."""

    @property
    def security_schemes(self) -> Mapping[str, SecurityScheme]:
        return {"mtls": SecurityScheme(mtls_security_scheme=MutualTlsSecurityScheme())}

    async def authenticate(self, credentials: Credentials) -> Identity:
        certificate = credentials.certificate or {}
        names = [
            value for group in certificate.get("subject", ()) for key, value in group if key == "commonName"
        ]
        names += [
            value for kind, value in certificate.get("subjectAltName", ()) if kind in ("URI", "DNS", "email")
        ]
        if not names:
            raise Unauthenticated("Connect with a client certificate that names the caller.")
        return Identity(names[0], valid_for=inf)
