"""The commands that run or check a deployment: `agent-reach worker`, `gateway`, `check` and `doctor`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .exit_codes import EXIT_REFUSED
from .options import config_option, json_option, run_with_asyncio
from .output import print_json, print_result

if TYPE_CHECKING:
    from ..core.config.models import Config

_PORT = click.IntRange(1, 65535)


def _load_validated_config(path: Path) -> "Config":
    """Load the file `path`, and validate the settings of its channels too."""
    from ..channels.registry import parse_channel_settings
    from ..core.config_file import load_config

    config = load_config(path)
    parse_channel_settings(config)
    return config


@click.command("worker")
@config_option
@click.option("--metrics-port", type=_PORT, envvar="REACH_METRICS_PORT", help="Serve /metrics on this port.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True)
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    help="The number of processes; for batches, one per core. Each uses the next metrics port.",
)
def run_workers(config_path: Path, metrics_port: int | None, metrics_host: str, processes: int) -> None:
    """Run a worker, which routes and sends."""
    from .process_group import run_in_processes

    run_process = partial(_run_worker_process, config_path, metrics_port, metrics_host)
    if processes == 1:
        return run_process(0)
    _load_validated_config(config_path)
    raise SystemExit(run_in_processes(run_process, processes))


def _run_worker_process(config_path: Path, metrics_port: int | None, metrics_host: str, process_index: int) -> None:
    import asyncio

    import uvloop

    from ..core.observability.logs import setup_logging
    from ..worker import run_worker

    setup_logging()
    if metrics_port:
        from prometheus_client import start_http_server

        from ..services.telemetry import PROMETHEUS_REGISTRY

        start_http_server(metrics_port + process_index, metrics_host, PROMETHEUS_REGISTRY)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(run_worker(_load_validated_config(config_path)))


@click.command("gateway")
@config_option
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=_PORT, default=8080, show_default=True)
def serve_gateway(config_path: Path, host: str, port: int) -> None:
    """Run the HTTP gateway."""
    from ..core.observability.logs import setup_logging
    from ..gateway.app import run_gateway

    setup_logging()
    run_gateway(_load_validated_config(config_path), host, port)


@click.command("check")
@config_option
@json_option
def check_config(config_path: Path, as_json: bool) -> None:
    """Validate a configuration without starting anything."""
    config = _load_validated_config(config_path)
    sections = {"channels": [*config.channels], "agents": [*config.agents], "people": [*config.people]}
    if as_json:
        return print_json({"valid": True, **sections, "rules": len(config.rules)})
    summary = "; ".join(f"{section}: {', '.join(names) or 'none'}" for section, names in sections.items())
    click.echo(f"{config_path} is valid. It has {summary}; rules: {len(config.rules)}")


@click.command("doctor")
@config_option
@json_option
@run_with_asyncio
async def diagnose_deployment(config_path: Path, as_json: bool) -> None:
    """Check the servers, workers, channels and people, and name the fix for each problem. Sends nothing."""
    from ..services.container import Container
    from ..services.diagnostics import run_diagnostics

    container = await Container.open(_load_validated_config(config_path))
    try:
        results = await run_diagnostics(container.live_config.policy, container.client, container.redis)
    finally:
        await container.close()
    is_healthy, lines = all(result.status != "down" for result in results), []
    for result in results:
        lines.append(f"{result.status:<8} {result.part}: {result.detail}")
        if result.fix:
            lines.append(f"{'':<8} Fix: {result.fix}")
    print_result({"healthy": is_healthy, "findings": results}, as_json, *lines)
    if not is_healthy:
        raise SystemExit(EXIT_REFUSED)
