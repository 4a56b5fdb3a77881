"""The `a2a-actors` command."""

from importlib import import_module
from types import MappingProxyType

import click

# Each command's module is imported when it is needed, so that serving does not load the client.
_MODULES = MappingProxyType(
    {
        "serve": "serve.command",
        **dict.fromkeys(("send", "chat", "watch"), "client.send"),
        **dict.fromkeys(("card", "get", "list", "cancel"), "client.tasks"),
        "admin": "admin.commands",
        "mcp": "mcp",
    }
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        members = vars(import_module(f".{_MODULES[cmd_name]}", __name__)).values()
        return next(each for each in members if isinstance(each, click.Command) and each.name == cmd_name)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="a2a-actors")
def main() -> None:
    """Serve and call agents that speak A2A."""
