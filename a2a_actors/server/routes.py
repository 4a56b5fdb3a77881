"""Which agent and which binding answer a request. Nothing here touches a socket."""

import re
from collections.abc import Mapping
from math import inf

import trio

from ..protocol import rest as rest_routes
from ..protocol import websocket as websocket_names
from ..protocol.card import CARD_PATH
from ..protocol.errors import A2AError, ConfigError, MethodNotAllowed, MethodNotFound
from ..runtime.embedded import Runtime
from .bindings import jsonrpc, rest
from .bindings.endpoint import Mount, hints_for
from .bindings.parameters import version_of
from .bindings.websocket import WebSocketRoute
from .card import Cards
from .console.inspector import inspector_routes
from .console.metrics import metrics_routes
from .http.messages import Headers, RequestHead, Response, Route, text_response
from .load import Load
from .options import MAX_WEBSOCKET_CALLS, SiteOptions
from .security.auth import Gate
from .security.origins import Arrival, Exposure, preflight_headers
from .security.rate_limit import RateLimit

HEALTH_PATH = "/healthz"
READINESS_PATH = "/readyz"

_PREFIX = re.compile(r"(/(?!\.)[\w.~-]+)*", re.ASCII)
_OLD_CARD_PATH = "/.well-known/agent.json"
_NO_STORE: Headers = (("cache-control", "no-store"),)
# Anyone may ask for readiness, so the stores are asked no more often than this.
_READINESS_MAX_AGE = 1


class Routes:
    """A `Site`. The first of `runtimes`, which stand by path prefix, counts refusals and sets time limits."""

    def __init__(self, runtimes: Mapping[str, Runtime], exposure: Exposure, options: SiteOptions) -> None:
        if not runtimes:
            raise ConfigError("There is no agent to serve.")
        self.own_url = ""  # by which the site is known if a request names no host
        self._exposure = exposure
        self._is_signed = options.get("card_signer") is not None
        rate = options.get("rate_limit")
        owner, *others = (runtime.service for runtime in runtimes.values())
        self.load = Load(owner.supervisor)
        owner.add_server(self.load)
        for service in others:  # They are served too, but own none of the connections.
            service.add_server(Load(service.supervisor))
        self.gate = Gate(
            owner.supervisor,
            options.get("authenticator"),
            None if rate is None else RateLimit(rate, options.get("rate_burst")),
            is_exposed=exposure.is_exposed,
        )
        mounts = [
            _mount(prefix, runtime, self.gate, self.load, options) for prefix, runtime in runtimes.items()
        ]
        if len({mount.prefix for mount in mounts}) < len(mounts):
            raise ConfigError("Two agents have the same path prefix.")
        self.mounts = sorted(mounts, key=lambda mount: -len(mount.prefix))
        self._readiness = _Readiness(self.mounts)
        self._pages = {
            **metrics_routes(options, exposure, self.gate),
            **inspector_routes(options, exposure, self.gate, mounts),
        }

    def route(self, head: RequestHead) -> Route:
        is_probe = head.path in (HEALTH_PATH, READINESS_PATH) and head.method in ("GET", "HEAD")
        mount = next((m for m in self.mounts if f"{head.path}/".startswith(f"{m.prefix}/")), None)
        path = head.path.removeprefix(mount.prefix) if mount else head.path
        headers: Headers = ()
        try:
            # A prober on the network knows the server by its address alone.
            if is_probe and not self._exposure.is_on_loopback:
                return self._probe(head)
            arrival = self._exposure.receive(head, self.own_url)
            headers = arrival.headers
            if is_probe:
                return self._probe(head)
            if head.path in self._pages and head.method in ("GET", "HEAD"):
                return self._pages[head.path](head, arrival)
            if head.method == "OPTIONS" and "access-control-request-method" in head.headers:
                return _Fixed(Response(204, headers + preflight_headers(head)))
            if mount is None:
                raise MethodNotFound(f"No agent is here. Try {', '.join(m.prefix for m in self.mounts)}.")
            if self._is_signed:  # or anyone could have a card signed that names a host of their own
                arrival = arrival._replace(base_url=self._exposure.fixed_url(head, self.own_url))
            return self._route_to_agent(mount, path, head, arrival)
        except A2AError as error:
            is_json_rpc = mount and path in ("", "/") and head.method == "POST" and error.codes.http == 403
            refuse = jsonrpc.error_response if is_json_rpc else rest.error_response
            return _Fixed(refuse(error, headers + hints_for(error)))

    def _route_to_agent(self, mount: Mount, path: str, head: RequestHead, arrival: Arrival) -> Route:
        if path in ("", "/"):
            if head.method == "POST":
                return jsonrpc.JsonRpcRoute(mount, head, arrival, version_of(head))
            hint = f"This is an A2A agent. POST JSON-RPC here; its card is at {mount.prefix}{CARD_PATH}."
            raise MethodNotAllowed(hint, allow="POST")
        if path == CARD_PATH or (path == _OLD_CARD_PATH and mount.speaks_0_3):
            if head.method not in ("GET", "HEAD"):
                raise MethodNotAllowed("The card can only be read.", allow="GET, HEAD")
            url, varies_by = arrival.base_url + mount.prefix, self._exposure.card_varies_by
            card = mount.cards.respond(head, url, version_of(head), varies_by)
            return _Fixed(Response(card.status, card.headers + arrival.headers, card.body))
        if path == websocket_names.PATH:
            return WebSocketRoute(mount, head, arrival)
        if location := rest_routes.locate(head.method, path):
            return rest.RestRoute(mount, head, arrival, location)
        raise MethodNotFound(f"Nothing is here. The agent's card is at {mount.prefix}{CARD_PATH}.")

    def _probe(self, head: RequestHead) -> Route:
        return self._readiness if head.path == READINESS_PATH else _Fixed(text_response(200, "ok", _NO_STORE))

    def refuse(self, error: A2AError) -> Response:
        return rest.error_response(error, hints_for(error))


def _mount(prefix: str, runtime: Runtime, gate: Gate, load: Load, options: SiteOptions) -> Mount:
    prefix = f"/{prefix.strip('/')}".rstrip("/")
    if not _PREFIX.fullmatch(prefix):
        raise ConfigError(f"The path prefix {prefix!r} may hold only ASCII letters, digits and - _ . ~ /")
    speaks_0_3 = options.get("protocol_0_3", True)
    cards = Cards(runtime.card, gate, options.get("card_signer"), speaks_0_3=speaks_0_3)
    most_calls = options.get("max_websocket_calls", MAX_WEBSOCKET_CALLS)
    return Mount(prefix, runtime.service, cards, gate, load, speaks_0_3, most_calls)


class _Fixed:
    """A route whose response follows from the head, so that no body is read for it."""

    def __init__(self, response: Response) -> None:
        self._response = response

    async def screen(self) -> Response | None:
        return await self.respond(b"")

    async def respond(self, body: bytes) -> Response:
        return self._response

    def refuse(self, error: A2AError) -> Response:
        return self._response


class _Readiness:
    def __init__(self, mounts: list[Mount]) -> None:
        self._services = [mount.service for mount in mounts]
        self._are_stores_up = True
        self._checked = -inf

    async def screen(self) -> Response | None:
        return await self.respond(b"")

    async def respond(self, body: bytes) -> Response:
        if trio.current_time() - self._checked >= _READINESS_MAX_AGE:
            self._checked = trio.current_time()
            self._are_stores_up = all([await service.is_store_up() for service in self._services])
        if any(service.supervisor.stopping for service in self._services):
            return text_response(503, "stopping", _NO_STORE)
        if not self._are_stores_up:
            return text_response(503, "the store does not answer", _NO_STORE)
        return text_response(200, "ready", _NO_STORE)

    def refuse(self, error: A2AError) -> Response:
        return rest.error_response(error, ())
