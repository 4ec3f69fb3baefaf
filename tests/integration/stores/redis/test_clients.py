"""Redis under production conditions: TLS, failover, memory exhaustion and lost replies."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from redis import ConnectionError, Redis
from support.proxies import RedisProxy, TlsProxy, create_certificate
from support.redis_connection import open_redis

from agent_reach.activities.delivery.dify_push import DifyConversation, push_to_dify
from agent_reach.channels.transport import HttpClient
from agent_reach.core.attempts import SendInput
from agent_reach.core.config.dify import DifyConfig
from agent_reach.core.delivery import Envelope
from agent_reach.core.signing import build_signed_headers, new_secret
from agent_reach.core.threads import Event
from agent_reach.inbox import Inbox, RedisStore
from agent_reach.starter.redis_stream import consume_stream
from agent_reach.stores.redis.clients import create_async_client, create_sync_client
from agent_reach.stores.redis.ledger import Ledger
from agent_reach.testing.conformance import reserve_closed_port
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.servers import RedisServer
from agent_reach.testing.waiting import wait_until

SECRET, ENVELOPE = new_secret(), Envelope("key", "bot")


def post_delivery(inbox, delivery_id):
    body = b'{"reach": {"envelope_id": "e"}, "payload": {}}'
    return inbox.receive(build_signed_headers([SECRET], delivery_id, body), body, lambda message: "done")


async def ping_async(url):
    async with create_async_client(url, cluster=False) as client:
        return await client.ping()


def test_tls_rejects_certificate_for_other_host(redis_server, tmp_path):
    authority = create_certificate(tmp_path, "authority")
    url = f"rediss://localhost:%d?ssl_ca_certs={authority.cert}"
    with TlsProxy(redis_server.port, create_certificate(tmp_path, "localhost", authority)) as proxy:
        assert create_sync_client(url % proxy.port).ping()
        assert asyncio.run(ping_async(url % proxy.port))
    with TlsProxy(redis_server.port, create_certificate(tmp_path, "elsewhere.test", authority)) as proxy:
        with pytest.raises(ConnectionError, match="mismatch"):
            create_sync_client(url % proxy.port).ping()
        with pytest.raises(ConnectionError):
            asyncio.run(ping_async(url % proxy.port))


@pytest.fixture
def proxy(redis_server):
    with RedisProxy(redis_server.port) as redis_proxy:
        yield redis_proxy


async def test_clients_reconnect_to_new_primary_after_failover(redis_server, proxy):
    script = "return redis.call('INCR', KEYS[1])"
    with RedisServer() as new_primary:
        sync_client = create_sync_client(proxy.url)
        async_client = create_async_client(proxy.url, cluster=False)
        assert [sync_client.incr("n"), await async_client.eval(script, 1, "n")] == [1, 2]
        Redis.from_url(redis_server.url).replicaof("127.0.0.1", new_primary.port)
        proxy.set_target_port(new_primary.port)
        assert [sync_client.incr("n"), await async_client.eval(script, 1, "n")] == [1, 2]
        await async_client.close()


def test_inbox_runs_handler_when_lease_reply_is_lost(proxy):
    proxy.drop_response_marker = b":lease:"
    assert post_delivery(Inbox(SECRET, RedisStore(proxy.url, "key")), "a").ok and proxy.drop_response_marker is None


def test_inbox_returns_503_while_redis_may_evict_records(redis_server):
    inbox, client = Inbox(SECRET, RedisStore(redis_server.url, "key")), Redis.from_url(redis_server.url)
    client.config_set("maxmemory", "1gb")
    client.config_set("maxmemory-policy", "volatile-lru")
    assert (response := post_delivery(inbox, "a")).status == 503 and b"noeviction" in response.body
    client.config_set("maxmemory-policy", "noeviction")
    assert post_delivery(inbox, "a").ok


def test_stream_consumer_survives_redis_out_of_memory(redis_server, caplog):
    client, stop = Redis.from_url(redis_server.url), threading.Event()
    client.xadd("requests", {"request": "{broken"})
    client.config_set("maxmemory", 1)
    with ThreadPoolExecutor() as pool:
        consumer_future = pool.submit(consume_stream, None, redis_server.url, "requests", stop=stop)
        try:
            wait_until(lambda: "intake_queue_down" in caplog.text or consumer_future.done(), 30)
            client.config_set("maxmemory", 0)
            wait_until(lambda: client.xlen("requests:parked") or consumer_future.done(), 30)
        finally:
            stop.set()
        assert consumer_future.result() is None and client.xlen("requests:parked") == 1


async def test_claim_with_lost_reply_is_not_mistaken_for_earlier_attempt(proxy):
    async with open_redis(proxy.url) as redis:
        ledger = Ledger(redis)
        for delivery_id, claim in {
            "single": ledger.claim_attempt,
            "item": partial(ledger.claim_item, item_ref="0 b"),
        }.items():
            await claim(SendInput("loads the script", ENVELOPE, "mail", attempt_id="run/1"))
            proxy.drop_response_marker = f"{{{delivery_id}}}".encode()
            assert (await claim(SendInput(delivery_id, ENVELOPE, "mail", attempt_id="run/1"))).status == "claimed"
            assert proxy.drop_response_marker is None
            assert (await claim(SendInput(delivery_id, ENVELOPE, "mail", attempt_id="run/2"))).status == "doubt"
        assert (await ledger.claim_attempt(SendInput("single", ENVELOPE, "mail", attempt_id="run/1"))).status == "doubt"


async def test_ledger_proves_nothing_after_eviction_or_replica_period(redis_server):
    attempt = SendInput("one", ENVELOPE, "mail", attempt_id="run/1", admitted=True)
    client = Redis.from_url(redis_server.url)
    async with open_redis(redis_server.url) as redis:
        ledger = Ledger(redis)
        await ledger.claim_attempt(attempt)
        initial_epoch = await ledger.get_epoch()
        assert await ledger.get_epoch() == initial_epoch
        client.config_set("maxmemory-policy", "volatile-lru")
        client.config_set("maxmemory", 1)
        wait_until(lambda: not client.keys("*:ledger"))
        client.config_set("maxmemory", 0)
        assert await ledger.get_epoch() != initial_epoch
        await ledger.reserve_attempt(attempt)
        with reserve_closed_port() as port:
            client.replicaof("127.0.0.1", port)
            client.replicaof("NO", "ONE")
        assert (await ledger.look_up_attempt(attempt)).status == "absent"


async def test_dify_push_is_sent_once_when_marker_reply_is_lost(proxy):
    http, event = HttpClient([]), Event("event-1", "reply", "thread")
    async with open_redis(proxy.url) as redis:
        with MockReceiver() as dify:
            conversation = DifyConversation(DifyConfig(url=dify.url, key="app-key"), "li", "chat")
            proxy.drop_response_marker = b"{dify}"
            outcomes = [await push_to_dify(http, redis, conversation, event, 30) for _ in range(2)]
    await http.close()
    assert ([outcome.code for outcome in outcomes], len(dify.calls)) == (["http_200", "dify_unknown"], 1)
