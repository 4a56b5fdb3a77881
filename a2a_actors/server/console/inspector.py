"""The inspector: one page to talk to an agent and watch its actors, for the machine that it runs on.

It gives nobody more than they have. Its files hold no data, it talks through the JSON-RPC binding like any
client, and the actor tree needs the same credentials and names only the caller's own tasks.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from ...actors.inspection import actor_tree
from ...net.url import is_loopback
from ...protocol.codec import encode
from ...protocol.errors import ConfigError, PermissionDenied
from ...protocol.ids import Scope
from ..bindings.endpoint import Mount
from ..http.messages import JSON, RequestHead, Response, Route
from ..options import SiteOptions
from ..security.auth import Gate
from ..security.identity import Identity
from ..security.origins import Arrival, Exposure
from .pages import PRIVATE, Page, Pages

INSPECTOR_PATH = "/inspect"

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    ("content-security-policy", _POLICY),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    *PRIVATE,
)
_FILES = (
    ("", "page.html", "text/html"),
    ("/page.css", "page.css", "text/css"),
    ("/icon.svg", "icon.svg", "image/svg+xml"),
    *((f"/{name}.js", f"{name}.js", "text/javascript") for name in ("page", "calls", "dom", "task", "tree")),
)
_SIGNS_OF_A_PROXY = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def inspector_routes(options: SiteOptions, exposure: Exposure, gate: Gate, mounts: Sequence[Mount]) -> Pages:
    if not options.get("inspect"):
        return {}
    if exposure.is_exposed or exposure.public_url:
        raise ConfigError(
            "The inspector is for this machine only. It needs a loopback --host, and none of --public, "
            "--public-url, --allow-host and --trusted-proxy."
        )

    async def actors(identity: Identity) -> Response:
        # Anonymous callers beside known ones are strangers, whom only their tasks' ids keep apart.
        is_stranger = gate.has_strangers and not identity.caller
        scope = None if is_stranger else Scope(identity.tenant or "", identity.caller)
        agents = [
            {
                "name": mount.service.card.name,
                "description": mount.service.card.description,
                "prefix": mount.prefix,
                "extensions": [e.uri for e in mount.service.card.capabilities.extensions if e.required],
                "tree": actor_tree(mount.service.system, scope),
            }
            for mount in mounts
        ]
        return Response(200, JSON + _HEADERS, encode(agents))

    pages = {f"{INSPECTOR_PATH}/actors": partial(_local_page, gate, actors)}
    for path, name, media_type in _FILES:
        content = (Path(__file__).parent / "static" / name).read_bytes()
        response = Response(200, (("content-type", f"{media_type}; charset=utf-8"), *_HEADERS), content)
        pages[INSPECTOR_PATH + path] = partial(_local_page, None, partial(_fixed, response))
    pages[f"{INSPECTOR_PATH}/"] = pages[INSPECTOR_PATH]
    return pages


async def _fixed(response: Response, _: Identity) -> Response:
    return response


def _local_page(
    gate: Gate | None, make: Callable[[Identity], Awaitable[Response]], head: RequestHead, arrival: Arrival
) -> Route:
    if not is_loopback(head.peer) or any(name in head.headers for name in _SIGNS_OF_A_PROXY):
        raise PermissionDenied("The inspector is for this machine only, and is not served through a proxy.")
    return Page(gate, make, head, arrival)
