"""A local Temporal server on a SQLite file."""

import subprocess
from pathlib import Path

from ..core import search_attributes
from .ports import LOOPBACK, find_free_port
from .process import START_TIMEOUT_SECONDS, Process, find_program
from .ui_proxy import ensure_ui_proxy

NAMESPACE_RETENTION = "168h"
_DYNAMIC_CONFIG_VALUES = (
    "history.transferProcessorMaxPollRPS=1000",
    "history.timerProcessorMaxPollRPS=200",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    # By default, list and count calls are limited to 10 per second.
    "frontend.namespaceRPS.visibility=500",
    # By default, no timer fires in less than a second.
    'history.timerProcessorMaxTimeShift="50ms"',
    # The retention period is set after startup, and must take effect before a worker can start.
    'system.namespaceCacheRefreshInterval="250ms"',
)


class LocalTemporal(Process):
    """Listens on `host` and `port`, with its database and log in `directory`. Raises `StartError` if not installed.

    With `ui_port` it serves the Temporal UI, which decodes payloads at `codec_url`.
    """

    ready_message = "Metrics:"  # printed once the server responds and the search attributes are registered

    def __init__(
        self,
        directory: Path,
        port: int,
        host: str = LOOPBACK,
        *,
        namespace: str = "default",
        ui_port: int | None = None,
        codec_url: str | None = None,
    ) -> None:
        self.address = f"{host}:{port}"
        self.port = port
        self.namespace = namespace
        self.ui_url = f"http://{LOOPBACK}:{ui_port}" if ui_port else None
        self._ui_port = ui_port
        self._upstream_ui_port = find_free_port() if ui_port else None
        command = [find_program("temporal", "https://docs.temporal.io/cli"), "server", "start-dev"]
        command += ["--ip", host, "--port", str(port), "--namespace", namespace]
        command += ["--db-filename", str(directory / "temporal.db")]
        command += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"]
        command += ["--ui-ip", LOOPBACK, "--ui-port", str(self._upstream_ui_port)] if ui_port else ["--headless"]
        command += ["--ui-codec-endpoint", codec_url] if codec_url else []
        command += [f"--dynamic-config-value={value}" for value in _DYNAMIC_CONFIG_VALUES]
        command += [f"--search-attribute={name}={type_name}" for name, type_name in search_attributes.TYPES.items()]
        super().__init__("Temporal", command, directory / "temporal.log", {"GOGC": "400"})

    def wait_until_ready(self) -> None:
        """Wait for the server, then set its retention period and start the UI proxy. Raises `StartError`."""
        super().wait_until_ready()
        command = [self.command[0], "operator", "namespace", "update", "--retention", NAMESPACE_RETENTION]
        command += ["--address", self.address, "--namespace", self.namespace]
        # A profile or TEMPORAL_* variables that are meant for another server must not apply to this one.
        env = {"HOME": str(self.log_path.parent)}
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=START_TIMEOUT_SECONDS)
        if result.returncode:
            raise self._create_start_error(f"rejected the retention period: {result.stderr.strip()}")
        if self._ui_port:
            ensure_ui_proxy(self._ui_port, self._upstream_ui_port)
