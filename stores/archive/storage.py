"""Stores the archive's files in a local directory or an S3-compatible bucket. Every call blocks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Protocol

from ...core.config.archive import ArchiveConfig, S3Config
from ...core.errors import ConfigError, Unavailable


class ArchiveStorage(Protocol):
    """A store of files whose names are relative paths. Every method raises `Unavailable`."""

    def list_sizes(self, prefix: str) -> dict[str, int]:
        """Return the size in bytes of each file whose name starts with `prefix`."""

    def read(self, name: str, destination: IO[bytes]) -> None:
        """Copy the file `name` to `destination`. A missing file reads as empty."""

    def write(self, name: str, source: IO[bytes]) -> None:
        """Replace the file `name` with the rest of `source`, atomically and durably."""


@dataclass
class LocalDirectoryStorage:
    """An `ArchiveStorage` in the directory `root`."""

    root: Path

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"archive.folder: cannot use {self.root}: {error.strerror}") from None

    def list_sizes(self, prefix: str) -> dict[str, int]:
        """Return the sizes of the files under `prefix`, without the temporary ones, whose names start with a dot."""
        with self._translate_errors():
            paths = (self.root / prefix.rpartition("/")[0]).rglob("[!.]*")
            paths_by_name = {path.relative_to(self.root).as_posix(): path for path in paths if path.is_file()}
            return {name: path.stat().st_size for name, path in paths_by_name.items() if name.startswith(prefix)}

    def read(self, name: str, destination: IO[bytes]) -> None:
        """Copy the file `name`, if it exists, to `destination`."""
        with self._translate_errors(), suppress(FileNotFoundError), (self.root / name).open("rb") as file:
            destination.writelines(file)

    def write(self, name: str, source: IO[bytes]) -> None:
        """Write `source` to a temporary file, and rename that to `name`."""
        path = self.root / name
        with self._translate_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as temporary_file:
                try:
                    temporary_file.writelines(source)
                    temporary_file.flush()
                    os.fsync(temporary_file.fileno())
                    os.replace(temporary_file.name, path)
                finally:
                    Path(temporary_file.name).unlink(missing_ok=True)
            # The rename is durable only once the directory is synced.
            directory_fd = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(directory_fd)
            finally:
                os.close(directory_fd)


class S3Storage:
    """An `ArchiveStorage` in the bucket of `config`. Raises `ConfigError` if boto3 is not installed."""

    def __init__(self, config: S3Config) -> None:
        try:
            import boto3
            from botocore.config import Config as BotoConfig
        except ImportError:
            raise ConfigError("archive.s3: needs boto3; run: pip install 'agent-reach[s3]'") from None
        key_id, secret = config.access_key_id, config.secret_access_key
        self._s3 = boto3.Session().client(
            "s3",
            endpoint_url=config.endpoint_url,
            region_name=config.region,
            aws_access_key_id=key_id and key_id.get_secret_value(),
            aws_secret_access_key=secret and secret.get_secret_value(),
            config=BotoConfig(connect_timeout=5, retries={"mode": "standard"}),
        )
        self._bucket = config.bucket
        self._key_prefix = f"{config.prefix.strip('/')}/".lstrip("/")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            error_code = error.response["Error"]["Code"] if isinstance(error, ClientError) else type(error).__name__
            raise Unavailable(f"archive.s3: cannot use the bucket {self._bucket!r}: {error_code}") from None

    def list_sizes(self, prefix: str) -> dict[str, int]:
        """Return the sizes of the objects under `prefix`."""
        with self._translate_errors():
            paginator = self._s3.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._key_prefix + prefix)
            items = (item for page in pages for item in page.get("Contents", []))
            return {item["Key"].removeprefix(self._key_prefix): item["Size"] for item in items}

    def read(self, name: str, destination: IO[bytes]) -> None:
        """Copy the object `name`, if it exists, to `destination`."""
        with self._translate_errors(), suppress(self._s3.exceptions.NoSuchKey):
            response = self._s3.get_object(Bucket=self._bucket, Key=self._key_prefix + name)
            shutil.copyfileobj(response["Body"], destination)

    def write(self, name: str, source: IO[bytes]) -> None:
        """Upload `source` as the object `name`, in one request."""
        with self._translate_errors():
            self._s3.put_object(Bucket=self._bucket, Key=self._key_prefix + name, Body=source)


def open_storage(config: ArchiveConfig) -> ArchiveStorage:
    """Return the storage that `config` selects. Raises `ConfigError` if its library is missing."""
    if config.s3:
        return S3Storage(config.s3)
    assert config.folder
    return LocalDirectoryStorage(config.folder.expanduser())
