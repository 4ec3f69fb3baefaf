"""The eager send inside `route` takes one workflow task, and still prevents duplicates and keeps thread order."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis
from support.helpers import (
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    get_receiver_calls,
    make_unique_id,
    map_in_parallel,
    post_callback,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_emails,
    wait_for_events,
    wait_until_closed,
)

from agent_reach.activities.delivery.eager_send import CANCEL_CHECK_AFTER_SECONDS
from agent_reach.core.config_file import load_client_config
from agent_reach.core.plan import Submission
from agent_reach.core.threads import QueueEntry, ThreadUpdate
from agent_reach.core.views import format_timestamp
from agent_reach.stores.temporal.threads import ThreadStore
from agent_reach.testing.waiting import wait_until

HANGING_PAYLOAD = {"answers": [{"hang": True}]}


@pytest.fixture(scope="module")
def reach_config(receiver, smtp):
    webhook = build_webhook_settings(script_receiver_responses(receiver))
    channels = {
        "hook": webhook,
        "other": webhook,
        "no_dedup": webhook | {"dedup_window": 0},
        "mail": build_email_settings(smtp),
    }
    return {"channels": channels, "default_channel": "hook"}


@pytest.fixture(autouse=True)
def restore_stack(stack, receiver, smtp):
    yield
    smtp.hangs_after_data = False
    receiver.release()
    stack.start()


def count_workflow_tasks(stack, key):
    history = run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).fetch_history())
    return sum(event.HasField("workflow_task_started_event_attributes") for event in history.events)


def is_delivered_in_one_task(stack, **fields):
    """Deliver a message with `fields`, and return whether that took a single workflow task."""
    sent = stack.client().send("Hello", **fields)
    assert wait_until_closed(stack.client(), sent.envelope_id).status == "delivered"
    return count_workflow_tasks(stack, sent.envelope_id) == 1


def wait_for_trusted_ledger(stack):
    """Wait until the ledger's epoch is old enough for an eager send on a channel that does not deduplicate."""
    wait_until(lambda: is_delivered_in_one_task(stack, channel="mail"), TIMEOUT_SECONDS)


def test_email_and_ordered_message_take_one_task_and_their_redis_keys_expire(stack):
    wait_for_trusted_ledger(stack)
    thread_id = make_unique_id("thread")
    for fields in ({}, {"channel": "mail"}, {"priority": "P0"}):
        assert is_delivered_in_one_task(stack, thread_id=thread_id, **fields)
    with Redis.from_url(stack.redis.url) as redis:
        relay_keys = redis.keys("*offer") + redis.keys("*baton") + redis.keys("*in-use")
        assert len(relay_keys) >= 6 and all(redis.ttl(key) > 0 for key in relay_keys)


def test_worker_crash_with_redis_flush_reports_unknown_without_resending(stack, receiver, smtp):
    wait_for_trusted_ledger(stack)
    reach, email_key, webhook_key = stack.client(), make_unique_id(), make_unique_id()
    smtp.hangs_after_data = True
    reach.send(email_key, key=email_key, channel="mail")
    reach.send({"answers": [{"hang": True}, 400]}, key=webhook_key)
    wait_for_emails(smtp, email_key)
    wait_until(lambda: get_receiver_calls(receiver, webhook_key), TIMEOUT_SECONDS)
    stack.workers[0].kill()
    stack.redis.erase_data()
    smtp.hangs_after_data = False
    stack.workers[0].start()
    for key in (email_key, webhook_key):
        assert reach.status(key, wait=TIMEOUT_SECONDS).status == "unknown"
    assert len(wait_for_emails(smtp, email_key)) == 1


def test_email_submitted_before_redis_restart_is_delivered_once(stack, smtp):
    reach, key = stack.client(), make_unique_id()
    stack.workers[0].stop()
    reach.send(key, key=key, channel="mail")
    description = run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).describe())
    accepted_at = format_timestamp(description.start_time.timestamp())
    # The dispatcher sends this signal to every pending request after Redis has lost the wait queues.
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).signal("channel_turn", ""))
    stack.redis.stop()
    stack.start()
    view = wait_until_closed(reach, key)
    assert view.status == "delivered" and len(wait_for_emails(smtp, key)) == 1
    assert view.accepted_at == view.timeline[0].time == accepted_at


def test_graceful_worker_restart_during_sends_leaves_no_unknown_outcome(stack, receiver):
    wait_for_trusted_ledger(stack)
    reach, prefix = stack.get_direct_client(), make_unique_id()
    keys = [f"{prefix}-{index}" for index in range(60)]

    def send_message(index):
        thread_id = f"{prefix}-{index % 4}" if index % 2 else None
        reach.send({"answers": [{"delay": 0.3}]}, key=keys[index], channel="no_dedup", thread_id=thread_id)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(map_in_parallel, send_message, range(len(keys)), 4)
        wait_until(lambda: get_receiver_calls(receiver, keys[10]), TIMEOUT_SECONDS, interval=0.005)
        stack.workers[0].stop()
        future.result()
    stack.workers[0].start()
    assert {wait_until_closed(reach, key).status for key in keys} == {"delivered"}
    assert {len(get_receiver_calls(receiver, key)) for key in keys} == {1}


def test_slow_eager_send_blocks_only_its_channel_and_accepts_callback(stack, receiver):
    reach, thread_id = stack.client(), make_unique_id("thread")
    slow_key = reach.send(HANGING_PAYLOAD, thread_id=thread_id).envelope_id
    wait_until(lambda: get_receiver_calls(receiver, slow_key), TIMEOUT_SECONDS, interval=0.005)
    body = {"thread_id": thread_id, "type": "done", "data": 1}
    assert post_callback(stack, "hook", receiver.secrets, body).status_code == 200
    assert post_callback(stack, "other", receiver.secrets, body).status_code == 404
    queued_key = reach.send("Same channel", thread_id=thread_id).envelope_id
    assert reach.send("Other channel", thread_id=thread_id, channel="other").wait(TIMEOUT_SECONDS).status == "delivered"
    assert not get_receiver_calls(receiver, queued_key)
    receiver.release()
    assert wait_until_closed(reach, queued_key).status == "delivered"
    assert [event.data for event in wait_for_events(reach, thread_id, 1)] == [1]


@pytest.mark.parametrize("priority", ["P0", "P2"])
def test_cancel_during_eager_send_reports_delivered_and_unblocks_thread(stack, receiver, priority):
    reach, thread_id = stack.client(), make_unique_id("thread")
    key = reach.send(HANGING_PAYLOAD, thread_id=thread_id, priority=priority).envelope_id
    wait_until(lambda: get_receiver_calls(receiver, key), TIMEOUT_SECONDS)
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).signal("cancel", "ada"))
    receiver.release()
    assert (wait_until_closed(reach, key).status, len(get_receiver_calls(receiver, key))) == ("delivered", 1)
    assert reach.send("Next", thread_id=thread_id).wait(TIMEOUT_SECONDS).status == "delivered"


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_cancel_during_long_permit_wait_prevents_send(stack, receiver, is_cancelled):
    """The client signals the thread late, so the request's first workflow task waits for its permit."""
    wait_for_trusted_ledger(stack)
    key, thread_id = make_unique_id(), make_unique_id("thread")
    request = {"agent_id": "bot", "thread_id": thread_id, "payload": {"text": "Late"}}

    async def submit_with_late_thread_update(client):
        task_queue = load_client_config(stack.config_path).temporal.task_queue
        handle = await client.start_workflow("ReachRequest", Submission(request), id=key, task_queue=task_queue)
        async for event in handle.fetch_history_events(wait_new_event=True):
            if event.HasField("workflow_task_started_event_attributes"):
                break
        if is_cancelled:
            await handle.signal("cancel", "ada")
        await asyncio.sleep(2 * CANCEL_CHECK_AFTER_SECONDS)
        update = ThreadUpdate("bot", thread_id, QueueEntry(key, handle.first_execution_run_id))
        await ThreadStore(client, task_queue).signal_thread(update)
        return (await handle.result())["status"]

    status = run_with_temporal_client(stack, submit_with_late_thread_update)
    assert status == ("cancelled" if is_cancelled else "delivered")
    assert len(get_receiver_calls(receiver, key)) == (not is_cancelled)
    assert is_cancelled or count_workflow_tasks(stack, key) == 1
