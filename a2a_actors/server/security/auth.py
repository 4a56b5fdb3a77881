"""Lets calls in: authenticates them, and holds each caller to its rate. The same for every transport."""

from collections.abc import Hashable, Mapping
from ipaddress import ip_network
from math import inf

import trio
from msgspec import structs

from ...actors.supervisor import Supervisor, logger
from ...protocol.card import SecurityScheme
from ...protocol.errors import A2AError, InternalError, Unavailable
from ...runtime.caller import Call
from ..overload import Pressure
from .identity import Authenticator, Credentials, Identity
from .rate_limit import RateLimit

_ANONYMOUS = Identity("", valid_for=inf)


class Gate:
    """If `is_exposed`, anonymous callers are strangers to each other, not the one local user."""

    def __init__(
        self,
        supervisor: Supervisor,
        authenticator: Authenticator | None,
        rate_limit: RateLimit | None,
        *,
        is_exposed: bool,
    ) -> None:
        self.supervisor = supervisor
        self.rate_limit = rate_limit
        self.pressure = Pressure(supervisor)
        self.has_strangers = is_exposed or authenticator is not None
        self.schemes: Mapping[str, SecurityScheme] = dict(
            authenticator.security_schemes if authenticator else {}
        )
        self.challenge = _challenge(self.schemes)
        self._authenticator = authenticator

    async def identify(self, credentials: Credentials) -> Identity:
        if self._authenticator is None:
            return _ANONYMOUS
        timeout = self.supervisor.limits.read_timeout
        try:
            with self.supervisor.deadline(timeout):
                identity = await self._authenticator.authenticate(credentials)
                if not isinstance(identity, Identity):
                    raise TypeError("authenticate must return an Identity, or raise Unauthenticated.")
                return identity
        except A2AError as error:
            self.supervisor.count("errors", error.codes.reason.lower())
            raise
        except Exception:
            logger.exception("The authenticator raised.")
            raise InternalError("The credentials could not be checked.") from None
        raise Unavailable(f"The credentials could not be checked within read_timeout={timeout:g}.")


class Visit:
    """Calls that come with the same credentials. Write `visit.standing or await visit.admit()` for each."""

    __slots__ = ("_call", "_credentials", "_gate", "_rate_key", "_valid_until", "standing")

    def __init__(self, gate: Gate, credentials: Credentials, call: Call) -> None:
        self._gate = gate
        self._credentials = credentials
        self._call = call
        self._valid_until = -inf
        self._rate_key: Hashable = None
        self.standing: Call | None = None  # set once there is nothing left to check

    async def admit(self) -> Call:
        gate = self._gate
        now = trio.current_time()
        if now >= self._valid_until:
            identity = await gate.identify(self._credentials)
            self._valid_until = now + identity.valid_for
            self._call = structs.replace(
                self._call,
                caller=identity.caller,
                tenant=identity.tenant,
                is_stranger=gate.has_strangers and not identity.caller,
            )
            if gate.rate_limit is not None:
                address = self._credentials.address
                self._rate_key = (
                    (identity.tenant, identity.caller) if identity.caller else _subscriber_line(address)
                )
            elif identity.valid_for == inf:
                self.standing = self._call
        if gate.rate_limit is not None:
            try:
                gate.rate_limit.spend(self._rate_key, now)
            except A2AError:
                gate.supervisor.count("errors", "rate_limited")
                raise
        return self._call


def _subscriber_line(address: str) -> str:
    """One IPv6 host has a whole /64 to choose its address from."""
    return str(ip_network((address.partition("%")[0], 64), strict=False)) if ":" in address else address


def _challenge(schemes: Mapping[str, SecurityScheme]) -> str:
    names = [
        scheme.http_auth_security_scheme.scheme if scheme.http_auth_security_scheme else "Bearer"
        for scheme in schemes.values()
        if not (scheme.api_key_security_scheme or scheme.mtls_security_scheme)
    ]
    # A 401 must have a challenge (RFC 9110, section 15.5.2), also where HTTP has no scheme for it.
    return ", ".join(f'{name} realm="a2a"' for name in dict.fromkeys(names or ["A2A"]))
