"""The inspector: one page to talk to an agent and watch its actors, for the machine that it runs on.

It grants no extra access. Its files hold no data, it talks through the JSON-RPC binding like any client, and
the actor tree needs the same credentials and names only the caller's own tasks.
"""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from ...actors.inspection import actor_tree
from ...net.url import is_loopback
from ...protocol.codec import encode
from ...protocol.errors import ConfigError, PermissionDenied
from ...protocol.ids import Scope
from ..bindings.endpoint import Mount
from ..messages import JSON, NO_SNIFF, NO_STORE, Response
from ..security.access import AccessControl
from ..security.identity import Credentials
from ..security.options import SiteOptions
from ..security.origins import OriginPolicy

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
    *NO_STORE,
    *NO_SNIFF,
)
_FILES = (
    ("", "page.html", "text/html"),
    ("/", "page.html", "text/html"),
    ("/page.css", "page.css", "text/css"),
    ("/icon.svg", "icon.svg", "image/svg+xml"),
    *((f"/{name}.js", f"{name}.js", "text/javascript") for name in ("page", "calls", "dom", "task", "tree")),
)
_SIGNS_OF_A_PROXY = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def inspector_pages(
    options: SiteOptions, policy: OriginPolicy, access: AccessControl, mounts: Sequence[Mount]
) -> dict[str, Callable[[Credentials], Awaitable[Response]]]:
    if not options.get("inspect"):
        return {}
    if policy.is_exposed or policy.public_url:
        raise ConfigError(
            "The inspector is for this machine only. It needs a loopback --host, and none of --public, "
            "--public-url, --allow-host and --trusted-proxy."
        )

    async def actors(credentials: Credentials) -> Response:
        _check_is_local(credentials)
        identity = await access.authenticate(credentials)
        # Strangers share one scope, so naming its tasks would show them each other's.
        scope = None if access.is_stranger(identity) else Scope(identity.tenant or "", identity.caller)
        agents = [
            {
                "name": mount.service.card.name,
                "description": mount.service.card.description,
                "prefix": mount.prefix,
                "extensions": [e.uri for e in mount.service.card.capabilities.extensions if e.required],
                "tree": await actor_tree(mount.service.system, scope),
            }
            for mount in mounts
        ]
        return Response(200, JSON + _HEADERS, encode(agents))

    files = {INSPECTOR_PATH + path: _static_page(name, media_type) for path, name, media_type in _FILES}
    return {**files, f"{INSPECTOR_PATH}/actors": actors}


def _static_page(name: str, media_type: str) -> Callable[[Credentials], Awaitable[Response]]:
    content = (Path(__file__).parent / "static" / name).read_bytes()

    async def page(credentials: Credentials) -> Response:
        _check_is_local(credentials)
        return Response(200, (("content-type", f"{media_type}; charset=utf-8"), *_HEADERS), content)

    return page


def _check_is_local(credentials: Credentials) -> None:
    if not is_loopback(credentials.address) or any(name in credentials.headers for name in _SIGNS_OF_A_PROXY):
        raise PermissionDenied("The inspector is for this machine only, and is not served through a proxy.")
