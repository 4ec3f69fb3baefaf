"""Runs Temporal, Redis, a worker and the gateway until it is interrupted."""

import json
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..channels.providers.capture import CaptureSettings
from ..channels.registry import parse_channel_settings
from ..core.config_file import parse_config, read_sections
from ..core.errors import ConfigError
from .data_directory import DataDirectory, write_private_file
from .dev_config import build_effective_sections, choose_addresses, ensure_default_config
from .process import start_processes, stop_processes
from .redis import LocalRedis
from .services import DevProcess, GatewayProcess, WorkerProcess
from .temporal import LocalTemporal
from .terminal import JsonLinesTail, format_captured_message, format_log_warning

DEFAULT_DATA_PATH = Path(".agent-reach")


class DevStack:
    """Supervises the processes of `agent-reach dev`, and prints through `echo`.

    The constructor validates the configuration, the ports and the programs, and starts nothing.
    """

    def __init__(self, config_path: Path, port: int | None, directory: DataDirectory, echo: Callable[[str], None]):
        self._directory = directory
        self._echo = echo
        self._config_path = config_path
        self._config_mtime_ns = self._read_config_mtime_ns()
        self._addresses = addresses = choose_addresses(config_path, directory, port)
        self._inbox_tails: dict[Path, JsonLinesTail] = {}
        self._sections = self._write_effective_config()
        self._temporal = LocalTemporal(
            directory.path,
            addresses.temporal.port,
            addresses.temporal.host,
            namespace=addresses.namespace,
            ui_port=addresses.ui_port,
            codec_url=f"{addresses.gateway_url}/codec",
        )
        self._servers = [self._temporal, LocalRedis(directory.path, addresses.redis.port, addresses.redis.host)]
        self._services = [
            WorkerProcess(directory.effective_config_path, directory.path / "worker.log"),
            GatewayProcess(directory.effective_config_path, addresses.gateway_port, directory.path / "gateway.log"),
        ]
        self._log_tails = {service.log_path.stem: JsonLinesTail(service.log_path) for service in self._services}

    def run(self) -> None:
        """Start the processes, and supervise them until an exception such as `KeyboardInterrupt` stops them."""
        with ExitStack() as cleanup:
            for group in (self._servers, self._services):
                cleanup.callback(stop_processes, group)
                start_processes(group)
            cleanup.callback(self._echo, "Stopping after the sends in flight finish...")
            self._echo(self._format_banner())
            while True:
                self._print_new_records()
                self._reload_config_if_changed()
                self._restart_exited_processes()
                time.sleep(0.1)

    def _write_effective_config(self) -> dict[str, Any]:
        """Write and return the sections for the services, and follow the files of their capture channels."""
        sections = build_effective_sections(self._config_path, self._directory, self._addresses)
        channels = parse_channel_settings(parse_config(sections)).values()
        write_private_file(self._directory.effective_config_path, json.dumps(sections, indent=2, ensure_ascii=False))
        inbox_paths = {channel.path for channel in channels if isinstance(channel, CaptureSettings)}
        self._inbox_tails = {path: self._inbox_tails.get(path) or JsonLinesTail(path) for path in inbox_paths}
        return sections

    def _read_config_mtime_ns(self) -> int | None:
        return self._config_path.stat().st_mtime_ns if self._config_path.exists() else None

    def _reload_config_if_changed(self) -> None:
        if (mtime_ns := self._read_config_mtime_ns()) in (self._config_mtime_ns, None):
            return
        # An editor may still be writing the file. A truncated file can be valid, with a different meaning.
        time.sleep(0.3)
        if mtime_ns != self._read_config_mtime_ns():
            return
        self._config_mtime_ns = mtime_ns
        try:
            sections = self._write_effective_config()
        except ConfigError as error:
            self._echo(f"{self._config_path} is invalid, so the last valid version stays in effect:\n{error}")
            return
        if sections != self._sections:
            previous_config, self._sections = parse_config(self._sections), sections
            if not (section_names := previous_config.list_sections_requiring_restart(parse_config(sections))):
                return self._echo(f"{self._config_path} changed; the worker and the gateway reload it.")
            self._echo(f"{', '.join(section_names)} changed; restarting the worker and the gateway.")
            stop_processes(self._services)
            start_processes(self._services)
            self._echo("The new configuration is in effect. Servers keep their addresses until the next start.")

    def _print_new_records(self) -> None:
        for tail in self._inbox_tails.values():
            for record in tail.read_new_records():
                self._echo(format_captured_message(record))
        for service_name, tail in self._log_tails.items():
            for record in tail.read_new_records():
                if line := format_log_warning(service_name, record):
                    self._echo(line)

    def _restart_exited_processes(self) -> None:
        for process in (*self._servers, *self._services):
            if not process.is_running:
                self._echo(f"{process.name} exited with status {process.returncode}; restarting it.")
                process.start()

    def _format_banner(self) -> str:
        url, config_path = self._addresses.gateway_url, self._config_path
        if config_path.resolve() == DataDirectory(DEFAULT_DATA_PATH).default_config_path.resolve():
            setup_command = f"cd {shlex.quote(str(Path.cwd()))}"
        else:
            key_path = (
                config_path if read_sections(config_path).get("agents") else self._directory.effective_config_path
            )
            setup_command = f"export REACH_URL={url} REACH_API_KEY=...  # an agent's key, from {key_path}"
        return f"""\
{DevProcess.ready_message} Ctrl-C stops it and keeps the data.

  Gateway      {url}
  Console      {url}/console  (sign in with an operator_key from the config)
  Temporal UI  {self._temporal.ui_url}
  Temporal     {self._temporal.address}
  Config       {config_path}
  Data, logs   {self._directory.path}

Send a first message from another terminal:

  {setup_command}
  agent-reach send "Hello"
"""


def run_dev(config_path: Path | None, port: int | None, data_path: Path, echo: Callable[[str], None]) -> None:
    """Lock `data_path` and run a `DevStack`. Without `config_path`, it uses a generated configuration.

    Raises `ConfigError` or `StartError`.
    """
    directory = DataDirectory(data_path)
    with directory.acquire_lock():
        DevStack(config_path or ensure_default_config(directory, port), port, directory, echo).run()
