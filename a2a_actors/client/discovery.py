"""Fetches an agent's card, and picks the interface to use from it."""

from codecs import BOM_UTF8
from contextlib import closing
from typing import NamedTuple

import trio

from ..net.connect import Dialer
from ..net.http import HttpClient, Response
from ..net.url import Url, redacted
from ..protocol.card import CARD_PATH, PROTOCOL_VERSION, AgentCard, AgentInterface
from ..protocol.errors import A2AError, ConfigError, InvalidParams, UnsupportedOperation, VersionNotSupported
from ..protocol.v03.card import card_up
from .config import AgentConfig, is_header_value
from .errors import (
    ConnectionFailed,
    invalid_response,
    no_answer,
    not_a2a,
)
from .retry import hide_secrets, standing_headers, with_retries
from .transports.base import Transport, decoded
from .transports.http import CALL_HEADERS, refusal
from .transports.registry import Binding, bindings_called, version_of


class FetchedCard(NamedTuple):
    card: AgentCard
    etag: str = ""


class Choice(NamedTuple):
    interface: AgentInterface
    address: Url
    transport: type[Transport]


async def fetch_card(config: AgentConfig, dialer: Dialer, known: FetchedCard | None = None) -> FetchedCard:
    address, limits = config.card_address(), config.limits
    subject = f"The card at {redacted(config.card_url())}"
    headers = [*CALL_HEADERS, *standing_headers(config, PROTOCOL_VERSION)]
    if known and is_header_value(known.etag):
        headers.append(("if-none-match", known.etag))

    async def attempt() -> FetchedCard:
        with trio.move_on_after(limits.request_timeout), closing(HttpClient(address, dialer)) as http:
            response = await http.start("GET", address, headers)
            await _read_first_head(response, address)
            if response.status == 304 and known:
                return known
            if response.status in (404, 405):
                hint = _hint_on_path(address)
                raise invalid_response(f"{subject} is not there (HTTP status {response.status}).{hint}")
            body = await response.read_all(limits.max_response_bytes)
            if response.status != 200:
                raise refusal(response.status, response.headers, body.decode(errors="replace"))
            try:
                card = card_up(decoded(body.removeprefix(BOM_UTF8), object, subject))
            except InvalidParams as error:
                raise not_a2a(subject, error) from None
            return FetchedCard(card, response.header(b"etag"))
        raise no_answer(limits)

    try:
        return await with_retries(attempt, limits, is_repeatable=True)
    except A2AError as error:
        hide_secrets(error, config)
        raise


async def _read_first_head(response: Response, address: Url) -> None:
    try:
        await response.read_head()
    except ConnectionFailed as error:
        if not address.is_encrypted:  # a TLS server hangs up on plaintext without a word
            error.args = (f"{error} If the agent uses TLS, its URL starts with https.",)
        raise


def _hint_on_path(address: Url) -> str:
    path = address.target.partition("?")[0].rstrip("/")
    if path.endswith(CARD_PATH):
        return ""
    return f" A URL with a path must be the card's own, such as {address.origin}{path}{CARD_PATH}"


def choose_interface(config: AgentConfig, card: AgentCard) -> Choice:
    """The card's first interface that can be used, of the newest version (A2A section 8.3.2)."""
    wanted = bindings_called(config.binding)
    objection: Exception | None = None
    for interface in sorted(card.supported_interfaces, key=lambda each: version_of(each) != PROTOCOL_VERSION):
        if binding := next((each for each in wanted.values() if each.is_of(interface)), None):
            try:
                transport = binding.load()
                return Choice(interface, _checked_address(config, interface, transport), transport)
            except (ConfigError, A2AError) as error:
                objection = objection or error
    raise objection or _nothing_in_common(card, wanted)


def _checked_address(config: AgentConfig, interface: AgentInterface, transport: type[Transport]) -> Url:
    try:
        address = transport.address_of(interface.url, config.card_address())
    except ValueError as error:
        raise invalid_response(f"The URL that the card names {error}.", redacted(interface.url)) from None
    if address.may_be_this_machine and not config.card_address().may_be_this_machine:
        raise invalid_response(
            f"The card of an agent on another machine names {address.origin}, which is this machine. "
            "The agent has to be told its public URL."
        )
    config.check_route(address, "its card")
    return address


def _nothing_in_common(card: AgentCard, wanted: dict[str, Binding]) -> A2AError:
    offered = {each.protocol_binding for each in card.supported_interfaces}
    is_version = any(each.protocol_binding in offered for each in wanted.values())
    error = (VersionNotSupported if is_version else UnsupportedOperation)(
        f"The card offers no interface that the client can use ({', '.join(wanted)}). See remote_message."
    )
    error.remote_message = ", ".join(
        f"{each.protocol_binding} {each.protocol_version}" for each in card.supported_interfaces
    )
    return error
