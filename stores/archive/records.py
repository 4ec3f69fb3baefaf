"""The archive's format: JSON Lines, with one file for each collection and minute.

A record's time determines the only file that can contain it, and files are replaced atomically. So no crash, retry
or concurrent writer can store a record twice.
"""

import base64
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from tempfile import TemporaryFile
from typing import IO, Any

from msgspec import Struct, ValidationError, field

from ...core.config.models import Config
from ...core.errors import ConfigError
from ...core.security.encryption import UnreadableRecord
from ...core.serialization import convert_to_type, encode_json, to_builtins
from ..temporal.client import create_payload_cipher
from .storage import open_storage

FORMAT_VERSION = 1
REQUEST_COLLECTION, AUDIT_COLLECTION = "requests", "audit"  # each collection is a directory


class ArchiveRecord(Struct):
    """One line of a file. Unless encryption is off, only what Temporal's visibility index also has is plaintext."""

    format: int
    run_id: str = field(name="id")
    type: str  # the workflow type
    key: str
    time: str
    index: dict[str, list[str]] = {}  # the search attributes
    encrypted_content: str | None = field(name="sealed", default=None)
    content: dict[str, Any] | None = None


def build_file_name(collection: str, at: datetime) -> str:
    """Return the name of the file in `collection` for the records of the minute that contains `at`."""
    return f"{collection}/{at.astimezone(UTC):%Y-%m-%d/%H%M}.jsonl"


def read_records(file: IO[bytes], name: str) -> Iterator[ArchiveRecord]:
    """Yield the records in `file`, from its start. Raises `UnreadableRecord` with the file's `name` and the line."""
    file.seek(0)
    for line_number, line in enumerate(file, 1):
        try:
            data = json.loads(line)
            if data["format"] != FORMAT_VERSION:
                raise UnreadableRecord(f"{name}, line {line_number}: has format {data['format']}; use a later release")
            yield convert_to_type(data, ArchiveRecord)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise UnreadableRecord(
                f"{name}, line {line_number}: is not a valid archive record; repair the line, or remove the file"
            ) from None


class Archive:
    """Encodes and reads the records of `config.archive`. Raises `ConfigError` if that is not set."""

    def __init__(self, config: Config) -> None:
        if not config.archive:
            raise ConfigError("archive: is not configured; add `archive: {folder: PATH}`")
        self.storage = open_storage(config.archive)
        self._should_encrypt = config.archive.encrypt
        self._cipher = create_payload_cipher(config)

    def encode_record(self, record: ArchiveRecord, content: dict[str, Any]) -> bytes:
        """Put `content` into `record`, encrypted if so configured, and return its line."""
        if self._should_encrypt:
            record.encrypted_content = base64.b64encode(self._cipher.encrypt(encode_json(content))).decode()
        else:
            record.content = content
        return encode_json({name: value for name, value in to_builtins(record).items() if value is not None}) + b"\n"

    def decode_content(self, record: ArchiveRecord) -> dict[str, Any]:
        """Return the content of `record`. Raises `UnreadableRecord` if it cannot be decrypted."""
        return record.content or json.loads(self._cipher.decrypt(base64.b64decode(record.encrypted_content or "")))

    def iterate_records(
        self, collection: str, since: datetime | None = None, until: datetime | None = None
    ) -> Iterator[ArchiveRecord]:
        """Yield the records of `collection` from `since` to before `until`, newest file first. This blocks."""
        for name in sorted(self.storage.list_sizes(f"{collection}/"), reverse=True):
            is_too_early = since and name < build_file_name(collection, since)
            is_too_late = until and name >= build_file_name(collection, until)
            if name.endswith(".jsonl") and not is_too_early and not is_too_late:
                with TemporaryFile() as file:
                    self.storage.read(name, file)
                    yield from read_records(file, name)
