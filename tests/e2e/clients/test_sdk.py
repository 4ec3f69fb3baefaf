import asyncio
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach import AsyncReach, ConfigError, NotFound, Reach, ReachError, Unavailable
from agent_reach.devstack.ports import find_free_port
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.waiting import wait_until

ACCEPTED_BODY = {"envelope_id": "k", "duplicate": False}


@pytest.fixture
def server():
    with MockReceiver() as mock:
        mock.respond = lambda call: ACCEPTED_BODY
        yield mock


@pytest.mark.parametrize("suffix", ["a/b", "50%2F", "x?y=1#z", "订单 7+1", "../up"])
def test_keys_and_filters_are_url_encoded(reach, unique_id, suffix):
    key = f"{unique_id}{suffix}"
    assert reach.send("Hi", key=key, task_id=key).wait(60).envelope_id == key
    assert [row.envelope_id for row in wait_until(lambda: reach.list(task_id=key).requests, 30)] == [key]


def test_body_over_one_megabyte_is_sent_intact_without_warning(server):
    with warnings.catch_warnings(), Reach(server.url, api_key="k") as reach:
        warnings.filterwarnings("error", "Sending a large body")
        reach.send("é" * 600_000)
    assert server.calls[0].json["payload"] == {"text": "é" * 600_000}


def test_client_works_across_event_loops(server):
    reach = AsyncReach(server.url, api_key="k", retry_for=0)
    for _ in range(2):
        asyncio.run(reach.send("Hi"))
    asyncio.run(reach.close())
    assert len(server.calls) == 2


def test_unclosed_client_prints_no_warning(server):
    code = f"import agent_reach, gc; agent_reach.Reach({server.url!r}, api_key='k').send('Hi'); gc.collect()"
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr, len(server.calls)) == (0, "", 1)


def test_redirect_is_not_followed(server):
    server.respond = lambda call: Answer(307, headers={"location": f"{server.url}/elsewhere"})
    with Reach(server.url, api_key="k") as reach, pytest.raises(ReachError, match="returned HTTP 307"):
        reach.send("Hi")
    assert len(server.calls) == 1


def test_http_proxy_and_no_proxy_are_honoured(server, monkeypatch):
    gateway_address = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    with Reach(f"http://{gateway_address}", api_key="k") as reach:
        reach.send("Hi")
    assert server.calls[0].headers["host"] == gateway_address
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Reach(f"http://{gateway_address}", api_key="k", retry_for=0) as reach, pytest.raises(Unavailable):
        reach.send("Hi")


def test_url_with_credentials_is_rejected_without_echoing_them():
    with pytest.raises(ConfigError, match="must not contain credentials") as error:
        Reach("http://me:hunter2@127.0.0.1:1", api_key="k")
    assert "hunter2" not in str(error.value)


def test_long_poll_on_bulk_item_lasts_until_delivery(reach, http, receiver, monkeypatch, unique_id):
    monkeypatch.setattr(receiver, "respond", lambda call: Answer(hang=True))
    reach.send_many([{"envelope_id": unique_id, "payload": {}}])
    wait_until(lambda: any(call.json["reach"]["envelope_id"] == unique_id for call in receiver.calls), 60)
    with ThreadPoolExecutor() as pool:
        long_poll = pool.submit(http.get, f"/v1/reach/{unique_id}?wait=50")
        assert http.get(f"/v1/reach/{unique_id}?wait=0.5").json()["status"] == "sending"
        receiver.release()
        assert long_poll.result().json()["status"] == "delivered"


def test_temporal_backend_finds_bulk_item_only_through_its_batch(stack, unique_id):
    temporal_client = stack.get_direct_client()
    batch_key = temporal_client.send_many([{"envelope_id": unique_id, "payload": {}}]).wait(60).envelope_id
    with pytest.raises(NotFound, match="ask through the gateway, or list the batch's `items`"):
        temporal_client.status(unique_id)
    items = temporal_client.items(batch_key).items
    assert [(item.envelope_id, item.status) for item in items] == [(unique_id, "delivered")]
    assert stack.client().status(unique_id).status == "delivered"
