"""Batches on one worker, with the workflows in Temporal's sandbox."""

import signal
import threading
import uuid
from collections import Counter
from contextlib import suppress

import httpx
import psutil
import pytest
import redis
from temporalio.client import Client

from agent_reach import AsyncReach, InvalidRequest, KeyReused, NotFound
from agent_reach.core.ids import derive_delivery_id
from agent_reach.core.signing import new_secret
from agent_reach.devstack.process import Process
from agent_reach.devstack.services import CLI_COMMAND
from agent_reach.stores.redis.limiter import LimitScope
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

SECRET = new_secret()
TIMEOUT_SECONDS = 90


@pytest.fixture(scope="module")
def receiver():
    with MockReceiver() as receiver:
        receiver.responders = {}  # by request key: a function from a call to its response
        receiver.respond = lambda call: receiver.responders.get(get_call_key(call), lambda call: None)(call)
        yield receiver


@pytest.fixture(scope="module")
def stack(receiver):
    webhook_settings = {"type": "webhook", "url": receiver.url, "secrets": [SECRET], "retry": ["100ms"]}
    http_settings = {"type": "http", "url": receiver.url, "body": {"reach": {"envelope_id": "{{ envelope_id }}"}}}
    channels = {
        "hook": webhook_settings,
        "low_concurrency": webhook_settings | {"concurrency": 2, "timeout": "60s"},
        "rate_limited": webhook_settings | {"rate": "25/s"},
        "api": http_settings | {"concurrency": 2, "retry": [], "timeout": "60s"},
        "other_api": http_settings | {"concurrency": 2, "retry": [], "timeout": "60s"},
    }
    rules = [{"match": {"intent": "progress"}, "channel": "hook", "digest": "5s"}]
    config = {"channels": channels, "rules": rules, "default_channel": "hook"}
    with Stack(config, env={"REACH_SANDBOX": "1"}) as stack:
        yield stack


@pytest.fixture
def prefix():
    """A unique prefix for the keys of one test."""
    return uuid.uuid4().hex[:8]


def get_call_key(call):
    return call.json["reach"]["envelope_id"]


def build_messages(prefix, count, **fields):
    return [{"envelope_id": f"{prefix}-{n}", "payload": {"n": n}, **fields} for n in range(count)]


def list_calls(receiver, prefix):
    return [call for call in list(receiver.calls) if get_call_key(call).startswith(prefix)]


def get_item_statuses(reach, key):
    return {item.envelope_id: item.status for item in reach.items(key, limit=1000).items}


def test_items_are_sent_once_with_own_delivery_ids_and_rerun_sends_only_new_items(stack, receiver, prefix):
    reach = stack.client()
    sent = reach.send_many(iter(build_messages(prefix, 130)), task_id="t")
    view = sent.wait(TIMEOUT_SECONDS, until_closed=True)
    assert (view.status, view.items) == ("delivered", {"delivered": 130})
    calls = list_calls(receiver, prefix)
    expected_ids = [derive_delivery_id("bot", f"{prefix}-{n}") for n in range(130)]
    assert sorted(call.delivery_id for call in calls) == sorted(expected_ids)
    assert {call.json["reach"]["task_id"] for call in calls} == {"t"}
    assert reach.send_many(build_messages(prefix, 130), task_id="t").duplicate

    rerun = stack.get_direct_client().send_many(build_messages(prefix, 131), task_id="t")
    assert rerun.wait(TIMEOUT_SECONDS, until_closed=True).items == {"delivered": 131}
    assert len(list_calls(receiver, prefix)) == 131
    first_page = stack.get_direct_client().items(rerun.envelope_id, limit=130)
    assert all(item.duplicate for item in first_page.items)
    last_page = reach.items(rerun.envelope_id, cursor=first_page.cursor)
    assert [(item.envelope_id, item.duplicate) for item in last_page.items] == [(f"{prefix}-130", False)]
    assert last_page.cursor is None
    wait_until(lambda: sent.envelope_id in [summary.envelope_id for summary in reach.list(task_id="t").requests])
    with pytest.raises(NotFound):
        stack.client("other").items(sent.envelope_id)


def test_key_with_different_content_is_rejected_across_batches_and_single_requests(stack, receiver, prefix):
    reach = stack.client()
    reach.send({"n": 0}, key=f"{prefix}-0").wait(TIMEOUT_SECONDS)
    reach.send("other", key=f"{prefix}-1").wait(TIMEOUT_SECONDS)
    reach.send("other", key=f"{prefix}-2", send_at="2099-01-01T00:00:00Z")
    wait_until(lambda: f"{prefix}-2" in [summary.envelope_id for summary in reach.list().requests])
    view = reach.send_many(build_messages(prefix, 5), key=prefix).wait(TIMEOUT_SECONDS, until_closed=True)
    assert (view.status, view.items) == ("dropped", {"delivered": 3, "dropped": 2})
    dropped_items = reach.items(prefix, status="dropped").items
    assert [item.envelope_id for item in dropped_items] == [f"{prefix}-1", f"{prefix}-2"]
    assert "key is taken" in dropped_items[0].detail
    assert reach.events(prefix, wait=TIMEOUT_SECONDS).events[0].data["items"] == view.items

    changed_messages = [{"envelope_id": f"{prefix}-3", "payload": {"n": "changed"}}]
    assert reach.send_many(changed_messages).wait(TIMEOUT_SECONDS, until_closed=True).items == {"dropped": 1}
    with pytest.raises(KeyReused):
        reach.send_many(changed_messages, key=prefix)
    direct_view = stack.get_direct_client().send("changed", key=f"{prefix}-4").wait(TIMEOUT_SECONDS)
    assert (direct_view.status, "key is taken" in direct_view.reason) == ("dead", True)
    assert Counter(map(get_call_key, list_calls(receiver, prefix))) == {f"{prefix}-{n}": 1 for n in (0, 1, 3, 4)}


def test_bulk_item_supports_status_deduplication_and_replies_by_key(stack, receiver, prefix):
    reach, key = stack.client(), f"{prefix}-0"
    receiver.responders[key] = lambda call: {"ticket": 7}
    reach.send_many(build_messages(prefix, 1)).wait(TIMEOUT_SECONDS)
    assert (reach.status(key).status, reach.status(key).response) == ("delivered", {"ticket": 7})
    assert reach.send({"n": 0}, key=key).duplicate
    with pytest.raises(KeyReused):
        reach.send("changed", key=key)
    [call] = list_calls(receiver, prefix)
    assert httpx.post(call.json["reach"]["reply_url"], json={"done": True}).status_code == 200
    assert [event.data for event in reach.events(key, wait=TIMEOUT_SECONDS).events] == [{"done": True}]


def test_failing_item_is_retried_and_escalated_individually(stack, receiver, prefix):
    reach, responses = stack.client(), {0: iter([503, 200]), 1: iter([400, 200]), 2: iter([503] * 9)}
    receiver.responders |= {f"{prefix}-{n}": lambda call, n=n: next(responses[n]) for n in responses}
    messages = build_messages(prefix, 6)
    messages[3]["channel"] = "nowhere"
    view = reach.send_many(messages, key=prefix).wait(TIMEOUT_SECONDS)
    assert (view.status, view.items) == ("dead", {"delivered": 3, "dead": 3})
    attempt_counts = Counter(map(get_call_key, list_calls(receiver, prefix)))
    assert [attempt_counts[f"{prefix}-{n}"] for n in range(6)] == [2, 1, 2, 0, 1, 1]
    stack.client("ada").decide(f"{prefix}-1", "drop")
    wait_until(lambda: get_item_statuses(reach, prefix)[f"{prefix}-1"] == "dropped", TIMEOUT_SECONDS)


def test_thread_order_holds_within_batch_and_for_later_requests(stack, receiver, prefix):
    reach = stack.client()
    messages = [message | {"thread_id": f"{prefix}-t{n % 2}"} for n, message in enumerate(build_messages(prefix, 8))]
    responses = iter([503, 200])
    receiver.responders[f"{prefix}-0"] = lambda call: next(responses)
    sent = reach.send_many(messages, thread_id="not-inherited")
    reach.send({"n": 8}, key=f"{prefix}-8", thread_id=f"{prefix}-t0").wait(TIMEOUT_SECONDS)
    assert sent.wait(TIMEOUT_SECONDS, until_closed=True).status == "delivered"
    received_numbers = [call.json["payload"]["n"] for call in list_calls(receiver, prefix)]
    assert [n for n in received_numbers if n % 2 == 0] == [0, 0, 2, 4, 6, 8]
    assert [n for n in received_numbers if n % 2] == [1, 3, 5, 7]


def test_batch_respects_channel_rate(stack, receiver, prefix):
    stack.client().send_many(build_messages(prefix, 30), channel="rate_limited").wait(TIMEOUT_SECONDS)
    call_times = [call.time for call in list_calls(receiver, prefix)]
    assert len(call_times) == 30
    counts_per_second = [sum(start <= call_time < start + 1 for call_time in call_times) for start in call_times]
    assert max(counts_per_second) <= 25


def test_cancel_stops_unsent_items_and_concurrency_limit_holds(stack, receiver, prefix):
    reach = stack.client()
    receiver.responders |= {f"{prefix}-{n}": lambda call: Answer(delay=0.3) for n in range(300)}
    messages = [*build_messages(prefix, 300), {"envelope_id": f"{prefix}-late", "send_at": "2099-01-01T00:00:00Z"}]
    sent = reach.send_many(messages, key=prefix, channel="low_concurrency", payload={"shared": True})
    wait_until(lambda: len(list_calls(receiver, prefix)) > 2 and reach.list(status="pending").requests, TIMEOUT_SECONDS)
    reach.cancel(prefix)
    view = sent.wait(TIMEOUT_SECONDS, until_closed=True)
    call_times = [call.time for call in list_calls(receiver, prefix)]
    assert view.status == "cancelled"
    assert view.items == {"delivered": len(call_times), "cancelled": 301 - len(call_times)}
    assert all(third - first >= 0.29 for first, third in zip(call_times, call_times[2:], strict=False))


def test_worker_crash_marks_in_flight_items_unknown_or_all_items_if_ledger_was_flushed(stack, receiver, prefix):
    def start_hanging_batch(batch_key, channel):
        receiver.responders |= {f"{batch_key}-{n}": lambda call: Answer(hang=True) for n in (2, 3)}
        sent = stack.client().send_many(build_messages(batch_key, 6), key=batch_key, channel=channel)
        wait_until(lambda: len(list_calls(receiver, batch_key)) == 4, TIMEOUT_SECONDS)
        return sent

    flushed_batch = start_hanging_batch(f"{prefix}a", "api")
    with redis.Redis.from_url(stack.redis.url) as redis_client:
        redis_client.flushall()
        recorded_batch = start_hanging_batch(f"{prefix}b", "other_api")
        stack.workers[0].kill()
        redis_client.delete(*LimitScope("other_api").keys)  # avoids waiting until the killed worker's permits expire
    stack.workers[0].start()
    assert recorded_batch.wait(TIMEOUT_SECONDS).items == {"delivered": 4, "unknown": 2}
    assert flushed_batch.wait(TIMEOUT_SECONDS).items == {"unknown": 6}
    assert set(Counter(map(get_call_key, list_calls(receiver, prefix))).values()) == {1}


def test_rerun_after_redis_flush_duplicates_nothing_on_channel_without_dedup(stack, receiver, prefix):
    reach = stack.client()
    reach.send_many(build_messages(prefix, 3), channel="api").wait(TIMEOUT_SECONDS, until_closed=True)
    stack.redis.erase_data()
    messages = build_messages(prefix, 4)
    messages[0]["payload"] = {"n": "changed"}
    rerun = reach.send_many(messages, channel="api")
    rerun.wait(TIMEOUT_SECONDS, until_closed=True)
    assert [(item.status, item.duplicate) for item in reach.items(rerun.envelope_id).items] == [
        ("dropped", False),
        ("delivered", True),
        ("delivered", True),
        ("delivered", False),
    ]
    assert Counter(map(get_call_key, list_calls(receiver, prefix))) == {f"{prefix}-{n}": 1 for n in range(4)}


def test_workers_rebuild_flushed_ledger_so_single_resubmission_is_deduplicated(stack, receiver, prefix):
    reach, [message] = stack.client(), build_messages(prefix, 1)
    reach.send_many([message], key=prefix, channel="api").wait(TIMEOUT_SECONDS, until_closed=True)
    stack.redis.erase_data()
    rebuild_log_text = f'"ledger_rebuilt", "key": "{prefix}"'
    wait_until(lambda: rebuild_log_text in stack.workers[0].read_output(), TIMEOUT_SECONDS)
    resubmission = stack.get_direct_client().send(message["payload"], key=message["envelope_id"], channel="api")
    assert (resubmission.wait(TIMEOUT_SECONDS).status, len(list_calls(receiver, prefix))) == ("delivered", 1)


async def test_terminated_batch_items_are_unknown_in_rerun_after_redis_flush(stack, receiver, prefix):
    receiver.responders[f"{prefix}-0"] = lambda call: Answer(hang=True)
    async with AsyncReach(stack.url, api_key=stack.get_key("other")) as reach:
        await reach.send_many(build_messages(prefix, 1), key=prefix, channel="api")
        receiver.wait_for(lambda call: get_call_key(call) == f"{prefix}-0", TIMEOUT_SECONDS)
        await (await Client.connect(stack.temporal.address)).get_workflow_handle(prefix).terminate()
        receiver.release()
        wait_until(lambda: f'"key": "{prefix}"' in stack.workers[0].read_output(), TIMEOUT_SECONDS)
        stack.redis.erase_data()
        view = await (await reach.send_many(build_messages(prefix, 2), channel="api")).wait(TIMEOUT_SECONDS)
    assert view.items == {"unknown": 1, "delivered": 1}
    assert Counter(map(get_call_key, list_calls(receiver, prefix))) == {f"{prefix}-0": 1, f"{prefix}-1": 1}


def test_batch_is_sent_during_continuous_redis_eviction(stack, receiver, prefix):
    def fill_redis():
        for number in range(200_000):
            redis_client.set(f"filler-{number}", "x" * 50_000, ex=TIMEOUT_SECONDS)
            if stop_event.wait(0.001):
                return

    stop_event, fill_thread = threading.Event(), threading.Thread(target=fill_redis)
    with redis.Redis.from_url(stack.redis.url) as redis_client:
        limit_bytes = redis_client.info()["used_memory"] + 2**21
        redis_client.config_set("maxmemory-policy", "volatile-ttl", "maxmemory", limit_bytes)
        fill_thread.start()
        try:
            wait_until(lambda: redis_client.info()["evicted_keys"])
            view = stack.client().send_many(build_messages(prefix, 20)).wait(30, until_closed=True)
        finally:
            stop_event.set()
            fill_thread.join()
            redis_client.config_set("maxmemory-policy", "noeviction", "maxmemory", 0)
    assert (view.items, len(list_calls(receiver, prefix))) == ({"delivered": 20}, 20)


def test_items_matching_digest_rule_are_summarized_and_others_sent_in_bulk(stack, receiver, prefix):
    reach = stack.client()
    digest_messages = [
        message | {"intent": "progress", "payload": {"text": f"{prefix} {n}"}}
        for n, message in enumerate(build_messages(prefix, 3))
    ]
    sent = reach.send_many([*digest_messages, *build_messages(f"{prefix}-plain", 2)], key=prefix)
    wait_until(lambda: sent.wait(1, until_closed=True).closed, TIMEOUT_SECONDS)
    assert reach.status(prefix).items == {"delivered": 5}
    assert sorted(map(get_call_key, list_calls(receiver, prefix))) == [f"{prefix}-plain-0", f"{prefix}-plain-1"]
    [summary] = [call.body for call in list_calls(receiver, "reach:summary:")]
    assert all(f"{prefix} {n}".encode() in summary for n in range(3))


def test_chunks_rejected_by_saturated_channel_are_retried_or_cancelled(stack, receiver, prefix):
    def count_chunk_runs():
        return sum('"chunk"' in line and prefix in line for line in stack.workers[0].read_output().splitlines())

    reach, receiver_unblocked = stack.client(), threading.Event()
    receiver.responders |= {
        f"{prefix}-{n}": lambda call: Answer(hang=not receiver_unblocked.is_set()) for n in range(60)
    }
    batches = [
        reach.send_many(build_messages(prefix, 60)[n : n + 2], key=f"{prefix}.{n}", channel="low_concurrency")
        for n in range(0, 60, 2)
    ]
    # While the receiver hangs, a run ends only because the limiter rejects it.
    wait_until(lambda: count_chunk_runs() >= 3, TIMEOUT_SECONDS)
    last_batch = batches.pop()
    reach.cancel(last_batch.envelope_id)
    assert last_batch.wait(TIMEOUT_SECONDS, until_closed=True).items == {"cancelled": 2}
    receiver_unblocked.set()
    receiver.release()
    assert {sent.wait(TIMEOUT_SECONDS, until_closed=True).status for sent in batches} == {"delivered"}
    assert Counter(map(get_call_key, list_calls(receiver, prefix))) == {f"{prefix}-{n}": 1 for n in range(58)}


def test_killed_multiprocess_worker_leaves_no_child_processes(stack):
    command = [*CLI_COMMAND, "worker", "--config", str(stack.config_path), "--processes", "2"]
    with Process("The workers", command, stack.directory / "several.log") as parent:
        wait_until(lambda: parent.read_output().count('"worker_ready"') == 2, TIMEOUT_SECONDS)
        children = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
        assert len(children) >= 2
        wait_until(lambda: not any(map(is_alive, children)), TIMEOUT_SECONDS)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([], "must be a list"),
        ([{"payload": {}}], "messages.0.envelope_id: is required"),
        ([*build_messages("a", 1), {"envelope_id": " ", "payload": {}}], "messages.1.envelope_id"),
        ([{"envelope_id": "a"}], "payload: is required"),
        ([{"envelope_id": "a", "payload": {}, "chanel": "x"}], "did you mean 'channel'"),
        ([{"envelope_id": "a", "payload": {}, "agent_id": "other"}], "one agent"),
        ([*build_messages("a", 1), {"envelope_id": "reach:a", "payload": {}}], "reserved"),
        (build_messages("a", 10_001), "limit is 10,000"),
    ],
)
def test_malformed_batch_is_rejected_entirely(stack, prefix, messages, expected_error):
    with pytest.raises(InvalidRequest, match=expected_error):
        stack.client().submit({"envelope_id": prefix, "messages": messages})


def test_unknown_shared_channel_rejects_entire_batch(stack, prefix):
    with pytest.raises(InvalidRequest, match="did you mean 'hook'"):
        stack.client().send_many(build_messages(prefix, 3), channel="hok")


def test_reply_to_item_is_routed_after_redis_flush(stack, receiver, prefix):
    reach, key = stack.client(), f"{prefix}-1"
    reach.send_many(build_messages(prefix, 3)).wait(TIMEOUT_SECONDS, until_closed=True)
    stack.redis.erase_data()
    url = next(call for call in receiver.calls if get_call_key(call) == key).json["reach"]["reply_url"]
    assert httpx.post(url, json="late", timeout=TIMEOUT_SECONDS).status_code == 200
    assert [event.data for event in reach.events(key, wait=30).events] == ["late"]
