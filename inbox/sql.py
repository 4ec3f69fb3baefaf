"""Inbox records in SQLite or PostgreSQL, committed in one transaction with the handler's own writes."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import Unavailable
from ..stores.sql.engine import (
    begin_write_transaction,
    create_engine_with_table,
    derive_advisory_lock_id,
    translate_database_errors,
)
from .store import DeliveryInProgress, InboxRecord, parse_duration_setting

# Imported after `stores.sql.engine`, which raises `ConfigError` if SQLAlchemy is not installed.
# isort: split
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

INBOX_TABLE = sa.Table(
    "reach_inbox",
    sa.MetaData(),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("record", sa.LargeBinary, nullable=False),
    sa.Column("saved_at", sa.Double, nullable=False, index=True),
)
SQLITE_WRITE_LOCK_TIMEOUT_SECONDS = 10.0
MAX_PRUNED_ROW_COUNT = 100  # for each commit


def _select_record(connection: sa.Connection, key: str) -> InboxRecord | None:
    encoded = connection.scalar(sa.select(INBOX_TABLE.c.record).filter_by(key=key))
    return None if encoded is None else InboxRecord.decode(encoded)


class SqlStore:
    """Stores records in `database`, a URL or an engine, and creates the table if needed. Raises `ConfigError`.

    Records are pruned after `keep`. By default they never are, since a compensation can arrive at any later time.
    """

    def __init__(self, database: str | sa.Engine, *, keep: str | float | None = None) -> None:
        self._retention_seconds = None if keep is None else parse_duration_setting("keep", keep, minimum="1m")
        self.engine = create_engine_with_table(database, INBOX_TABLE)
        # SQLite polls for its own write lock, which starves some threads when many wait.
        self._write_lock = threading.Lock() if self.engine.dialect.name == "sqlite" else None

    def get_record(self, key: str) -> InboxRecord | None:
        """Return the committed record of `key`, or None. Raises `Unavailable`."""
        with translate_database_errors(), self.engine.connect() as connection:
            return _select_record(connection, key)

    @contextmanager
    def begin_transaction(self) -> Iterator["_SqlTransaction"]:
        """Yield a transaction, which is rolled back on exit unless it was committed. Raises `Unavailable`."""
        with ExitStack() as cleanup:
            if self._write_lock:
                if not self._write_lock.acquire(timeout=SQLITE_WRITE_LOCK_TIMEOUT_SECONDS):
                    raise Unavailable("timed out waiting for the write lock of the inbox's database; retry")
                cleanup.callback(self._write_lock.release)
            with translate_database_errors():
                connection = cleanup.enter_context(self.engine.connect())
                begin_write_transaction(connection)
            # With savepoints, a handler's own commit() or rollback() cannot separate its writes from the record.
            session = cleanup.enter_context(Session(connection, join_transaction_mode="create_savepoint"))
            yield _SqlTransaction(connection, session, self._retention_seconds)


@dataclass
class _SqlTransaction:
    """An `InboxTransaction` that locks a key by inserting its row."""

    connection: sa.Connection
    session: Session
    retention_seconds: float | None
    # The records that it has read or committed. Only these are known to be in the table, and may be cached.
    stored_records: dict[str, InboxRecord] = field(default_factory=dict)

    def lock_key(self, key: str) -> InboxRecord | None:
        is_postgres = self.connection.dialect.name == "postgresql"
        dialect: Any = postgresql if is_postgres else sqlite
        insert = dialect.insert(INBOX_TABLE).values(key=key, record=b"", saved_at=time.time()).on_conflict_do_nothing()
        with translate_database_errors():
            # With the primary key alone, a concurrent duplicate would block instead of getting a 409.
            try_lock = sa.func.pg_try_advisory_xact_lock(derive_advisory_lock_id(key))
            if is_postgres and not self.connection.scalar(sa.select(try_lock)):
                raise DeliveryInProgress()
            if not self.connection.execute(insert).rowcount and (record := _select_record(self.connection, key)):
                self.stored_records[key] = record
        return self.stored_records.get(key)

    def may_have_expired(self, key: str) -> bool:
        return False

    def commit(self, records: dict[str, InboxRecord]) -> None:
        with translate_database_errors():
            self.session.commit()
            for key, record in records.items():
                update = INBOX_TABLE.update().filter_by(key=key).values(record=record.encode(), saved_at=time.time())
                self.connection.execute(update)
            if self.retention_seconds:
                is_expired = INBOX_TABLE.c.saved_at < time.time() - self.retention_seconds
                expired_keys = sa.select(INBOX_TABLE.c.key).where(is_expired).limit(MAX_PRUNED_ROW_COUNT)
                is_prunable = INBOX_TABLE.c.key.in_(expired_keys.with_for_update(skip_locked=True))
                self.connection.execute(INBOX_TABLE.delete().where(is_prunable))
            self.connection.commit()
        self.stored_records |= records
