"""Rate and concurrency limits on a full stack with two workers. Each test uses its own channel."""

from datetime import UTC, datetime, timedelta

import pytest
from redis import Redis
from support.helpers import run_with_temporal_client

from agent_reach.core.signing import new_secret
from agent_reach.stores.redis.limiter import REBUILD_CLAIM_KEY, LimitScope
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

SINGLE_SLOT_LIMITS = {"concurrency": 1, "timeout": "2m"}
LIMITS_BY_CHANNEL = {
    "no_retry": {"retry": []},
    "paused": {},
    "fallback": {},
    "quota": {"rate": "20/s"},
    **dict.fromkeys(["backlog", "cancel", "rerouted", "flushed", "outage"], SINGLE_SLOT_LIMITS),
}


def create_stack(receiver):
    channels = {
        name: {"type": "webhook", "url": f"{receiver.url}/{name}", "secrets": receiver.secrets, **limits}
        for name, limits in LIMITS_BY_CHANNEL.items()
    }
    rules = [
        {"match": {"intent": name}, "channel": name, "fallback": [{"channel": "fallback", "after": "500ms"}]}
        for name in ("paused", "rerouted")
    ]
    for rule in rules:
        # A second fallback keeps the request open after the first one has delivered it.
        rule["fallback"].append({"channel": "no_retry", "after": "1h"})
    return Stack({"channels": channels, "rules": rules, "escalation": {"stuck_after": "2s"}}, workers=2)


@pytest.fixture(scope="module")
def stack(receiver):
    with create_stack(receiver) as stack:
        yield stack


def send_text(stack, channel, text, **fields):
    return stack.client().send(text, key=f"{channel}-{text}", channel=channel, **fields)


def get_received_texts(receiver, channel):
    return [call.json["payload"]["text"] for call in receiver.effects if call.path == f"/{channel}"]


def get_wait_queue_length(stack, channel):
    with Redis.from_url(stack.redis.url) as redis:
        return redis.zcard(LimitScope(channel).keys[3])


def block_channel(stack, receiver, channel, queued_texts=()):
    """Occupy the only concurrency slot of `channel` until `receiver.release()`, and queue `queued_texts` behind it."""
    receiver.script(Answer(hang=True))
    send_text(stack, channel, "blocker")
    wait_until(lambda: get_received_texts(receiver, channel), 30)
    for expected_length, text in enumerate(queued_texts, 1):
        send_text(stack, channel, text)
        wait_until(lambda expected=expected_length: get_wait_queue_length(stack, channel) == expected, 30)


def describe_workflow(stack, key):
    return run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).describe()).raw_description


def wait_for_final_view(sent):
    return sent.wait(40, until_closed=True)


def test_429_response_consumes_no_retry(stack, receiver):
    receiver.script(Answer(429, headers={"Retry-After": "1"}))
    view = wait_for_final_view(send_text(stack, "no_retry", "one"))
    throttled_call, accepted_call = receiver.calls[-2:]
    assert (view.status, view.attempts) == ("delivered", 2) and accepted_call.time - throttled_call.time >= 1


def test_429_response_pauses_channel_while_timers_run_and_waiters_stay_idle(stack, receiver):
    reach, initial_call_count = stack.client(), len(receiver.calls)
    receiver.script(Answer(429, headers={"Retry-After": "3600"}))
    send_text(stack, "paused", "throttled")
    wait_until(lambda: reach.status("paused-throttled").attempts, 30)
    send_text(stack, "paused", "waiting")
    expiring = send_text(stack, "paused", "expiring", expires_at=datetime.now(UTC) + timedelta(seconds=1))
    reach.send("falling back", intent="paused")
    assert wait_for_final_view(expiring).status == "expired"
    for key in ("paused-throttled", "paused-waiting"):
        wait_until(lambda key=key: reach.status(key).status == "stuck", 30)
    wait_until(lambda: get_received_texts(receiver, "fallback") == ["falling back"], 30)
    assert [call.path for call in receiver.calls[initial_call_count:]] == ["/paused", "/fallback"]
    description = describe_workflow(stack, "paused-waiting")
    assert not description.pending_activities and description.workflow_execution_info.history_length < 25


def test_burst_from_two_workers_stays_within_rate_limit(stack, receiver):
    handles = [send_text(stack, "quota", str(number)) for number in range(30)]
    assert {wait_for_final_view(sent).status for sent in handles} == {"delivered"}
    arrival_times = [call.time for call in receiver.calls if call.path == "/quota"]
    assert len(arrival_times) == 30
    assert all(later - earlier > 1 for earlier, later in zip(arrival_times, arrival_times[20:], strict=False))


def test_p0_is_sent_before_backlog_and_backlog_keeps_order(stack, receiver):
    block_channel(stack, receiver, "backlog", "abcdef")
    send_text(stack, "backlog", "urgent", priority="P0")
    wait_until(lambda: get_wait_queue_length(stack, "backlog") == 7, 30)
    receiver.release()
    wait_until(lambda: len(get_received_texts(receiver, "backlog")) == 8, 30)
    assert get_received_texts(receiver, "backlog") == ["blocker", "urgent", *"abcdef"]


def test_cancelled_request_leaves_wait_queue(stack, receiver):
    block_channel(stack, receiver, "cancel", "ab")
    stack.client().cancel("cancel-a")
    wait_until(lambda: get_wait_queue_length(stack, "cancel") == 1, 30)
    receiver.release()
    wait_until(lambda: get_received_texts(receiver, "cancel") == ["blocker", "b"], 30)
    assert stack.client().status("cancel-a").status == "cancelled"


def test_request_leaves_wait_queue_on_fallback(stack, receiver):
    block_channel(stack, receiver, "rerouted")
    stack.client().send("rerouted", intent="rerouted")
    wait_until(lambda: "rerouted" in get_received_texts(receiver, "fallback"), 30)
    assert get_wait_queue_length(stack, "rerouted") == 0
    receiver.release()


def test_wait_queue_is_rebuilt_after_redis_flush(stack, receiver):
    block_channel(stack, receiver, "flushed", "abc")
    stack.redis.erase_data()
    receiver.release()
    # Without the rebuild, each request would wait at least 48 s for its own timer.
    wait_until(lambda: sorted(get_received_texts(receiver, "flushed")) == [*"ab", "blocker", "c"], 30)


def test_new_and_queued_requests_are_sent_while_redis_is_unavailable():
    """Needs its own stack: shortly after the previous test's flush, a worker bypasses Redis and queues nothing."""
    with MockReceiver(secrets=[new_secret()]) as receiver, create_stack(receiver) as stack:
        block_channel(stack, receiver, "outage", "a")
        stack.redis.kill()
        receiver.release()
        assert wait_for_final_view(send_text(stack, "quota", "without Redis")).status == "delivered"
        wait_until(lambda: "a" in get_received_texts(receiver, "outage"), 30)
        assert not receiver.violations


@pytest.mark.parametrize("is_redis_flushed", [False, True], ids=["during_grant", "during_queue_rebuild"])
def test_restarted_workers_complete_permit_grants_of_crashed_workers(is_redis_flushed):
    with (
        MockReceiver(secrets=[new_secret()]) as receiver,
        create_stack(receiver) as stack,
        Redis.from_url(stack.redis.url) as redis,
    ):
        # An unfinished rebuild from startup would also wake the request, and mask a lost grant.
        wait_until(lambda: redis.pttl(REBUILD_CLAIM_KEY) == -1, 30)
        block_channel(stack, receiver, "outage", "a")
        # While Temporal is stopped no grant can be signalled, so the workers are killed with unconfirmed grants.
        stack.temporal.stop()
        if is_redis_flushed:
            stack.redis.erase_data()
        receiver.release()
        wait_until(lambda: redis.exists(REBUILD_CLAIM_KEY) and not get_wait_queue_length(stack, "outage"), 30)
        for worker in stack.workers:
            worker.kill()
        stack.start()
        # If the grant were lost, the request would wait at least 48 s for its own timer.
        wait_until(lambda: "a" in get_received_texts(receiver, "outage"), 35)
