"""Validation of signatures, message bodies and settings."""

import json
import subprocess
import sys
import time

import pytest

from agent_reach.core.errors import ConfigError
from agent_reach.core.signing import build_signed_headers, new_secret
from agent_reach.inbox import Inbox, RedisStore, SqlStore


@pytest.fixture
def shop(create_shop):
    return create_shop("sqlite")


def test_invalid_or_stale_signature_is_rejected_even_for_duplicate(shop):
    headers, body = shop.build_signed_request("a")
    assert shop.inbox.receive({name.title(): value for name, value in headers.items()}, body, shop.record_sale).ok
    invalid_requests = [
        (build_signed_headers([new_secret()], "a", body), body),
        (build_signed_headers([shop.secret], "a", body, at=time.time() - 600), body),
        (build_signed_headers([], "a", body), body),
        (headers, body.replace(b"5", b"6")),
        (headers | {"webhook-id": "b"}, body),
    ]
    assert [shop.inbox.receive(*request, shop.record_sale).status for request in invalid_requests] == [401] * 5
    assert shop.sales == [5]


def test_deduplication_uses_only_signed_webhook_id(shop):
    headers, body = shop.build_signed_request("a")
    for unsigned_key in ("x", "y"):
        shop.inbox.receive(headers | {"idempotency-key": unsigned_key}, body, shop.record_sale)
    del headers["webhook-id"]
    reply = shop.inbox.receive(headers, body, shop.record_sale)
    assert (reply.status, b"webhook-id" in reply.body, shop.sales) == (400, True, [5])


def test_either_secret_is_accepted_during_rotation(shop):
    new_signing_secret = new_secret()
    inbox = Inbox([new_signing_secret, shop.secret], shop.create_store())
    headers, body = shop.build_signed_request("a")
    assert inbox.receive(headers, body, shop.record_sale).ok
    assert inbox.receive(build_signed_headers([new_signing_secret], "b", body), body, shop.record_sale).ok


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"payload": {}}', 400),
        (b'{"reach": {"compensates": "a"}, "payload": {}}', 400),
        (b'{"reach": {"compensates": []}, "payload": {}}', 400),
        pytest.param(b" " * 5_000_001, 413, id="large"),
    ],
)
def test_malformed_body_is_permanently_rejected(shop, body, status):
    assert shop.inbox.receive(build_signed_headers([shop.secret], "a", body), body, shop.record_sale).status == status


def test_pushed_event_is_handled_once(shop):
    event = {"event_id": "7", "type": "reply", "thread_id": "t", "envelope_id": "e", "data": {"text": "Hi"}}
    body, messages = json.dumps(event).encode(), []
    for _ in range(2):
        assert shop.inbox.receive(build_signed_headers([shop.secret], "7", body), body, messages.append).ok
    [message] = messages
    assert (message.event_type, message.thread_id, message.payload) == ("reply", "t", {"text": "Hi"})


def test_compensation_never_reaches_forward_handler(shop):
    shop.deliver_message("a")
    reply = shop.inbox.receive(*shop.build_signed_request("undo", compensates="a"), shop.record_sale)
    assert (reply.status, b"undo handler" in reply.body, shop.sales) == (400, True, [5])


def test_sees_steps_false_compensates_unknown_step_once(shop):
    inbox = shop.create_inbox(sees_steps=False)
    for _ in range(2):
        shop.deliver_message("undo", compensates="elsewhere", inbox=inbox)
    assert shop.sales == [-5]


@pytest.mark.parametrize(
    ("construct", "expected_message"),
    [
        (lambda: Inbox([], None), "at least one"),
        (lambda: Inbox("hunter2", None), "whsec_"),
        (lambda: SqlStore("sqlite://"), "name a file"),
        (lambda: SqlStore("app.db"), "sqlite:///app.db"),
        (lambda: SqlStore("mysql://127.0.0.1/app"), "SQLite or PostgreSQL"),
        (lambda: RedisStore("127.0.0.1", "key"), "redis://"),
        (lambda: RedisStore("redis://127.0.0.1", ""), "keys"),
        (lambda: RedisStore("redis://127.0.0.1", "key", window="5s"), "at least 1m"),
    ],
)
def test_invalid_setting_error_names_fix(construct, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        construct()


def test_import_loads_neither_temporal_nor_sqlalchemy_nor_redis():
    code = """
import sys
def list_loaded(): return sorted({"temporalio", "sqlalchemy", "redis"} & set(sys.modules))
from agent_reach.inbox import Inbox
print(list_loaded())
from agent_reach.inbox import RedisStore, SqlStore
print(list_loaded())
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.splitlines() == ["[]", "['redis', 'sqlalchemy']"]
