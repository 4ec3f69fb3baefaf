"""The `agent-reach` command.

`--help` and shell completion import every command module, so those import the SDK, the servers and other slow modules
only inside functions.
"""

from importlib import import_module
from typing import Any

import click

from ..core.errors import ConfigError, InvalidRequest, ReachError, Unavailable
from .exit_codes import EXIT_BAD_INPUT, EXIT_REFUSED, EXIT_UNAVAILABLE

_COMMAND_NAMES_BY_MODULE = {
    "adapter_commands": ["consume", "mcp"],
    "archive": ["archive"],
    "completion": ["completion"],
    "dev": ["dev", "init"],
    "operator_commands": ["audit", "decide", "pause", "reissue-links", "resume"],
    "request_commands": ["cancel", "events", "items", "list", "status"],
    "route": ["route"],
    "send": ["send"],
    "server_commands": ["check", "doctor", "gateway", "worker"],
    "verify": ["verify"],
}
_MODULES_BY_COMMAND = {name: module for module, names in _COMMAND_NAMES_BY_MODULE.items() for name in names}


class _LazyGroup(click.Group):
    """Imports only the module of the command that is run, and maps a `ReachError` to its exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES_BY_COMMAND:
            return None
        members = vars(import_module(f".{_MODULES_BY_COMMAND[cmd_name]}", __name__)).values()
        return next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ReachError as error:
            click_error = click.ClickException(str(error))
            exit_code = EXIT_UNAVAILABLE if isinstance(error, Unavailable) else EXIT_REFUSED
            click_error.exit_code = EXIT_BAD_INPUT if isinstance(error, ConfigError | InvalidRequest) else exit_code
            raise click_error from None


@click.group(cls=_LazyGroup, name="agent-reach")
@click.version_option(package_name="agent-reach")
def main() -> None:
    """The delivery layer for AI agents."""
