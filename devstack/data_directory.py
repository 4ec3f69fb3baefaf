"""The directory in which `agent-reach dev` stores its state between runs."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .keys import GeneratedKeys
from .process import StartError

FORMAT_VERSION = "1"


def write_private_file(path: Path, text: str) -> None:
    """Atomically replace `path` with a file of mode 0600 that contains `text`."""
    temporary_path = path.with_name(f".{path.name}.draft")
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file)
    temporary_path.replace(path)


class DataDirectory:
    """The files under `path`, the value of `--data`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.default_config_path = path / "reach.yaml"  # written once if there is no --config; the user may edit it
        self.effective_config_path = path / "running.json"  # read by the worker and the gateway
        self.inbox_path = path / "inbox.jsonl"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory if needed, and lock it against a second `dev`.

        Raises `StartError` if it is not writable, is already locked, or has another format version.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # A directory with other content keeps its permissions. The files of `dev` are private in either case.
            if not any(self.path.iterdir()):
                self.path.chmod(0o700)
                (self.path / ".gitignore").write_text("*\n")
            lock_file = (self.path / "dev.lock").open("a+")
        except OSError as error:
            raise StartError(f"cannot store data in {self.path}: {error.strerror}; pass another --data") from None
        with lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock_file.seek(0)
                raise StartError(
                    f"another `agent-reach dev` (process {lock_file.read()}) is using {self.path}; "
                    "stop it, or pass another --data"
                ) from None
            lock_file.truncate(0)
            print(os.getpid(), end="", file=lock_file, flush=True)
            self._validate_format_version()
            yield

    def load_keys(self) -> GeneratedKeys:
        """Return the keys that are used unless the configuration has its own. The first call generates them.

        Raises `StartError` if their file is invalid.
        """
        path = self.path / "keys.json"
        if not path.exists():
            write_private_file(path, json.dumps(vars(GeneratedKeys.generate()), indent=2))
        try:
            return GeneratedKeys(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise StartError(f"{path} is not a valid key file; restore it, or pass another --data") from None

    def _validate_format_version(self) -> None:
        path = self.path / "format-version"
        if not path.exists():
            write_private_file(path, FORMAT_VERSION + "\n")
        if (stored_version := path.read_text().strip()) != FORMAT_VERSION:
            raise StartError(
                f"{self.path} has data format {stored_version!r}, and this version reads {FORMAT_VERSION!r}; "
                "upgrade Agent-Reach, or pass another --data"
            )
