"""`/metrics`, for those who may call the agent under a name, or for the one local user."""

from functools import partial

import trio

from ...protocol.errors import ConfigError, PermissionDenied
from ..http.messages import Response
from ..options import SiteOptions
from ..security.auth import Gate
from ..security.identity import Identity
from ..security.origins import Exposure
from .pages import PRIVATE, Page, Pages

METRICS_PATH = "/metrics"

_HEADERS = (("content-type", "text/plain; version=0.0.4; charset=utf-8"), *PRIVATE)


def metrics_routes(options: SiteOptions, exposure: Exposure, gate: Gate) -> Pages:
    render = options.get("metrics_page")
    if render is None:
        return {}
    if not callable(render):
        raise ConfigError("metrics_page must be a function that returns the page: metrics_page=metrics.page")
    if exposure.is_exposed and options.get("authenticator") is None:
        raise ConfigError(
            "Anyone could read the metrics of a public agent. Authenticate callers, or serve the metrics on "
            "a loopback port of their own (--metrics-port, or prometheus_client.start_http_server)."
        )
    one_at_a_time = trio.CapacityLimiter(1)

    async def make(identity: Identity) -> Response:
        if gate.has_strangers and not identity.caller:
            raise PermissionDenied("The metrics are for authenticated callers.")
        page = await trio.to_thread.run_sync(render, abandon_on_cancel=True, limiter=one_at_a_time)
        return Response(200, _HEADERS, page)

    return {METRICS_PATH: partial(Page, gate, make)}
