"""Agent-Reach's own commands, as child processes."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx

from .ports import LOOPBACK
from .process import Process

# -P keeps the working directory off the import path: a user's own modules must not shadow a library.
CLI_COMMAND = (sys.executable, "-P", "-m", "agent_reach")


class WorkerProcess(Process):
    """`agent-reach worker`, with the configuration at `config_path`."""

    ready_message = '"worker_ready"'

    def __init__(self, config_path: Path, log_path: Path, env: Mapping[str, str] | None = None) -> None:
        super().__init__("The worker", [*CLI_COMMAND, "worker", "--config", str(config_path)], log_path, env)


class GatewayProcess(Process):
    """`agent-reach gateway` on `port`, with the configuration at `config_path`."""

    def __init__(self, config_path: Path, port: int, log_path: Path, env: Mapping[str, str] | None = None) -> None:
        self.url = f"http://{LOOPBACK}:{port}"
        command = [*CLI_COMMAND, "gateway", "--config", str(config_path), "--port", str(port)]
        super().__init__("The gateway", command, log_path, env)

    def is_ready(self) -> bool:
        """Return whether `/healthz` responds with 200."""
        try:
            # The URL is plain HTTP: `verify=False` only avoids loading the root certificates on each poll.
            return httpx.get(f"{self.url}/healthz", trust_env=False, verify=False).status_code == 200
        except httpx.TransportError:
            return False


class DevProcess(Process):
    """`agent-reach dev`, with the command-line arguments `options`."""

    ready_message = "Agent-Reach is ready."

    def __init__(self, options: Sequence[str], log_path: Path) -> None:
        super().__init__("agent-reach dev", [*CLI_COMMAND, "dev", *options], log_path)

    @property
    def ui_url(self) -> str:
        """The URL of the Temporal UI, parsed from the startup banner."""
        return self.read_output().partition("Temporal UI")[2].split()[0]
