"""`agent-reach dev` and `agent-reach init`."""

import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path

import click

from ..core.errors import ConfigError

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("dev")
@click.option("--config", "config_path", type=_FILE, help="Default: generated keys, and delivery to a local inbox.")
@click.option("--port", type=click.IntRange(1, 65535), help="The gateway's port.  [default: 8080]")
@click.option(
    "--data",
    "data_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=".agent-reach",
    show_default=True,
    help="The directory that stores requests, keys and logs between runs.",
)
def run_dev_stack(config_path: Path | None, port: int | None, data_directory: Path) -> None:
    """Run Temporal, Redis, a worker and the gateway on this machine."""
    from ..devstack.runner import run_dev

    os.umask(0o077)  # inherited by the servers, so that their files are private too
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run_dev(config_path, port, data_directory, click.echo)


@click.command("init")
@click.option("--config", "config_path", type=_FILE, default="reach.yaml", show_default=True, help="The file to write.")
def write_config(config_path: Path) -> None:
    """Write a commented configuration with new keys. Never overwrites."""
    from ..devstack.config_template import render_initial_config
    from ..devstack.keys import GeneratedKeys

    try:
        descriptor = os.open(config_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise ConfigError(f"{config_path} exists, and is not overwritten; name another file with --config") from None
    except OSError as error:
        raise ConfigError(f"cannot write {config_path}: {error.strerror}") from None
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(render_initial_config(GeneratedKeys.generate()))
    click.echo(f"Wrote {config_path}. It contains secrets, so keep it out of version control. Next:\n")
    click.echo(f"  agent-reach dev --config {shlex.quote(str(config_path))}")
