"""Opens a byte stream to a URL: TCP, a proxy's tunnel where the environment names one, and TLS."""

import base64
import os
import ssl
from contextlib import suppress
from functools import cached_property
from ipaddress import ip_network
from math import inf
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import h11
import trio

from ..protocol.errors import ConfigError
from .errors import ConnectionFailed, connect_timed_out
from .headers import Secret, revealed
from .url import Url, ip_of

STREAM_ERRORS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


class Proxy(NamedTuple):
    url: Url
    headers: tuple[tuple[str, Secret], ...]


def proxy_for(url: Url) -> Proxy | None:
    """What HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY say. Loopback never goes through a proxy."""
    if url.is_loopback:
        return None
    from urllib import request  # slow to import

    proxies = request.getproxies_environment()
    scheme = "https" if url.is_encrypted else "http"
    scheme = scheme if scheme in proxies else "all"
    if scheme not in proxies or request.proxy_bypass_environment(url.host_and_port, proxies):  # type: ignore[attr-defined]
        return None
    if _is_in_a_range(url.host, proxies.get("no", "")):
        return None
    try:
        parts = urlsplit(proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}")
        userinfo, _, host = parts.netloc.rpartition("@")
        proxy = Url.parse(f"{parts.scheme}://{host}")
    except ValueError:
        raise ConfigError(f"{scheme.upper()}_PROXY must be an http:// or https:// URL.") from None
    login = Secret(f"Basic {base64.b64encode(unquote(userinfo).encode()).decode()}")
    return Proxy(proxy, (("proxy-authorization", login),) if userinfo else ())


def _is_in_a_range(host: str, no_proxy: str) -> bool:
    """urllib knows no CIDR ranges. As in curl and Go, a name is not resolved to compare it with one."""
    if (ip := ip_of(host)) is not None:
        for entry in no_proxy.split(","):
            with suppress(ValueError):
                if ip in ip_network(entry.strip(), strict=False):
                    return True
    return False


class Connector:
    """Opens connections with one set of TLS settings. A subclass may choose the route in its own way."""

    def __init__(self, ssl_context: ssl.SSLContext | None = None, connect_timeout: float = inf) -> None:
        self.ssl_context = ssl_context
        self._connect_timeout = connect_timeout

    @cached_property
    def _system_ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def open_for_http(self, url: Url) -> tuple[trio.abc.Stream, Proxy | None]:
        """A stream for HTTP requests, and the proxy that forwards them if the stream ends at one."""
        proxy = None if url.is_encrypted else proxy_for(url)
        return await self.open(url, tunnel=proxy is None), proxy

    async def open(self, url: Url, *, tunnel: bool = True) -> trio.abc.Stream:
        """Raises ConnectionFailed. Without `tunnel`, the stream ends at the proxy, if there is one."""
        proxy = proxy_for(url)
        place = url.origin + (f" through the proxy {proxy.url.origin}" if proxy else "")
        try:
            with trio.move_on_after(self._connect_timeout):
                return await self._open(url, proxy, tunnel)
            failure: ConnectionFailed = connect_timed_out(place, self._connect_timeout)
        except (OSError, trio.BrokenResourceError, h11.RemoteProtocolError) as error:
            cause = root_cause(error)
            failure = ConnectionFailed(f"Cannot connect to {place}: {_describe(cause)}.")
            failure.may_have_run, failure.is_permanent = False, _is_tls_error(cause)
        raise failure  # Raised out here, because the frames of the cause may hold the proxy's login.

    async def _open(self, url: Url, proxy: Proxy | None, tunnel: bool) -> trio.abc.Stream:
        first = proxy.url if proxy else url
        tcp = await trio.open_tcp_stream(first.host, first.port)
        try:
            stream: trio.abc.Stream = tcp
            if proxy is not None:
                stream = await self.start_tls(stream, first, None)
                if not tunnel:
                    return stream
                await _open_tunnel(stream, url, proxy)
            return await self.start_tls(stream, url, self.ssl_context)
        except BaseException:
            tcp.socket.close()
            raise

    async def start_tls(
        self, stream: trio.abc.Stream, url: Url, context: ssl.SSLContext | None
    ) -> trio.abc.Stream:
        """Returns the stream as it is if the URL is not encrypted."""
        if not url.is_encrypted:
            return stream
        context = context or self._system_ssl_context
        tls = trio.SSLStream(
            stream, context, server_hostname=url.host.removesuffix("."), https_compatible=True
        )
        await tls.do_handshake()
        return tls


async def _open_tunnel(stream: trio.abc.Stream, url: Url, proxy: Proxy) -> None:
    parser = h11.Connection(h11.CLIENT)
    headers = revealed([("host", url.host_and_port), *proxy.headers])
    request = h11.Request(method="CONNECT", target=url.host_and_port, headers=headers)
    await stream.send_all(parser.send(request) + parser.send(h11.EndOfMessage()))
    while not isinstance(event := parser.next_event(), h11.Response):
        if event is h11.NEED_DATA:
            parser.receive_data(bytes(await stream.receive_some()))
    if not 200 <= event.status_code < 300:
        raise ConnectionError(f"the proxy answered with HTTP status {event.status_code}")


def connection_broke(url: Url, error: BaseException | None = None) -> ConnectionFailed:
    if error is not None and _is_tls_error(cause := root_cause(error)):
        # In TLS 1.3, a client hears that its certificate was refused only at its first read.
        failure = ConnectionFailed(f"The connection to {url.origin} broke: {_describe(cause)}.")
        failure.is_permanent = True
        return failure
    return ConnectionFailed(f"The connection to {url.origin} broke before the reply was complete.")


def _is_tls_error(cause: BaseException) -> bool:
    return isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)


def root_cause(error: BaseException) -> BaseException:
    while cause := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__:
        error = cause
    return error


def _describe(error: BaseException) -> str:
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
        number = error.errno or 0  # The resolver's codes are negative, and unknown to os.strerror.
        return os.strerror(number) if number > 0 else error.strerror or str(error)
    return "the other side broke off"
