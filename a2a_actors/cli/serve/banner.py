"""What `a2a-actors serve` prints once it listens."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ...protocol.card import CARD_PATH, PROTOCOL_VERSION
from ...server.security.identity import ClientCertificates
from .loader import Served
from .observability_options import Seeing

_HELLO = (
    '{"jsonrpc":"2.0","id":1,"method":"SendMessage",'
    '"params":{"message":{"messageId":"1","role":"ROLE_USER","parts":[{"text":"hello"}]}}}'
)


def announce(agents: Sequence[Served], options: Mapping[str, Any], seeing: Seeing, url: str) -> None:
    credentials = ""
    if isinstance(options["authenticator"], ClientCertificates):
        credentials = ' --cert "$CERT" --key "$KEY"'
    elif options["authenticator"] is not None:
        credentials = ' -H "Authorization: Bearer $TOKEN"'
    headers = ("-H", "Content-Type: application/json", "-H", f"A2A-Version: {PROTOCOL_VERSION}")
    for prefix, agent, store in agents:
        is_postgres = store.lower().startswith("postgres")  # its URL may hold a password
        click.echo(f"{agent.card.name} is serving at {url}{prefix}")
        click.echo(f"Card:   {url}{prefix}{CARD_PATH}")
        click.echo(f"Store:  {'PostgreSQL' if is_postgres else store}")
        click.echo(f"Try:    {shlex.join(('curl', url + prefix, *headers, '-d', _HELLO))}{credentials}")
    for line in seeing.announcements(url):
        click.echo(line)
