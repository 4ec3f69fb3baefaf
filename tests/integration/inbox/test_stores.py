"""Behaviour that is specific to one store."""

import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import sqlalchemy as sa

from agent_reach.inbox import Inbox, LayeredStore, RedisStore, Reply, SqlStore


def record_sql_statements(engine):
    statements = []
    sa.event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2].split()[0]))
    return statements


def list_audit_events(caplog):
    return [record.reach_event for record in caplog.records if getattr(record, "reach_fields", {}).get("audit")]


@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=["plain", "autocommit"])
@pytest.mark.parametrize("store_type", ["sqlite", "postgres"])
def test_handler_writes_commit_atomically_with_record(create_shop, store_type, options):
    shop = create_shop(store_type, **options)

    def commit_then_reject(message):
        shop.record_sale(message)
        message.db.commit()
        return Reply.json({}, 402)

    def roll_back_then_record_sale(message):
        shop.record_amount(message, 99)
        message.db.rollback()
        return shop.record_sale(message)

    assert shop.deliver_message("a", handler=commit_then_reject).status == 402
    with pytest.raises(TypeError):
        shop.deliver_message("a", handler=lambda message: [shop.record_sale(message), object()])
    assert shop.sales == []
    assert shop.deliver_message("a", handler=roll_back_then_record_sale).body == shop.deliver_message("a").body
    assert shop.sales == [5]


def test_postgres_outage_returns_503_without_running_handler(create_shop, shared_postgres):
    shop = create_shop("postgres", pool_pre_ping=True)
    shared_postgres.stop()
    try:
        assert shop.deliver_message("a").status == 503
    finally:
        shared_postgres.start()
    assert shop.deliver_message("a").ok
    assert shop.sales == [5]


@pytest.mark.parametrize("store_type", ["sqlite", "postgres"])
def test_concurrently_starting_processes_share_new_table(create_shop, store_type):
    shop = create_shop(store_type)
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE reach_inbox")
    with ThreadPoolExecutor(4) as pool:
        inboxes = list(pool.map(lambda _: shop.create_inbox(), range(4)))
    assert len({shop.deliver_message("a", inbox=inbox).body for inbox in inboxes}) == 1


@pytest.mark.parametrize("store_type", ["sqlite", "postgres"])
def test_old_records_are_pruned_only_with_keep(create_shop, store_type):
    shop = create_shop(store_type)
    shop.deliver_message("old", 1)
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE reach_inbox SET saved_at = 0")
    shop.deliver_message("recent", 2)
    assert shop.create_store().get_record(f"{shop.name}:old")
    pruning_store = SqlStore(shop.engine, keep="1m")
    shop.deliver_message("new", 3, inbox=Inbox(shop.secret, pruning_store, name=shop.name))
    assert [bool(pruning_store.get_record(f"{shop.name}:{key}")) for key in ("old", "recent")] == [False, True]


def test_unknown_record_format_is_not_treated_as_missing(create_shop):
    shop = create_shop("sqlite")
    shop.deliver_message("a")
    with shop.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE reach_inbox SET record = x'027b7d'")
    assert (shop.deliver_message("a").status, shop.sales) == (500, [5])


def test_redis_stores_encrypted_responses_for_72_hours_across_key_rotation(create_shop, shared_redis):
    shop, client = create_shop("redis"), redis.from_url(shared_redis.url)
    first = shop.deliver_message("a", handler=lambda message: {"card": "4111"})
    [key] = client.keys(f"*{shop.name}*")
    assert 71.9 * 3600 < client.ttl(key) <= 72 * 3600
    assert b"applied" not in client.get(key)

    def deliver_duplicate(keys):
        return shop.deliver_message("a", inbox=Inbox(shop.secret, RedisStore(shared_redis.url, keys), name=shop.name))

    assert deliver_duplicate(["newer", "a payload key"]).body == first.body
    assert (deliver_duplicate(["newer"]).status, shop.sales) == (503, [])


def test_slow_handler_keeps_lease(create_shop, shared_redis):
    shop = create_shop("redis", lambda: RedisStore(shared_redis.url, "key", lease="600ms"))
    other_inbox = shop.create_inbox()

    def outlast_lease(message):
        time.sleep(0.8)
        return {"repeat": shop.deliver_message("a", inbox=other_inbox).status}

    assert shop.deliver_message("a", handler=outlast_lease).body == b'{"repeat": 409}'


def test_lease_of_dead_process_expires(create_shop, shared_redis):
    shop = create_shop("redis", lambda: RedisStore(shared_redis.url, "key", lease="100ms"))
    with shop.create_store().begin_transaction() as transaction:
        pass
    transaction.lock_key(f"{shop.name}:a")  # nothing renews or releases this lease
    assert any(shop.deliver_message("a").ok for _ in range(20_000))


def test_compensation_of_expired_step_is_rejected_instead_of_skipped(create_shop, shared_redis):
    shop, client = create_shop("redis"), redis.from_url(shared_redis.url)
    shop.deliver_message("a")
    client.expire(*client.keys(f"*{shop.name}*"), 0)
    reply = shop.deliver_message("undo", compensates="a")
    assert (reply.status, b"manually" in reply.body) == (410, True)
    assert (shop.deliver_message("a").status, shop.sales) == (410, [5])


def test_redis_failure_after_handler_returns_success_and_logs_lost_record(create_shop, redis_server, caplog):
    shop = create_shop("redis", lambda: RedisStore(redis_server.url, "key"))
    assert shop.deliver_message("a", handler=lambda message: [shop.record_sale(message), redis_server.kill()]).ok
    assert (shop.deliver_message("b").status, shop.sales, list_audit_events(caplog)) == (503, [5], ["inbox_mark_lost"])


def test_caches_serve_duplicates_without_sql_and_tolerate_redis_loss(create_shop, redis_server, caplog):
    shop = create_shop("sqlite", lambda engine: LayeredStore(SqlStore(engine), RedisStore(redis_server.url, "key")))
    first = shop.deliver_message("a")
    from_redis, after_wipe, while_down = (shop.create_inbox() for _ in range(3))
    statements = record_sql_statements(shop.engine)
    assert shop.deliver_message("a", inbox=from_redis).body == first.body
    redis_server.erase_data()
    assert shop.deliver_message("a").body == first.body
    assert statements == []
    assert shop.deliver_message("a", inbox=after_wipe).body == first.body
    assert list_audit_events(caplog) == []
    redis_server.stop()
    assert shop.deliver_message("a", inbox=while_down).body == first.body
    assert shop.deliver_message("b", 7, inbox=while_down).ok
    assert (shop.sales, list_audit_events(caplog)) == ([5, 7], ["inbox_redis_bypassed"])


def test_bloom_filter_skips_lookup_without_affecting_deduplication(create_shop):
    shop = create_shop("sqlite")
    device, rebooted_device = (Inbox.small_device(shop.secret, shop.engine) for _ in range(2))
    statements = record_sql_statements(shop.engine)
    first = shop.deliver_message("a", inbox=device)
    assert "SELECT" not in statements
    assert shop.deliver_message("a", inbox=rebooted_device).body == first.body
    saturated_filter_inbox = Inbox(shop.secret, LayeredStore(SqlStore(shop.engine), bloom_bytes=2, memory_bytes=0))
    for index in [*range(20), *range(20)]:
        shop.deliver_message(f"k{index}", 1, inbox=saturated_filter_inbox)
    assert shop.sales == [1] * 20 + [5]


def test_small_device_bounds_memory_samples_successes_and_logs_every_rejection(create_shop, caplog, monkeypatch):
    shop = create_shop("sqlite")
    sa.event.listen(shop.engine, "checkout", lambda driver, *_: driver.execute("PRAGMA synchronous=OFF"))
    device = Inbox.small_device(shop.secret, shop.engine, memory_bytes=5000)
    caplog.set_level(logging.INFO, "agent_reach")
    monkeypatch.setattr(random, "random", random.Random(1).random)
    for index in range(200):
        shop.deliver_message(f"k{index}", inbox=device)
    statements = record_sql_statements(shop.engine)
    assert (shop.deliver_message("k199", 6, inbox=device).status, statements) == (422, [])
    assert (shop.deliver_message("k190", 6, inbox=device).status, statements) == (422, ["SELECT"])
    events = [record.reach_event for record in caplog.records]
    assert 3 <= events.count("inbox_handled") <= 20
    assert events.count("inbox_refused") == 2
