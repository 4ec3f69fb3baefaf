"""The interface of an inbox's store, its record type, and helpers that the stores share."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec

from ..core.errors import ConfigError, Conflict
from ..core.security.encryption import UnreadableRecord
from ..core.validation import parse_duration
from .message import Reply

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

FORMAT_VERSION = b"\x01"


class DeliveryInProgress(Conflict):
    """Another transaction holds the key of this delivery, or of the step that it compensates."""

    code = "still_running"

    def __init__(self, message: str = "this delivery, or the step that it compensates, is in progress; retry") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class InboxRecord:
    """What happened to one delivery ID. The field names and the values of `state` are stored."""

    # blocked: its compensation arrived first. forgotten: the same, but an earlier "applied" record may have expired.
    state: Literal["applied", "undone", "blocked", "forgotten"]
    fingerprint: str = ""
    reply: Reply | None = None

    def encode(self) -> bytes:
        """Return the stored form: `FORMAT_VERSION`, then JSON."""
        return FORMAT_VERSION + msgspec.json.encode(self)

    @staticmethod
    def decode(encoded: bytes) -> "InboxRecord":
        """Return the record in `encoded`. Raises `UnreadableRecord` for another format version."""
        if encoded[:1] != FORMAT_VERSION:
            raise UnreadableRecord("an inbox record has an unknown format; it may come from a later release")
        return msgspec.json.decode(encoded[1:], type=InboxRecord)


class InboxTransaction(Protocol):
    """Locks keys and writes their records. It has no effect unless it is committed."""

    @property
    def session(self) -> "Session | None":
        """The session for the handler's own writes, or None if the store has no SQL database."""

    def lock_key(self, key: str) -> InboxRecord | None:
        """Lock `key` until the transaction ends, and return its record. Raises `DeliveryInProgress`."""

    def may_have_expired(self, key: str) -> bool:
        """Return whether `key`, which has no record, may have had one that expired."""

    def commit(self, records: dict[str, InboxRecord]) -> None:
        """Save `records`, which has an entry for every locked key."""


class InboxStore(Protocol):
    """Stores one record for each key. Its methods raise `Unavailable` during an outage."""

    def get_record(self, key: str) -> InboxRecord | None:
        """Return the record of `key`, without locking. It may miss a record, or report an undone step as applied."""

    def begin_transaction(self) -> AbstractContextManager[InboxTransaction]:
        """Return a context manager that yields a transaction, and releases its locks on exit."""


def compute_bloom_indexes(key: str, bit_count: int) -> list[int]:
    """Return the bit indexes of `key` in a Bloom filter of `bit_count` bits."""
    key_hash = hashlib.sha256(key.encode()).digest()
    return [int.from_bytes(key_hash[offset : offset + 8]) % bit_count for offset in (0, 8, 16)]


def parse_duration_setting(name: str, value: str | float, minimum: str) -> float:
    """Return `value` in seconds. Raises `ConfigError`, naming `name`, if it is invalid or below `minimum`."""
    try:
        seconds = parse_duration(value)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
    if seconds < parse_duration(minimum):
        raise ConfigError(f"{name}: must be at least {minimum}")
    return seconds


def parse_secrets_setting(name: str, value: str | Sequence[str]) -> list[str]:
    """Return `value` as a list. Raises `ConfigError`, naming `name`, if the list or an item is empty."""
    secrets = [value] if isinstance(value, str) else list(value or ())
    if not secrets or not all(secret and isinstance(secret, str) for secret in secrets):
        raise ConfigError(f"{name}: expected at least one string, and no empty ones")
    return secrets
