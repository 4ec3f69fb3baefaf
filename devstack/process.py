"""A child process that cannot outlive its parent."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Self

from ..core.errors import ReachError

START_TIMEOUT_SECONDS = 90
STOP_TIMEOUT_SECONDS = 30
# The watchdog's stdin closes however the parent exits, even by SIGKILL. It then kills its own process group (`0`).
_WATCHDOG_COMMAND = ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"]


class StartError(ReachError):
    """A local server could not start."""

    code = "start_failed"


def find_program(name: str, install_url: str) -> str:
    """Return the path of the program `name`. Raises `StartError`, which points to `install_url`, if it is missing.

    It searches PATH, then the directory of the running Python, so a virtual environment need not be activated.
    """
    if path := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent):
        return path
    raise StartError(f"`{name}` is not on PATH; install it: {install_url}")


class Process:
    """Runs `command` with the additional variables `env`, and appends its output to `log_path`. It can be restarted.

    As a context manager it starts on entry and stops on exit.
    """

    ready_message = ""  # the text in the output that signals readiness
    _child: Popen[bytes] | None = None
    _watchdog: Popen[bytes] | None = None
    _run_log_offset = 0

    def __init__(self, name: str, command: Sequence[str], log_path: Path, env: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.command = list(command)
        self.log_path = log_path
        self.env = dict(env or {})

    @property
    def pid(self) -> int:
        """The process ID of the latest run."""
        assert self._child, f"{self.name} was never started"
        return self._child.pid

    @property
    def is_running(self) -> bool:
        """Whether the process was started and has not exited."""
        return self._child is not None and self._child.poll() is None

    @property
    def returncode(self) -> int | None:
        """The exit status of the latest run, or None if it is running or was never started."""
        return self._child.poll() if self._child else None

    def read_output(self, *, all_runs: bool = False) -> str:
        """Return the stdout and stderr of the latest run, or with `all_runs`, of every run."""
        if not self.log_path.exists():
            return ""
        with self.log_path.open("rb") as log_file:
            log_file.seek(0 if all_runs else self._run_log_offset)
            return log_file.read().decode(errors="replace")

    def is_ready(self) -> bool:
        """Return whether the latest run has finished starting."""
        return self.ready_message in self.read_output()

    def spawn(self) -> None:
        """Start the process unless it is running. It does not wait, so that several can start concurrently."""
        if self.is_running:
            return
        self.kill()
        self._watchdog = Popen(_WATCHDOG_COMMAND, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0)
        with self.log_path.open("ab") as log_file:
            self._run_log_offset = log_file.tell()
            self._child = Popen(
                self.command,
                stdin=DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | self.env,
                process_group=self._watchdog.pid,
            )

    def wait_until_ready(self) -> None:
        """Block until `is_ready`. Raises `StartError` if the process exits first, or after `START_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.is_ready():
            if not self.is_running:
                raise self._create_start_error(f"exited with status {self.returncode} before it was ready")
            if time.monotonic() > deadline:
                raise self._create_start_error(f"was not ready after {START_TIMEOUT_SECONDS} s")
            time.sleep(0.02)

    def start(self) -> None:
        """Start the process unless it is running, and wait until it is ready. Raises `StartError`."""
        start_processes([self])

    def send_signal(self, signal_number: int) -> None:
        """Send `signal_number` to the process, if it is running."""
        if self._child:
            self._child.send_signal(signal_number)

    def suspend(self) -> None:
        """Send SIGSTOP."""
        self.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        """Send SIGCONT."""
        self.send_signal(signal.SIGCONT)

    def terminate(self) -> None:
        """Send SIGTERM, and resume the process in case it is suspended. It does not wait."""
        self.send_signal(signal.SIGTERM)
        self.resume()

    def wait(self, timeout: float = STOP_TIMEOUT_SECONDS) -> int:
        """Return the exit status once the process exits. Raises `TimeoutExpired` after `timeout` seconds."""
        assert self._child, f"{self.name} was never started"
        return self._child.wait(timeout)

    def stop(self) -> None:
        """Send SIGTERM, then SIGKILL if the process is still running after `STOP_TIMEOUT_SECONDS`."""
        stop_processes([self])

    def kill(self) -> None:
        """Send SIGKILL to the process and its descendants, and wait for it to exit."""
        if self._watchdog:
            self.send_signal(signal.SIGKILL)
            self._watchdog.communicate()
            self._watchdog = None
        if self._child:
            self._child.wait()

    def _create_start_error(self, reason: str) -> StartError:
        last_lines = "\n".join(self.read_output().splitlines()[-15:])
        return StartError(f"{self.name} {reason}. Last lines of {self.log_path}:\n{last_lines}")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start_processes(processes: Sequence[Process]) -> None:
    """Start `processes` concurrently, and wait until all are ready. On `StartError`, kill those that it started."""
    stopped = [process for process in processes if not process.is_running]
    try:
        for process in stopped:
            process.spawn()
        for process in processes:
            process.wait_until_ready()
    except BaseException:
        for process in stopped:
            process.kill()
        raise


def stop_processes(processes: Sequence[Process]) -> None:
    """Send SIGTERM to all of `processes`, then SIGKILL to those still running after `STOP_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    running = [process for process in processes if process.is_running]
    try:
        for process in running:
            process.terminate()
        for process in running:
            with suppress(TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
