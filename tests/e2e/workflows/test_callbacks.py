"""A callback is stored before it is acknowledged, and reaches the agent once, in order."""

import time
from contextlib import suppress

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_webhook_settings,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    post_callback,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)

from agent_reach import Unavailable
from agent_reach.core.signing import new_secret
from agent_reach.core.threads import Event, EventRecord, ThreadUpdate
from agent_reach.stores.temporal.threads import ThreadStore
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.waiting import wait_until

OLD_SECRET = new_secret()
EXPECT_CALLBACK = {"type": "callback"}


@pytest.fixture(scope="module")
def agent_server():
    with MockReceiver(secrets=[new_secret()]) as server:
        yield server


@pytest.fixture(scope="module")
def reach_config(receiver, agent_server):
    return {
        "channels": {
            "hook": build_webhook_settings(
                script_receiver_responses(receiver), secrets=[*receiver.secrets, OLD_SECRET]
            ),
            "second": build_webhook_settings(receiver),
            "peer": {"type": "agent"},
        },
        "default_channel": "hook",
        "agents": {
            "pushed": {"key": "key-of-pushed", "callback_url": agent_server.url, "secrets": agent_server.secrets}
        },
        "threads": {"push_retry": ["100ms"]},
    }


@pytest.fixture
def send_callback(stack, receiver):
    def post_thread_callback(thread_id, data=None, callback_type="done", channel="hook", event_id=None, **fields):
        body = {"thread_id": thread_id, "type": callback_type, "data": data, **fields}
        return post_callback(stack, channel, receiver.secrets, body, event_id)

    return post_thread_callback


def start_waiting_request(reach, thread_id, **fields):
    """Send a request that expects a callback, and return its key once it is waiting."""
    view = reach.send("Review this", thread_id=thread_id, expect=EXPECT_CALLBACK, **fields).wait(TIMEOUT_SECONDS)
    assert view.status == "waiting"
    return view.envelope_id


def test_concurrent_duplicate_callbacks_create_one_event(stack, send_callback):
    reach, thread_id = stack.client(), make_unique_id("thread")
    key = start_waiting_request(reach, thread_id, task_id="t1")
    responses = map_in_parallel(lambda _: send_callback(thread_id, {"ok": 1}, event_id=thread_id), range(20), 20)
    assert {response.status_code for response in responses} == {200}
    view = wait_until_closed(reach, key)
    assert (view.status, view.answer) == ("answered", {"ok": 1})
    callback, closing_event = wait_for_events(reach, thread_id, 2)
    assert (callback.type, callback.data) == ("callback", {"ok": 1})
    assert (callback.envelope_id, callback.task_id) == (key, "t1")
    assert (closing_event.type, closing_event.data) == ("answered", {"settled_by": callback.event_id})


def test_callback_before_send_completes_settles_request(stack, receiver, send_callback):
    reach, thread_id, key = stack.client(), make_unique_id("thread"), make_unique_id()
    reach.send({"answers": [{"hang": True}]}, key=key, thread_id=thread_id, expect=EXPECT_CALLBACK)
    wait_until(lambda: get_receiver_calls(receiver, key), TIMEOUT_SECONDS)
    assert send_callback(thread_id, "early").status_code == 200
    wait_for_events(reach, thread_id, 1)
    receiver.release()
    assert wait_until_closed(reach, key).answer == "early"


def test_callback_after_request_closed_reaches_agent(stack, send_callback):
    reach, thread_id = stack.client(), make_unique_id("thread")
    key = reach.send("Review", thread_id=thread_id, expect=EXPECT_CALLBACK | {"timeout": "100ms"}).envelope_id
    assert wait_until_closed(reach, key).status == "expired"
    send_callback(thread_id, "late", envelope_id=key)
    events = wait_for_events(reach, thread_id, 2)
    assert [(event.type, event.envelope_id) for event in events] == [("expired", key), ("callback", key)]


def test_callback_settles_only_named_request_when_several_wait(stack, send_callback):
    reach, thread_id = stack.client(), make_unique_id("thread")
    first_key, second_key = start_waiting_request(reach, thread_id), start_waiting_request(reach, thread_id)
    send_callback(thread_id, "for whom?")
    send_callback(thread_id, "no", callback_type="rejected", envelope_id=second_key)
    view = wait_until_closed(reach, second_key)
    assert (view.status, view.answer) == ("rejected", "no")
    assert (wait_for_events(reach, thread_id, 1)[0].envelope_id, reach.status(first_key).status) == (None, "waiting")


def test_callback_for_unknown_or_ambiguous_thread_returns_specific_error(stack, send_callback):
    thread_id = make_unique_id("thread")
    own_key = start_waiting_request(stack.client(), thread_id)
    for response in (
        send_callback(make_unique_id()),
        send_callback(thread_id, channel="second"),
        send_callback(thread_id, channel="second", envelope_id=own_key),
    ):
        assert response.status_code == 404 and "unknown" in response.json()["detail"]
    other_agent_key = start_waiting_request(stack.client("other"), thread_id)
    assert send_callback(thread_id).status_code == 409 and "shared" in send_callback(thread_id).json()["detail"]
    assert send_callback(thread_id, "theirs", agent_id="other").status_code == 200
    assert wait_until_closed(stack.client("other"), other_agent_key).answer == "theirs"
    assert stack.client().events(thread_id).events == []


def test_callback_requires_configured_secret_and_recent_timestamp(stack, receiver):
    thread_id = make_unique_id("thread")
    start_waiting_request(stack.client(), thread_id)
    body = {"thread_id": thread_id, "type": "done"}
    assert post_callback(stack, "hook", [new_secret()], body).status_code == 401
    assert post_callback(stack, "hook", receiver.secrets, body, at=time.time() - 400).status_code == 401
    assert stack.client().events(thread_id).events == []
    assert post_callback(stack, "hook", [OLD_SECRET], body).status_code == 200


def test_reply_url_accepts_any_json_and_deduplicates(stack, receiver):
    reach, key = stack.get_direct_client(), make_unique_id()
    reach.send("No thread", key=key).wait(TIMEOUT_SECONDS)
    url = get_receiver_calls(receiver, key)[0].json["reach"]["reply_url"]
    for body in ([1], [1], {"event_id": 5, "n": 1}, {"event_id": 5, "n": 2}, {"type": "ok", "data": "plain"}):
        assert http_client.post(url, json=body).status_code == 200
    assert [event.data for event in wait_for_events(reach, key, 3)] == [[1], {"event_id": 5, "n": 1}, "plain"]
    assert http_client.post(url[:-4] + "AAAA", json={}).status_code == 401
    assert http_client.post(url, json={"text": "x" * 300_000}).status_code == 413


def test_long_poll_returns_when_event_arrives(stack, send_callback):
    reach, thread_id = stack.client(), make_unique_id("thread")

    def send_and_post_callback():
        reach.send("Hello", thread_id=thread_id).wait(TIMEOUT_SECONDS)
        return send_callback(thread_id, "update")

    functions = [lambda: reach.events(thread_id, wait=50), send_and_post_callback]
    page, _ = map_in_parallel(lambda function: function(), functions)
    assert [event.data for event in page.events] == ["update"]
    assert reach.events(thread_id, after=page.cursor, wait=0.1).events == []


def test_events_are_pushed_signed_in_order_and_retained_while_push_fails(stack, agent_server, send_callback):
    reach, thread_id = stack.client("pushed"), make_unique_id("thread")
    reach.send("Hello", thread_id=thread_id).wait(TIMEOUT_SECONDS)
    agent_server.respond = lambda call: 400
    for number in range(5):
        send_callback(thread_id, number)
    agent_server.wait_for(3, TIMEOUT_SECONDS)
    assert {call.json["data"] for call in agent_server.calls} == {0}
    assert [event.data for event in reach.events(thread_id).events] == [0, 1, 2, 3, 4]
    agent_server.respond = None
    wait_until(lambda: len(agent_server.effects) == 5, TIMEOUT_SECONDS)
    assert [call.json["data"] for call in agent_server.effects] == [0, 1, 2, 3, 4] and not agent_server.violations


def test_private_callback_url_is_not_called_and_event_is_retained(stack, receiver):
    reach, thread_id = stack.client(), make_unique_id("thread")
    key = reach.send({"answers": [400]}, thread_id=thread_id, callback_url=receiver.url + "/private").envelope_id
    wait_for_status(reach, key, "dead")
    wait_until(
        lambda: any('"push"' in line and key in line for line in stack.read_logs().splitlines()), TIMEOUT_SECONDS
    )
    assert [event.type for event in reach.events(thread_id).events] == ["dead"]
    assert not [call for call in receiver.calls if call.path == "/private"]


def test_agent_channel_delivers_to_peer_and_routes_reply(stack):
    reach, peer = stack.client(), stack.client("other")
    sent = reach.send({"amount": 5}, channel="peer", to="other", thread_id="deal", expect=EXPECT_CALLBACK)
    (message,) = wait_for_events(peer, "deal", 1)
    assert (message.type, message.data["payload"]) == ("message", {"amount": 5})
    assert message.data["reach"]["thread_id"] == "deal"
    http_client.post(message.data["reach"]["reply_url"], json={"paid": True})
    assert wait_until_closed(reach, sent.envelope_id).answer == {"paid": True}
    reach.send({"no": "thread"}, channel="peer", to="other")
    assert wait_for_events(peer, "agent:bot", 1)[0].data["payload"] == {"no": "thread"}


def get_thread_run_id(stack, thread_id):
    workflow_id = f"reach:thread:bot:{thread_id}"
    return run_with_temporal_client(stack, lambda client: client.get_workflow_handle(workflow_id).describe()).run_id


def test_thread_with_20000_events_loses_none_across_continue_as_new(stack, send_callback):
    reach, thread_id = stack.client(), make_unique_id("thread")
    key = start_waiting_request(reach, thread_id)

    def build_records(numbers):
        return [EventRecord(Event(f"e{n}", "receipt", thread_id, data={"n": n, "text": "x" * 100})) for n in numbers]

    async def signal_records(client):
        threads = ThreadStore(client, "agent-reach")
        for start in [*range(0, 20_000, 50), 0, 19_950]:
            update = ThreadUpdate("bot", thread_id, records=build_records(range(start, start + 50)))
            # Under load a continue-as-new can outlast one call, which raises the retryable `Unavailable`.
            for _ in range(10):
                with suppress(Unavailable):
                    await threads.signal_thread(update)
                    break

    first_run_id = get_thread_run_id(stack, thread_id)
    run_with_temporal_client(stack, signal_records)
    wait_until(lambda: get_thread_run_id(stack, thread_id) != first_run_id, TIMEOUT_SECONDS)
    send_callback(thread_id, {"n": 20_000})
    assert wait_until_closed(reach, key).status == "answered"
    assert [event.data.get("n") for event in wait_for_events(reach, thread_id, 20_002)] == [*range(20_001), None]
    assert reach.send("Still here", thread_id=thread_id).wait(TIMEOUT_SECONDS).status == "delivered"
