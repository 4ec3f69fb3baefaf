"""The options that select the gateway and the caller's key, and the SDK client that is built from them."""

import atexit
import gc
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.errors import ConfigError
from .options import CommandFunction

if TYPE_CHECKING:
    from ..starter.sync_client import Reach

_DEFAULT_CONFIG_PATHS = (Path(".agent-reach/reach.yaml"), Path("reach.yaml"))
_RETRY_SECONDS = 3.0


def _create_client(
    url: str | None, api_key: str | None, config_path: Path | None, caller_name: str | None, as_operator: bool
) -> "Reach":
    from ..starter.sync_client import Reach

    if not config_path and (caller_name or not api_key):
        config_path = next((path for path in _DEFAULT_CONFIG_PATHS if path.exists()), None)
    if not config_path:
        return Reach(url, api_key=api_key, retry_for=_RETRY_SECONDS)

    from ..core.config_file import load_config
    from ..core.fields import suggest_name

    config = load_config(config_path)
    agent_keys = {name: agent.key for name, agent in config.agents.items()}
    operator_keys = {name: config.people[name].operator_key for name in config.operators}
    preferred_keys = operator_keys if as_operator else agent_keys
    if caller_name is None and len(preferred_keys) != 1:
        raise ConfigError(f"select the caller with --as; {suggest_name('', preferred_keys)}")
    name = caller_name or next(iter(preferred_keys))
    all_keys = agent_keys | operator_keys if as_operator else operator_keys | agent_keys
    if name not in all_keys:
        raise ConfigError(f"--as: {config_path} has no agent or operator {name!r}; {suggest_name(name, all_keys)}")
    if not (key := all_keys[name]):
        return Reach.temporal(config_path, agent_id=name, retry_for=_RETRY_SECONDS)
    return Reach(url or config.public_url, api_key=key.get_secret_value(), retry_for=_RETRY_SECONDS)


def pass_client(as_operator: bool = False) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds the connection options to a command, and passes it a `Reach` instead of them.

    With `as_operator`, the default caller in a configuration file is its only operator, instead of its only agent.
    """

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @click.option("--url", envvar="REACH_URL", show_envvar=True, help="The gateway's URL.")
        @click.option("--api-key", envvar="REACH_API_KEY", show_envvar=True, help="An agent's or operator's key.")
        @click.option("--config", "path", type=Path, metavar="FILE", help="Read the URL and the key from this file.")
        @click.option("--as", "name", help="The agent or operator whose key to read, if the file has several.")
        @wraps(command)
        def run_command(
            url: str | None, api_key: str | None, path: Path | None, name: str | None, **options: Any
        ) -> None:
            with _create_client(url, api_key, path, name, as_operator) as reach:
                # The final garbage collection, over every imported module, takes longer than most commands.
                atexit.register(gc.freeze)
                command(reach, **options)

        return run_command

    return decorate_command
