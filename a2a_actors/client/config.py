"""One remote agent: where it is, what is sent to it, and the limits on calling it.

A header's value is a `Secret` from the moment it gets here until it is written to a socket.
"""

import dataclasses
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, final

from msgspec import structs

from ..limits import KiB, Limits, MiB
from ..net.url import Url, redacted
from ..protocol.card import CARD_PATH
from ..protocol.errors import ConfigError
from .transports.registry import TRANSPORTS, bindings_called

TOOL_PREFIX = "a2a__"

# Model APIs take tool names of up to 64 of these characters.
_LONGEST_NAME = 64 - len(TOOL_PREFIX)
_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{_LONGEST_NAME}}}")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]+")
_OUR_HEADERS = frozenset(
    {
        *("a2a-version", "idempotency-key", "last-event-id"),
        *("accept", "accept-encoding", "content-type", "content-length", "transfer-encoding"),
        *("connection", "host", "upgrade"),
        *("sec-websocket-key", "sec-websocket-version", "sec-websocket-protocol", "sec-websocket-extensions"),
    }
)


@final
class Secret:
    """A string that does not show when it is printed."""

    __slots__ = ("_value",)

    def __init__(self, value: "str | Secret") -> None:
        self._value: str = value._value if isinstance(value, Secret) else value

    def reveal(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return "Secret(***)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)


def is_header_value(value: object) -> bool:
    return isinstance(value, str) and bool(_HEADER_VALUE.fullmatch(value.strip()))


def complaint_about(headers: Mapping[str, str | Secret]) -> str:
    """What is wrong with headers that a user gave, if anything. It quotes no value."""
    seen = set()
    for position, (name, value) in enumerate(headers.items(), 1):
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            # Not quoted: the usual mistake is a whole header, value included, given as the name.
            return f"headers: the name of header {position} is not a legal header name"
        if name.lower() in _OUR_HEADERS:
            return f"headers.{name} is set by the client"
        if name.lower() in seen:
            return f"headers.{name} is given twice"
        seen.add(name.lower())
        if not is_header_value(Secret(value).reveal()):
            return f"headers.{name} must be one line of printable ASCII, and not empty"
    return ""


@final
class ClientLimits(Limits, frozen=True, kw_only=True):
    """See docs/client.md for what each field means."""

    may_be_zero: ClassVar[frozenset[str]] = frozenset({"max_retries", "reconnect_timeout"})

    connect_timeout: float = 10
    request_timeout: float = 30
    max_wait: float = 300
    poll_interval: float = 2
    stream_idle_timeout: float = 60
    reconnect_timeout: float = 30
    max_retries: int = 3
    max_response_bytes: int = 8 * MiB
    max_event_bytes: int = 8 * MiB
    max_task_bytes: int = 256 * MiB
    max_unread_bytes: int = 32 * MiB
    max_output_bytes: int = 256 * KiB


_DEFAULT_LIMITS = ClientLimits()


@final
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class AgentConfig:
    """Checked when it is built, but for the rule on plaintext, which a later call in a chain may lift.

    `validate` and `connect` check that.
    """

    name: str
    url: str
    headers: Mapping[str, Secret] = dataclasses.field(hash=False)
    allow_plaintext_credentials: bool
    binding: str | None
    limits: ClientLimits

    def __init__(
        self,
        name: str,
        url: str,
        *,
        headers: Mapping[str, str | Secret] = MappingProxyType({}),
        allow_plaintext_credentials: bool = False,
        binding: str | None = None,
        limits: ClientLimits = _DEFAULT_LIMITS,
    ) -> None:
        if isinstance(headers, Mapping):
            headers = MappingProxyType({key: Secret(value) for key, value in headers.items()})
        vars(self).update(
            name=name,
            url=url,
            headers=headers,
            allow_plaintext_credentials=allow_plaintext_credentials,
            binding=binding,
            limits=limits,
        )
        del url, headers  # so that a traceback with local variables does not show them
        self._check_fields()

    def __repr__(self) -> str:
        return (
            f"AgentConfig({self.name!r}, {redacted(str(self.url))!r}, headers={dict(self.headers)}, "
            f"allow_plaintext_credentials={self.allow_plaintext_credentials}, binding={self.binding!r})"
        )

    def replace(self, **changes: Any) -> "AgentConfig":
        return dataclasses.replace(self, **changes)

    def with_header(self, name: str, value: str | Secret) -> "AgentConfig":
        """It takes the place of any header of that name."""
        value = Secret(value)
        others = {key: secret for key, secret in self.headers.items() if key.lower() != name.lower()}
        return self.replace(headers={**others, name: value})

    def with_bearer_token(self, token: str | Secret) -> "AgentConfig":
        token = Secret(token)
        if not (isinstance(token.reveal(), str) and token.reveal().strip()):
            raise self._mistake("the bearer token is missing or empty")
        return self.with_header("Authorization", Secret(f"Bearer {token.reveal().strip()}"))

    def with_limits(self, limits: ClientLimits) -> "AgentConfig":
        return self.replace(limits=limits)

    def allowing_plaintext_credentials(self) -> "AgentConfig":
        return self.replace(allow_plaintext_credentials=True)

    def card_url(self) -> str:
        """A URL with no path and no query is a base. Any other is the card's own."""
        address = self.card_address()
        return address.origin + address.target

    def card_address(self) -> Url:
        if not isinstance(self.url, str):
            raise self._mistake("url must be a string")
        try:
            address = Url.parse(self.url.strip())
        except ValueError as error:
            complaint = f"url {redacted(self.url)!r} {error}"
        else:
            return structs.replace(address, target=CARD_PATH) if address.target == "/" else address
        raise self._mistake(complaint)  # out here, so that no frame that held the URL is attached

    def validate(self) -> str:
        """Check everything without connecting, and return the card's URL. Raises ConfigError."""
        self.check_route(self.card_address(), "url")
        return self.card_url()

    def _check_fields(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise self._mistake(f"name must be 1 to {_LONGEST_NAME} ASCII letters, digits, - and _")
        if not isinstance(self.allow_plaintext_credentials, bool):
            raise self._mistake("allow_plaintext_credentials must be true or false, without quotes")
        if not isinstance(self.limits, ClientLimits):
            raise self._mistake("limits must be a ClientLimits")
        if not (isinstance(self.binding, str | None) and bindings_called(self.binding)):
            raise self._mistake(f"binding must be one of {', '.join(TRANSPORTS)}")
        if not isinstance(self.headers, Mapping):
            raise self._mistake("headers must be a table of names and values")
        if complaint := complaint_about(self.headers):
            raise self._mistake(complaint)
        self.card_address()

    def check_route(self, address: Url, subject: str) -> None:
        """Raise ConfigError if the headers must not travel to this address."""
        if self.headers and not (
            address.is_encrypted or address.is_loopback or self.allow_plaintext_credentials
        ):
            raise self._mistake(
                f"{subject} leads to {address.origin}, where headers would travel in plaintext; "
                "use TLS, or set allow_plaintext_credentials"
            )

    def _mistake(self, complaint: str) -> ConfigError:
        return ConfigError(f"Agent {redacted(str(self.name))!r}: {complaint}.")
