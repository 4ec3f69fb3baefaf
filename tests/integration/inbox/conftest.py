import json
import uuid

import pytest
import sqlalchemy as sa

from agent_reach.core.signing import build_signed_headers, new_secret
from agent_reach.inbox import Inbox, LayeredStore, RedisStore, SqlStore
from agent_reach.testing.postgres import PostgresServer
from agent_reach.testing.servers import RedisServer


class Shop:
    """A receiver whose effect is a row in `sales`, or a list item if its store has no SQL database."""

    def __init__(self, create_store, engine=None):
        self.secret = new_secret()
        self.name = f"shop_{uuid.uuid4().hex}"
        self.create_store, self.engine = create_store, engine
        self.inbox = self.create_inbox()
        self._sales_in_memory = []
        if engine:
            with engine.begin() as connection:
                connection.exec_driver_sql("DROP TABLE IF EXISTS sales")
                connection.exec_driver_sql("CREATE TABLE sales (amount INTEGER)")

    def create_inbox(self, **options):
        """Return an inbox that shares only the database with the others, as another process would."""
        return Inbox(self.secret, self.create_store(), **{"name": self.name} | options)

    def record_amount(self, message, amount):
        if self.engine:
            message.db.execute(sa.text("INSERT INTO sales VALUES (:amount)"), {"amount": amount})
        else:
            self._sales_in_memory.append(amount)
        return {"sale": uuid.uuid4()}

    def record_sale(self, message):
        return self.record_amount(message, message.payload["amount"])

    def record_refund(self, message):
        return self.record_amount(message, -message.payload["amount"])

    @property
    def sales(self):
        if not self.engine:
            return sorted(self._sales_in_memory)
        with self.engine.connect() as connection:
            return sorted(connection.scalars(sa.text("SELECT amount FROM sales")))

    def build_signed_request(self, delivery_id, amount=5, **metadata):
        body = json.dumps({"reach": {"envelope_id": "e", **metadata}, "payload": {"amount": amount}}).encode()
        return build_signed_headers([self.secret], delivery_id, body), body

    def deliver_message(self, delivery_id, amount=5, *, handler=None, undo=None, inbox=None, **metadata):
        headers, body = self.build_signed_request(delivery_id, amount, **metadata)
        return (inbox or self.inbox).receive(headers, body, handler or self.record_sale, undo or self.record_refund)


@pytest.fixture(scope="session")
def shared_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def create_shop(request, tmp_path):
    engines = []

    def create_shop(store_type, create_store=None, **engine_options):
        def create_redis_store():
            return RedisStore(request.getfixturevalue("shared_redis").url, "a payload key")

        if store_type == "redis":
            return Shop(create_store or create_redis_store)
        url = f"sqlite:///{tmp_path}/shop.db"
        if store_type != "sqlite":
            url = request.getfixturevalue("shared_postgres").url
        engines.append(engine := sa.create_engine(url, **engine_options))
        if create_store:
            return Shop(lambda: create_store(engine), engine)
        if store_type == "layered":
            return Shop(lambda: LayeredStore(SqlStore(engine), create_redis_store()), engine)
        return Shop(lambda: SqlStore(engine), engine)

    yield create_shop
    for engine in engines:
        engine.dispose()


@pytest.fixture(params=["sqlite", "postgres", "redis", "layered"])
def shop(request, create_shop):
    return create_shop(request.param)
