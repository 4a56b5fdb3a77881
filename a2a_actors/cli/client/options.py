"""The options that say which agent a command calls and how, and the connection that they make."""

import os
import ssl
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

import click
from click import Option
from msgspec import structs

from ...client import AgentConfig, ClientLimits, RemoteAgent, connect, load_agents
from ...client.config_file import expanded
from ...client.transports.registry import TRANSPORTS
from ...net.pem import PemContext
from ...net.url import Url
from ...protocol.errors import ConfigError
from ..help import EXISTING_FILE, section

# Their values are the keyword arguments of `open_connection`.
CONNECTION_OPTIONS = section(
    "Connecting to the agent",
    Option(
        ["--config", "config_file"],
        type=click.Path(path_type=Path),
        envvar="A2A_AGENTS",
        show_envvar=True,
        help="The TOML or JSON file of named agents.",
    ),
    Option(
        ["--header", "-H", "headers"],
        multiple=True,
        metavar="'NAME: ${VAR}'",
        help="A header for every request.",
    ),
    Option(["--allow-plaintext-credentials"], is_flag=True, help="Send headers over http to any host."),
    Option(["--ca-file"], type=EXISTING_FILE, help="Trust these certificates in place of the system's."),
    Option(["--cert-file"], type=EXISTING_FILE, help="A client certificate with its key, as PEM."),
    Option(
        ["--card-key", "card_keys"],
        multiple=True,
        metavar="ID=FILE",
        help="A public key, as PEM. One of these must have signed the card.",
    ),
    Option(["--binding"], metavar="|".join(TRANSPORTS), help="In place of the card's first."),
    Option(["--endpoint"], metavar="URL", help="Call this URL in place of the one that the card names."),
    Option(
        ["--streaming/--no-streaming"], default=None, help="Without, poll: for streams that do not arrive."
    ),
    Option(["--tenant"], default="", help="In place of the one that the card names."),
    Option(["--extension", "extensions"], multiple=True, metavar="URI", help="Ask for an extension."),
    Option(["--limit", "limits"], multiple=True, metavar="NAME=VALUE", help="Set a field of ClientLimits."),
)


def open_connection(
    agent: str,
    *,
    config_file: Path | None,
    headers: tuple[str, ...],
    allow_plaintext_credentials: bool,
    limits: tuple[str, ...],
    ca_file: Path | None,
    cert_file: Path | None,
    card_keys: tuple[str, ...],
    **options: Any,
) -> AbstractAsyncContextManager[RemoteAgent]:
    config = config_of(agent, config_file).with_limits(_limits_of(limits))
    for header in headers:
        name, colon, value = header.partition(":")
        if not colon:
            raise ConfigError("--header takes 'NAME: VALUE'.")
        config = config.with_header(name.strip(), expanded(value, "--header"))
    if allow_plaintext_credentials:
        config = config.allowing_plaintext_credentials()
    ssl_context = _ssl_context(ca_file, cert_file)
    return connect(
        config, ssl_context=ssl_context, card_keys=_keys_of(card_keys), look_under_path=True, **options
    )


def is_name(agent: str) -> bool:
    return not any(mark in agent for mark in ":./")


def config_of(agent: str, file: Path | None) -> AgentConfig:
    if is_name(agent):
        # The working directory is never searched, since the file chooses which secrets are sent where.
        file = file or Path(click.get_app_dir("a2a-actors")) / "agents.toml"
        if not file.exists():
            raise ConfigError(
                f"{agent!r} is not a URL, and there is no file {file} to look it up in. "
                "The agent comes first, as in: a2a-actors send localhost:8000 hello"
            )
        return load_agents(file, agent)[agent]
    if "://" not in agent:
        scheme = "https"
        with suppress(ValueError):
            scheme = "http" if Url.parse(f"http://{agent}").is_loopback else scheme
        agent = f"{scheme}://{agent}"
    config = AgentConfig("agent", agent)
    return config.with_bearer_token(token) if (token := os.environ.get("A2A_TOKEN")) else config


def _limits_of(settings: tuple[str, ...]) -> ClientLimits:
    kinds = {field.name: field.type for field in structs.fields(ClientLimits)}
    del kinds["max_wait"], kinds["max_output_bytes"]  # they bound calls that no command makes
    values = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        try:
            values[name] = kinds[name](value)
        except (KeyError, ValueError):
            raise ConfigError(f"--limit takes NAME=NUMBER, with a name from {', '.join(kinds)}.") from None
    return ClientLimits(**values)


def _keys_of(settings: tuple[str, ...]) -> dict[str, bytes] | None:
    try:
        pairs = [setting.rsplit("=", 1) for setting in settings]
        return {key_id: Path(file).expanduser().read_bytes() for key_id, file in pairs} or None
    except ValueError:
        raise ConfigError("--card-key takes ID=FILE.") from None
    except OSError as error:
        raise ConfigError(f"--card-key cannot be read: {error}") from None


def _ssl_context(ca_file: Path | None, cert_file: Path | None) -> ssl.SSLContext | None:
    if not (ca_file or cert_file):
        return None
    context = PemContext(ssl.PROTOCOL_TLS_CLIENT)  # keeps the PEM, which gRPC needs
    context.verify_flags = ssl.create_default_context().verify_flags
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
        else:
            context.load_default_certs()
    except OSError as error:
        raise ConfigError(f"--ca-file must hold certificates as PEM: {error}") from None
    try:
        if cert_file:
            context.load_cert_chain(cert_file)
    except OSError as error:
        raise ConfigError(f"--cert-file must hold both a certificate and its key, as PEM: {error}") from None
    return context
