"""The user's own SQLite or PostgreSQL database, in which the inbox and the outbox have one table each."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...core.errors import ConfigError, Unavailable
from ...core.ids import compute_hash

try:
    import sqlalchemy as sa
except ModuleNotFoundError:
    raise ConfigError("SQL needs SQLAlchemy; run: pip install 'agent-reach[sql]'") from None


def create_engine_with_table(database: str | sa.Engine, table: sa.Table) -> sa.Engine:
    """Return an engine for `database`, after creating `table` if it is missing. Raises `ConfigError` if unsupported."""
    try:
        url = sa.make_url(database) if isinstance(database, str) else database.url
    except sa.exc.ArgumentError:
        raise ConfigError("the database must be an Engine, or a URL such as sqlite:///app.db") from None
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise ConfigError(f"{url.get_backend_name()} is not supported; use SQLite or PostgreSQL")
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise ConfigError("an in-memory SQLite database is lost on a restart; name a file, as in sqlite:///app.db")
    if isinstance(database, str):
        database = sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    if database.dialect.is_async:
        raise ConfigError("an async driver is not supported; use sqlite:// or postgresql://")
    with database.connect() as connection:
        if not sa.inspect(connection).has_table(table.name):
            connection.rollback()
            _create_table(connection, table)
    return database


def _create_table(connection: sa.Connection, table: sa.Table) -> None:
    # The lock is needed because several processes may start at once.
    begin_write_transaction(connection)
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(derive_advisory_lock_id(table.name))))
    table.create(connection, checkfirst=True)
    connection.commit()


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Raise an outage, a lost connection or a locked database in the block as `Unavailable`."""
    try:
        yield
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        # The driver reports a connection that broke during a query as a plain DatabaseError.
        if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError | sa.exc.DataError):
            raise
        raise Unavailable("the database is busy or unreachable; try again") from error


def begin_write_transaction(connection: sa.Connection) -> None:
    """Begin a database transaction on `connection`, even if its engine is set to autocommit."""
    driver_connection = connection.connection.driver_connection
    if connection.dialect.name == "postgresql" and getattr(driver_connection, "autocommit", False):
        connection.execution_options(isolation_level="READ COMMITTED")
    connection.begin()
    if connection.dialect.name == "sqlite" and not getattr(driver_connection, "in_transaction", False):
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def derive_advisory_lock_id(name: str) -> int:
    """Return the integer that identifies the PostgreSQL advisory lock `name`."""
    return int(compute_hash(["agent-reach", name], 15), 16)
