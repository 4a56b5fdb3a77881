"""Opens a byte stream to an address: TCP, a proxy's tunnel where the environment names one, and TLS."""

import base64
import os
import ssl
from functools import cached_property
from typing import NamedTuple, final
from urllib.parse import unquote, urlsplit

import h11
import trio

from ..client.config import Secret
from ..client.errors import ConnectionFailed, TimedOut
from ..protocol.errors import ConfigError
from .url import Url

BREAKS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class Proxy(NamedTuple):
    address: Url
    headers: tuple[tuple[str, Secret], ...]


def proxy_for(address: Url) -> Proxy | None:
    """What HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY say. Loopback never goes through a proxy."""
    if address.is_loopback:
        return None
    from urllib import request  # slow to import

    proxies = request.getproxies_environment()
    scheme = "https" if address.is_encrypted else "http"
    scheme = scheme if scheme in proxies else "all"
    if scheme not in proxies or request.proxy_bypass_environment(address.host_and_port, proxies):  # type: ignore[attr-defined]
        return None
    try:
        parts = urlsplit(proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}")
        userinfo, _, host = parts.netloc.rpartition("@")
        proxy = Url.parse(f"{parts.scheme}://{host}")
    except ValueError:
        raise ConfigError(f"{scheme.upper()}_PROXY must be an http:// or https:// URL.") from None
    login = Secret(f"Basic {base64.b64encode(unquote(userinfo).encode()).decode()}")
    return Proxy(proxy, (("proxy-authorization", login),) if userinfo else ())


@final
class Dialer:
    def __init__(self, connect_timeout: float, ssl_context: ssl.SSLContext | None) -> None:
        self._connect_timeout = connect_timeout
        self.ssl_context = ssl_context

    @cached_property
    def _system_ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def open(self, address: Url, proxy: Proxy | None, *, tunnel: bool = True) -> trio.abc.Stream:
        """Raises ConnectionFailed. Without `tunnel`, the stream ends at the proxy."""
        place = address.origin + (f" through the proxy {proxy.address.origin}" if proxy else "")
        try:
            with trio.move_on_after(self._connect_timeout):
                return await self._open(address, proxy, tunnel)
            failure: ConnectionFailed = TimedOut.of(
                f"There was no connection to {place}", "connect_timeout", self._connect_timeout
            )
        except (OSError, trio.BrokenResourceError, h11.RemoteProtocolError) as error:
            cause = first_cause(error)
            failure = ConnectionFailed(f"Cannot connect to {place}: {_explained(cause)}.")
            failure.is_lasting = _is_refusal_by_tls(cause)
        failure.may_have_run = False
        raise failure

    async def _open(self, address: Url, proxy: Proxy | None, tunnel: bool) -> trio.abc.Stream:
        first = proxy.address if proxy else address
        tcp = await trio.open_tcp_stream(first.host, first.port)
        try:
            stream: trio.abc.Stream = tcp
            if proxy is not None:
                stream = await self._secured(stream, first, None)
                if not tunnel:
                    return stream
                await _open_tunnel(stream, address, proxy)
            return await self._secured(stream, address, self.ssl_context)
        except BaseException:
            tcp.socket.close()
            raise

    async def _secured(
        self, stream: trio.abc.Stream, address: Url, context: ssl.SSLContext | None
    ) -> trio.abc.Stream:
        if not address.is_encrypted:
            return stream
        context = context or self._system_ssl_context
        secured = trio.SSLStream(
            stream, context, server_hostname=address.host.removesuffix("."), https_compatible=True
        )
        await secured.do_handshake()
        return secured


async def _open_tunnel(stream: trio.abc.Stream, address: Url, proxy: Proxy) -> None:
    parser = h11.Connection(h11.CLIENT)
    headers = [("host", address.host_and_port), *((name, value.reveal()) for name, value in proxy.headers)]
    request = h11.Request(method="CONNECT", target=address.host_and_port, headers=headers)
    await stream.send_all(parser.send(request) + parser.send(h11.EndOfMessage()))
    while not isinstance(event := parser.next_event(), h11.Response):
        if event is h11.NEED_DATA:
            parser.receive_data(bytes(await stream.receive_some()))
    if not 200 <= event.status_code < 300:
        raise ConnectionError(f"the proxy answered with HTTP status {event.status_code}")


def broken(address: Url, error: BaseException | None = None) -> ConnectionFailed:
    if error is not None and _is_refusal_by_tls(cause := first_cause(error)):
        # In TLS 1.3, a client hears that its certificate was refused only at its first read.
        failure = ConnectionFailed(f"The connection to {address.origin} broke: {_explained(cause)}.")
        failure.is_lasting = True
        return failure
    return ConnectionFailed(f"The connection to {address.origin} broke before the reply was complete.")


def _is_refusal_by_tls(cause: BaseException) -> bool:
    return isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)


def first_cause(error: BaseException) -> BaseException:
    while cause := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__:
        error = cause
    return error


def _explained(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        why = getattr(error, "verify_message", "by this system")
        return f"its certificate is not trusted ({why}). Name a private authority in ssl_context or --ca-file"
    if isinstance(error, ssl.SSLError):
        match error.reason:
            case "WRONG_VERSION_NUMBER":  # OpenSSL's words for a plaintext reply
                hint = ". If the agent does not use TLS, its URL starts with http"
            case "TLSV13_ALERT_CERTIFICATE_REQUIRED":
                hint = ". Give a client certificate in ssl_context or --cert-file"
            case _:
                hint = ""
        return f"TLS failed ({error.reason}){hint}"
    if isinstance(error, OSError):
        number = error.errno or 0  # a resolver's are negative, and not the system's
        return os.strerror(number) if number > 0 else error.strerror or str(error)
    return "the other side broke off"
