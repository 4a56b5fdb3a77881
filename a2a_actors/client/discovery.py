"""Fetches an agent's card, and picks the interface to use from it."""

from codecs import BOM_UTF8
from contextlib import closing
from importlib import import_module
from types import MappingProxyType
from typing import NamedTuple

import trio

from ..protocol.card import PROTOCOL_VERSION, AgentCard, AgentInterface
from ..protocol.errors import A2AError, ConfigError, UnsupportedOperation, VersionNotSupported
from .address import Address, redacted
from .calling import hide_secrets, no_answer, standing_headers, with_retries
from .config import AgentConfig
from .dialing import Dialer
from .errors import invalid_response
from .http import HttpClient
from .http_reply import CALL_HEADERS, refusal
from .transport import Transport, decoded

# By binding and version: the module and the class, which are imported when they are first picked.
TRANSPORTS = MappingProxyType({("JSONRPC", PROTOCOL_VERSION): ("jsonrpc", "JsonRpcTransport")})


class FetchedCard(NamedTuple):
    card: AgentCard
    etag: str = ""


class Choice(NamedTuple):
    interface: AgentInterface
    address: Address
    transport: type[Transport]


async def fetch_card(config: AgentConfig, dialer: Dialer, known: FetchedCard | None = None) -> FetchedCard:
    address, limits = config.card_address(), config.limits
    subject = f"The card at {redacted(config.card_url())}"
    headers = [*CALL_HEADERS, *standing_headers(config, PROTOCOL_VERSION)]
    if known and known.etag.isascii() and known.etag:
        headers.append(("if-none-match", known.etag))

    async def attempt() -> FetchedCard:
        with trio.move_on_after(limits.request_timeout), closing(HttpClient(address, dialer)) as http:
            response = await http.start("GET", address, headers)
            await response.read_head()
            if response.status == 304 and known:
                return known
            if response.status in (404, 405):
                hint = (
                    "" if address.target not in config.url else " A URL with a path must be the card's own."
                )
                raise invalid_response(f"{subject} is not there (HTTP status {response.status}).{hint}")
            body = await response.read_all(limits.max_response_bytes)
            if response.status != 200:
                raise refusal(response, body.decode(errors="replace"))
            card = decoded(body.removeprefix(BOM_UTF8), AgentCard, subject)
            return FetchedCard(card, response.header(b"etag"))
        raise no_answer(limits)

    try:
        return await with_retries(attempt, limits, is_repeatable=True)
    except A2AError as error:
        hide_secrets(error, config)
        raise


def choose_interface(config: AgentConfig, card: AgentCard, binding: str | None = None) -> Choice:
    """The card's first interface that can be used, of the newest version (A2A section 8.3.2)."""
    offered = [each for each in card.supported_interfaces if binding in (None, each.protocol_binding)]
    objection: Exception | None = None
    for interface in sorted(offered, key=lambda each: _version(each) != PROTOCOL_VERSION):
        if place := TRANSPORTS.get((interface.protocol_binding, _version(interface))):
            transport = getattr(import_module(f".{place[0]}", __package__), place[1])
            try:
                return Choice(interface, _checked_address(config, interface, transport), transport)
            except (ConfigError, A2AError) as error:
                objection = objection or error
    raise objection or _nothing_in_common(card, offered, binding)


def _version(interface: AgentInterface) -> str:
    return ".".join(interface.protocol_version.split(".")[:2])


def _checked_address(config: AgentConfig, interface: AgentInterface, transport: type[Transport]) -> Address:
    try:
        address = transport.address_of(interface.url)
    except ValueError as error:
        raise invalid_response(f"The URL that the card names {error}.", redacted(interface.url)) from None
    if address.is_loopback and not config.card_address().is_loopback:
        raise invalid_response(
            f"The card of an agent on another machine names {address.origin}, which is this machine. "
            "The agent has to be told its public URL."
        )
    config.check_route(address, "its card")
    return address


def _nothing_in_common(card: AgentCard, offered: list[AgentInterface], binding: str | None) -> A2AError:
    spoken = ", ".join(" ".join(key) for key in TRANSPORTS if binding in (None, key[0]))
    known = {name for name, _ in TRANSPORTS}
    is_version = not card.supported_interfaces or any(each.protocol_binding in known for each in offered)
    error = (VersionNotSupported if is_version else UnsupportedOperation)(
        f"The card offers no interface that the client can use ({spoken or f'it has no {binding}'})."
    )
    error.remote_message = ", ".join(
        f"{each.protocol_binding} {each.protocol_version}" for each in card.supported_interfaces
    )
    return error
