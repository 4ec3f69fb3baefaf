"""A temporary PostgreSQL server for tests."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from ..core.errors import ConfigError, Unavailable


def _find_bin_directory() -> Path:
    debian_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    directories = [*os.get_exec_path(), Path(sys.executable).parent, *debian_directories]
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(map(str, directories)))):
        raise ConfigError("PostgreSQL's initdb was not found; install PostgreSQL, or add its bin directory to PATH")
    return Path(initdb).resolve().parent


class PostgresServer:
    """A context manager that runs an empty server, whose SQLAlchemy URL is `url`. Raises `ConfigError` without initdb.

    It listens only on a Unix socket in a private directory, so it needs neither a port nor a password.
    """

    def __enter__(self) -> Self:
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        with ExitStack() as cleanup:
            self._directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="reach-pg-"))
            if self._user:
                shutil.chown(self._directory, self._user)
            self._run_program("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--no-locale", "-EUTF8")
            self.start()
            cleanup.callback(self.stop)
            self._cleanup = cleanup.pop_all()
        self.url = f"postgresql://postgres@/postgres?host={self._directory}"
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """Start the server on its existing data, and wait until it is ready. Raises `Unavailable`."""
        options = f"-c listen_addresses='' -c fsync=off -k '{self._directory}'"
        self._run_program("pg_ctl", "start", "--wait", "--log=server.log", f"--options={options}")

    def stop(self) -> None:
        """Stop the server immediately, if it is running. The data is kept."""
        if Path(self._directory, "data", "postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run_program(self, program: str, *arguments: str) -> None:
        command = [str(_find_bin_directory() / program), "--pgdata=data", *arguments]
        result = subprocess.run(command, cwd=self._directory, user=self._user, capture_output=True, text=True)
        if result.returncode:
            log_path = Path(self._directory, "server.log")
            raise Unavailable(f"{program} failed: {result.stderr}{log_path.read_text() if log_path.exists() else ''}")
