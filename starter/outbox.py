"""A transactional outbox: requests are written in the caller's SQL transaction, and submitted after it commits."""

import json
import threading
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import PERMANENT_ERRORS, ConfigError, InvalidRequest, NotFound, ReachError, Unauthorized, Unavailable
from ..core.observability.logs import log_warning
from ..core.request import parse_request
from ..core.security.encryption import UnreadableRecord
from ..stores.sql.engine import create_engine_with_table, translate_database_errors
from .sync_client import Reach

# isort: split
# After `stores.sql.engine`, which raises a `ConfigError` that names the extra if SQLAlchemy is missing.
import sqlalchemy as sa
from sqlalchemy.orm import Session

_ROW_FORMAT = 1
TABLE = sa.Table(
    "reach_outbox",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("agent_id", sa.Text, nullable=False),
    sa.Column("envelope_id", sa.Text, nullable=False),
    sa.Column("thread_id", sa.Text),  # NULL unless the request is ordered within its thread
    sa.Column("request", sa.Text, nullable=False),
    sa.Column("parked", sa.Boolean, nullable=False, default=False),  # a dead letter
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("due_at", sa.Double, nullable=False, default=0),
    sa.Column("error", sa.Text),
    sa.Index("reach_outbox_order", "agent_id", "thread_id", "id"),
    # A reused ID would let a slow relay delete a row that it never submitted.
    sqlite_autoincrement=True,
)
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
_MAX_CONCURRENT_THREADS, _BATCH_SIZE = 8, 100


@dataclass(frozen=True)
class UnsentRequest:
    """A row of the outbox. `attempts` counts its failed submissions, and `error` is the message of the last one."""

    envelope_id: str
    attempts: int
    error: str | None
    request: dict[str, Any] = field(repr=False)


class Outbox:
    """The outbox of `agent_id` in `database`, a SQLite or PostgreSQL engine or URL. Creates its table if needed.

    Relays need no locks: a row is deleted only once it is accepted, the next row of its thread waits for that, and a
    row that is submitted twice is deduplicated by its key. Raises `ConfigError` if `database` is unsupported. The
    methods that open their own connection, except `relay`, raise `Unavailable` during a database outage.
    """

    def __init__(self, database: str | sa.Engine, agent_id: str) -> None:
        self.engine = create_engine_with_table(database, TABLE)
        self.agent_id = agent_id
        self._agent_filter = TABLE.c.agent_id == agent_id

    def add(self, transaction: sa.Connection | Session, request: Mapping[str, Any]) -> str:
        """Write `request` in `transaction`, to be sent if that commits, and return its key, generated if missing.

        Raises `InvalidRequest` if `request` is malformed, and `ConfigError` if `transaction` has the wrong type.
        """
        if not isinstance(transaction, sa.Connection | Session):
            raise ConfigError("`transaction` must be the SQLAlchemy Connection or Session of your own writes")
        if not isinstance(request, Mapping):
            raise InvalidRequest('`request` must be a dict, such as {"payload": {"text": "Hello"}}')
        fields = {name: value for name, value in request.items() if value is not None}
        parsed_request = parse_request({"envelope_id": str(uuid.uuid4()), "agent_id": self.agent_id, **fields})
        if parsed_request.agent_id != self.agent_id:
            raise InvalidRequest(f"agent_id: this outbox belongs to {self.agent_id!r}; omit agent_id")
        statement = TABLE.insert().values(
            format=_ROW_FORMAT,
            agent_id=self.agent_id,
            envelope_id=parsed_request.envelope_id,
            thread_id=parsed_request.thread_id if parsed_request.is_ordered else None,
            request=json.dumps(parsed_request.to_stored_dict()),
        )
        transaction.execute(statement)
        return parsed_request.envelope_id

    def relay(self, reach: Reach, stop: threading.Event | None = None, poll: float = 0.25) -> None:
        """Submit committed rows to `reach` until `stop` is set, polling every `poll` seconds while none is due.

        Outages of the database and of Agent-Reach are retried. Raises `Unauthorized` if the API key is unknown.
        """
        stop = stop or threading.Event()
        while not stop.is_set():
            try:
                if self._process_batch(reach, stop):
                    continue
            except Unavailable as error:
                log_warning("outbox_database_down", error=type(error.__cause__).__name__)
            stop.wait(poll)

    def flush(self, reach: Reach) -> None:
        """Submit every due row to `reach`, and return. `waiting` and `parked` list the rows that remain.

        Raises `Unauthorized` if the API key is unknown.
        """
        while self._process_batch(reach, threading.Event()):
            pass

    def waiting(self) -> list[UnsentRequest]:
        """Return the requests that await submission or a retry, oldest first."""
        return self._list_unsent(~TABLE.c.parked)

    def parked(self) -> list[UnsentRequest]:
        """Return the dead letters, oldest first: the rejected requests, which stay until `retry` or `discard`."""
        return self._list_unsent(TABLE.c.parked)

    def retry(self, envelope_id: str) -> None:
        """Requeue the parked request `envelope_id`. Raises `NotFound` if there is none."""
        self._change_parked_row(envelope_id, TABLE.update().values(parked=False, due_at=0))

    def discard(self, envelope_id: str) -> None:
        """Delete the parked request `envelope_id`. Raises `NotFound` if there is none."""
        self._change_parked_row(envelope_id, TABLE.delete())

    def _change_parked_row(self, envelope_id: str, statement: sa.Update | sa.Delete) -> None:
        if not self._write_rows(
            statement.where(self._agent_filter, TABLE.c.parked, TABLE.c.envelope_id == envelope_id)
        ):
            raise NotFound(f"no parked request has the key {envelope_id!r}; see parked()")

    def _list_unsent(self, condition: sa.ColumnElement[bool]) -> list[UnsentRequest]:
        rows = self._read_rows(TABLE.select().where(condition))
        return [UnsentRequest(row.envelope_id, row.attempts, row.error, json.loads(row.request)) for row in rows]

    def _process_batch(self, reach: Reach, stop: threading.Event) -> bool:
        """Drain the threads whose oldest row is due, and return whether any row was accepted or parked."""
        predecessor = TABLE.alias()
        has_predecessor = sa.exists().where(
            predecessor.c.agent_id == TABLE.c.agent_id,
            predecessor.c.thread_id == TABLE.c.thread_id,
            predecessor.c.id < TABLE.c.id,
            ~predecessor.c.parked,
        )
        due_query = TABLE.select().where(~TABLE.c.parked, TABLE.c.due_at <= time.time(), ~has_predecessor)
        # Rows without an attempt sort first, so that rows which keep failing cannot fill every batch.
        head_rows = self._read_rows(due_query.order_by(TABLE.c.due_at).limit(_BATCH_SIZE))
        with ThreadPoolExecutor(_MAX_CONCURRENT_THREADS, thread_name_prefix="outbox") as pool:
            return sum(pool.map(lambda row: self._drain_thread(reach, row, stop), head_rows)) > 0

    def _drain_thread(self, reach: Reach, row: sa.Row[Any], stop: threading.Event) -> int:
        """Submit `row` and its successors until one is delayed, and return how many were accepted or parked."""
        head_query = TABLE.select().where(TABLE.c.thread_id == row.thread_id, ~TABLE.c.parked).limit(1)
        row_count = 0
        while row_count < _BATCH_SIZE and not stop.is_set() and self._submit_row(reach, row):
            row_count += 1
            if row.thread_id is None or not (next_rows := self._read_rows(head_query)):
                break
            [row] = next_rows
        return row_count

    def _submit_row(self, reach: Reach, row: sa.Row[Any]) -> bool:
        """Return whether `row` was accepted or parked, and so no longer blocks its thread."""
        try:
            if row.format != _ROW_FORMAT:
                raise UnreadableRecord("the row has an unknown format; run the release that wrote it")
            reach.submit(json.loads(row.request))
        except (Unauthorized, ConfigError):
            raise  # the relay is misconfigured, so the row must not be parked
        except ReachError as error:
            is_permanent = isinstance(error, PERMANENT_ERRORS)
            due_at = time.time() + min(INITIAL_BACKOFF_SECONDS * 2 ** min(row.attempts, 10), MAX_BACKOFF_SECONDS)
            update = TABLE.update().where(TABLE.c.id == row.id)
            self._write_rows(
                update.values(parked=is_permanent, attempts=row.attempts + 1, due_at=due_at, error=str(error))
            )
            log_warning("outbox_parked" if is_permanent else "outbox_delayed", key=row.envelope_id, code=error.code)
            return is_permanent
        self._write_rows(TABLE.delete().where(TABLE.c.id == row.id))
        return True

    def _read_rows(self, query: sa.Select[Any]) -> list[sa.Row[Any]]:
        with translate_database_errors(), self.engine.connect() as connection:
            return list(connection.execute(query.where(self._agent_filter).order_by(TABLE.c.id)))

    def _write_rows(self, statement: sa.Update | sa.Delete) -> int:
        with translate_database_errors(), self.engine.begin() as connection:
            return connection.execute(statement).rowcount
