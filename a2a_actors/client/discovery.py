"""Fetches an agent's card, and picks the interface to use from it."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import closing
from typing import Any, final

import trio

from ..net.connect import Connector
from ..net.errors import ConnectionFailed, invalid_response
from ..net.headers import is_header_value
from ..net.http import HttpClient, Response
from ..net.url import Url, redacted
from ..protocol.card import CARD_PATH, PROTOCOL_VERSION, AgentCard, AgentInterface
from ..protocol.errors import A2AError, ConfigError, InvalidParams, UnsupportedOperation, VersionNotSupported
from ..protocol.v03.card import card_up
from ..signatures import verify_card
from .config import AgentConfig, common_headers, secrets_of
from .transports.base import Transport, decoded
from .transports.errors import http_error, not_a2a, redact
from .transports.http import CALL_HEADERS
from .transports.limits import request_timed_out
from .transports.registry import Binding, bindings_named, version_of
from .transports.retry import with_retries


@final
class CardResolver:
    """Holds one agent's card. With `keys`, it accepts only a card that one of them has signed."""

    card: AgentCard  # set by `accept`

    def __init__(self, config: AgentConfig, connector: Connector, keys: Mapping[str, Any] | None) -> None:
        self._config = config
        self._connector = connector
        self._keys = keys
        self._etag = ""

    def verified(self, card: AgentCard) -> AgentCard:
        if self._keys is not None:
            verify_card(card, self._keys)
        return card

    def accept(self, card: AgentCard, etag: str = "") -> AgentCard:
        self.card, self._etag = self.verified(card), etag
        return card

    async def fetch(self) -> AgentCard:
        try:
            return self.accept(*await with_retries(self._download, self._config.limits, is_repeatable=True))
        except A2AError as error:
            redact(error, secrets_of(self._config))
            raise

    async def _download(self) -> tuple[AgentCard, str]:
        url, limits = self._config.parsed_card_url(), self._config.limits
        subject = f"The card at {redacted(self._config.card_url())}"
        headers = [*CALL_HEADERS, *common_headers(self._config, PROTOCOL_VERSION)]
        if is_header_value(self._etag):
            headers.append(("if-none-match", self._etag))
        with trio.move_on_after(limits.request_timeout), closing(HttpClient(self._connector)) as http:
            response = await http.request("GET", url, headers)
            await _read_head(response, url)
            if response.status == 304 and self._etag:
                return self.card, self._etag
            if response.status in (404, 405):
                hint = _hint_on_path(url)
                raise invalid_response(f"{subject} is not there (HTTP status {response.status}).{hint}")
            body = await response.read_all(limits.max_response_bytes)
            if response.status != 200:
                raise http_error(response.status, response.headers, body.decode(errors="replace"))
            try:
                card = card_up(decoded(body.removeprefix(BOM_UTF8), object, subject))
            except InvalidParams as error:
                raise not_a2a(subject, error) from None
            return card, response.header(b"etag")
        raise request_timed_out(limits)


async def _read_head(response: Response, url: Url) -> None:
    try:
        await response.read_head()
    except ConnectionFailed as error:
        if not url.is_encrypted:  # A TLS server closes a plaintext connection without replying.
            error.args = (f"{error} If the agent uses TLS, its URL starts with https.",)
        raise


def _hint_on_path(url: Url) -> str:
    path = url.target.partition("?")[0].rstrip("/")
    if path.endswith(CARD_PATH):
        return ""
    return f" A URL with a path must be the card's own, such as {url.origin}{path}{CARD_PATH}"


def choose_interface(config: AgentConfig, card: AgentCard) -> tuple[AgentInterface, Url, type[Transport]]:
    """The card's first interface that can be used, of the newest version (A2A section 8.3.2)."""
    wanted = bindings_named(config.binding)
    first_error: Exception | None = None
    for interface in sorted(card.supported_interfaces, key=lambda each: version_of(each) != PROTOCOL_VERSION):
        if binding := next((each for each in wanted.values() if each.is_of(interface)), None):
            try:
                transport = binding.load()
                return interface, _checked_url(config, interface, transport), transport
            except (ConfigError, A2AError) as error:
                first_error = first_error or error
    raise first_error or _no_usable_interface(card, wanted)


def _checked_url(config: AgentConfig, interface: AgentInterface, transport: type[Transport]) -> Url:
    try:
        url = transport.parse_url(interface.url, config.parsed_card_url())
    except ValueError as error:
        raise invalid_response(f"The URL that the card names {error}.", redacted(interface.url)) from None
    if url.may_be_this_machine and not config.parsed_card_url().may_be_this_machine:
        raise invalid_response(
            f"The card of an agent on another machine names {url.origin}, which is this machine. "
            "The agent has to be told its public URL."
        )
    config.check_plaintext(url, "its card")
    return url


def _no_usable_interface(card: AgentCard, wanted: dict[str, Binding]) -> A2AError:
    offered = {each.protocol_binding for each in card.supported_interfaces}
    is_version = any(each.protocol_binding in offered for each in wanted.values())
    error = (VersionNotSupported if is_version else UnsupportedOperation)(
        f"The card offers no interface that the client can use ({', '.join(wanted)}). See remote_message."
    )
    error.remote_message = ", ".join(
        f"{each.protocol_binding} {each.protocol_version}" for each in card.supported_interfaces
    )
    return error
