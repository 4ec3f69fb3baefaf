"""The outbox on real databases. The payment example runs it against the whole stack."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from agent_reach.core.errors import InvalidRequest, KeyReused, NotFound, Unauthorized, Unavailable
from agent_reach.core.request import parse_request
from agent_reach.starter import outbox as outbox_module
from agent_reach.starter.outbox import Outbox
from agent_reach.testing.postgres import PostgresServer
from agent_reach.testing.waiting import wait_until


class FakeReach:
    """Accepts each key once, as the engine does. `errors_by_key` lists the errors to raise for a key first."""

    def __init__(self, **errors_by_key):
        self.errors_by_key, self.accepted = errors_by_key, {}

    def submit(self, request):
        if errors := self.errors_by_key.get(request["envelope_id"]):
            raise errors.pop(0)
        self.accepted.setdefault(request["envelope_id"], request)


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def outbox(request, tmp_path):
    url = f"sqlite:///{tmp_path}/app.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").url
    bot_outbox = Outbox(url, "bot")
    yield bot_outbox
    outbox_module.TABLE.drop(bot_outbox.engine)
    bot_outbox.engine.dispose()


def add_requests(outbox, *keys, **fields):
    with outbox.engine.begin() as connection:
        for key in keys:
            outbox.add(connection, {"envelope_id": key, "thread_id": key[0], "payload": {}} | fields)


def list_keys(rows):
    return [row.envelope_id for row in rows]


@contextmanager
def run_relays(outbox, reach, count=1):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(outbox.relay, reach, stop, 0.01) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
        for future in futures:
            future.result()


def test_request_is_submitted_only_after_commit(outbox):
    reach = FakeReach()
    request = {"payload": {"text": "a\0 你好"}, "expect": {"type": "ack", "timeout": "2m"}}
    with Session(outbox.engine) as session:
        outbox.add(session, request)
        session.rollback()
        key = outbox.add(session, request)
        outbox.flush(reach)
        assert reach.accepted == {}
        session.commit()
    outbox.flush(reach)
    [submitted] = reach.accepted.values()
    assert parse_request(submitted) == parse_request(request | {"envelope_id": key, "agent_id": "bot"})
    assert outbox.waiting() == []


def test_add_rejects_invalid_request(outbox):
    for fields, expected_message in [({"priority": "P9"}, "priority"), ({"agent_id": "other"}, "belongs to 'bot'")]:
        with pytest.raises(InvalidRequest, match=expected_message):
            add_requests(outbox, "a1", **fields)
    assert outbox.waiting() == []


def test_delayed_row_blocks_only_its_thread(outbox, monkeypatch):
    monkeypatch.setattr(outbox_module, "INITIAL_BACKOFF_SECONDS", 30)
    reach = FakeReach(a1=[Unavailable("down")])
    add_requests(outbox, "a1", "a2", "b1", "b2")
    add_requests(outbox, "a-urgent", priority="P0")
    outbox.flush(reach)
    assert set(reach.accepted) == {"b1", "b2", "a-urgent"}
    assert [(row.envelope_id, row.error) for row in outbox.waiting()] == [("a1", "down"), ("a2", None)]


def test_two_relays_keep_thread_order_through_outages(outbox, monkeypatch):
    monkeypatch.setattr(outbox_module, "INITIAL_BACKOFF_SECONDS", 0.005)
    keys = [f"{thread}{n}" for n in range(15) for thread in "abc"]
    reach = FakeReach(**{key: [Unavailable("down")] * 3 for key in keys[::7]})
    with run_relays(outbox, reach, count=2):
        for start in range(0, len(keys), 9):
            add_requests(outbox, *keys[start : start + 9])
        wait_until(lambda: not outbox.waiting(), 30)
    assert sorted(reach.accepted, key=lambda key: key[0]) == sorted(keys, key=lambda key: key[0])


def test_relay_crash_after_submission_resumes_with_same_key(outbox):
    reach = FakeReach()

    class CrashingReach:
        def submit(self, request):
            reach.submit(request)
            raise SystemExit

    with outbox.engine.begin() as connection:
        keys = [outbox.add(connection, {"thread_id": "t", "payload": {}}) for _ in range(2)]
    with pytest.raises(SystemExit):
        outbox.flush(CrashingReach())
    assert list_keys(outbox.waiting()) == keys
    outbox.flush(reach)
    assert list(reach.accepted) == keys


def test_slow_relay_cannot_delete_newer_row(outbox):
    reach = FakeReach(b1=[Unavailable("down")] * 9)

    class SlowReach:
        def submit(self, request):
            if request["envelope_id"] == "a1":
                outbox.flush(reach)
                add_requests(outbox, "b1")
            reach.submit(request)

    add_requests(outbox, "a1")
    outbox.flush(SlowReach())
    assert list_keys(outbox.waiting()) == ["b1"]


def test_rejected_row_is_parked_and_logged_without_blocking_thread(outbox, caplog):
    reach = FakeReach(a1=[KeyReused("taken")], a2=[InvalidRequest("no such channel")])
    add_requests(outbox, "a1", "a2", "a3")
    outbox.flush(reach)
    assert [row.error for row in outbox.parked()] == ["taken", "no such channel"]
    assert [record.reach_event for record in caplog.records] == ["outbox_parked"] * 2
    outbox.discard("a1")
    outbox.retry("a2")
    outbox.flush(reach)
    assert (list(reach.accepted), outbox.parked()) == (["a3", "a2"], [])
    with pytest.raises(NotFound):
        outbox.retry("a1")


def test_wrong_api_key_stops_relay_and_parks_nothing(outbox):
    add_requests(outbox, "a1")
    with pytest.raises(Unauthorized):
        outbox.relay(FakeReach(a1=[Unauthorized("unknown key")]))
    assert list_keys(outbox.waiting()) == ["a1"]


def test_rows_of_other_agent_or_unknown_format_are_not_submitted(outbox):
    reach = FakeReach()
    add_requests(outbox, "a1")
    with outbox.engine.begin() as connection:
        connection.execute(sa.text("UPDATE reach_outbox SET format = 2"))
    add_requests(Outbox(outbox.engine, "other"), "b1")
    outbox.flush(reach)
    [row] = outbox.waiting()
    assert (reach.accepted, "unknown format" in row.error) == ({}, True)


@pytest.mark.parametrize("outbox", ["postgres"], indirect=True)
def test_relay_survives_database_restart(outbox, postgres, caplog):
    reach = FakeReach()
    with run_relays(outbox, reach):
        postgres.stop()
        try:
            wait_until(lambda: "outbox_database_down" in caplog.text, 30)
        finally:
            postgres.start()
        add_requests(outbox, "a1")
        wait_until(lambda: reach.accepted, 30)
