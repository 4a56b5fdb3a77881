"""The seam under which each binding stands: a typed request goes in, typed responses come out.

A transport only translates. Time limits, retries, resuming, and the rules on credentials are all above it.
A new binding is a module with a `Transport` subclass, and a row in `bindings.TRANSPORTS`.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ...net.connect import Dialer
from ...net.http import Headers
from ...net.url import Url
from ...protocol import codec
from ...protocol.errors import InvalidParams, LimitExceeded, ParseError
from ...protocol.requests import Operation
from ..config import ClientLimits
from ..errors import invalid_response, not_a2a

T = TypeVar("T")

# An event's id, if it has one, and a value of the operation's `response_type`.
Item: TypeAlias = tuple[str | None, Any]

# Past what an agent of ours can be set to take, and well inside what the parser can recurse to.
MAX_JSON_DEPTH = 450
EXTENSIONS_HEADER = "a2a-extensions"


class Endpoint(NamedTuple):
    address: Url
    dialer: Dialer
    limits: ClientLimits
    headers: Headers  # for every request, or once for a connection; the credentials are among them


class Reply(ABC):
    """What comes back for one request."""

    @abstractmethod
    async def receive(self) -> list[Item] | None:
        """The responses that have come, none if only a sign of life has, or None at a clean end.

        Raises the agent's error, or ConnectionFailed. Cancelling it must lose nothing.
        """

    @abstractmethod
    def close(self) -> None:
        """Give up on whatever has not come. May be called twice."""


class Transport(ABC):
    @staticmethod
    def address_of(url: str, card: Url) -> Url:
        """Where an interface's URL leads, in a card from the address `card`. Raises ValueError."""
        return Url.parse(url)

    @classmethod
    @abstractmethod
    def open(cls, endpoint: Endpoint) -> AbstractAsyncContextManager["Transport"]: ...

    @abstractmethod
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        """Send a request, and return without waiting for the agent. `headers` are this call's own.

        If nothing has left, a ConnectionFailed says so in `may_have_run`.
        """


def encoded(request: object) -> bytes:
    try:
        return codec.encode_checked(request, MAX_JSON_DEPTH)
    except ValueError as error:
        raise InvalidParams(f"This cannot be sent: {error}.") from None


def decoded(payload: bytes, kind: type[T], subject: str = "The agent's reply") -> T:
    """Read what a peer wrote. Its mistakes are its own, and not those of our request."""
    try:
        if len(payload) > MAX_JSON_DEPTH:
            codec.check_depth(payload, MAX_JSON_DEPTH)
        return codec.decode(payload, kind)
    except ParseError as error:
        raise invalid_response(f"{subject} is not JSON.", error) from None
    except LimitExceeded:
        raise invalid_response(f"{subject} is nested more than {MAX_JSON_DEPTH} levels deep.") from None
    except InvalidParams as error:
        raise not_a2a(subject, error) from None
