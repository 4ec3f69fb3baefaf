"""Recovery from killed workers, a stopped or flushed Redis, and a restart of every process."""

from collections import Counter

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    extract_link,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    post_callback,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_emails,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)

from agent_reach import KeyReused, Reach, Unavailable
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def reach_config(receiver, smtp):
    return {
        "channels": {
            "hook": build_webhook_settings(script_receiver_responses(receiver), timeout="4s"),
            "mail": build_email_settings(smtp, timeout="4s"),
        },
        "default_channel": "hook",
        "people": {"ada": {"addresses": {"mail": "ada@example.com"}}},
    }


@pytest.fixture(autouse=True)
def restore_stack(stack, smtp):
    yield
    smtp.hangs_after_data = False
    stack.start()


def test_worker_crash_during_200_sends_loses_none_and_duplicates_no_email(stack, receiver, smtp):
    reach, worker, prefix = stack.get_direct_client(), stack.workers[0], make_unique_id()
    keys = [f"{prefix}-{number}." for number in range(200)]
    worker.stop()

    def send_message(key):
        channel = "mail" if keys.index(key) % 4 == 0 else "hook"
        reach.send({"text": key, "answers": [{"delay": 1}]}, key=key, channel=channel)

    map_in_parallel(send_message, keys)
    worker.start()
    wait_until(lambda: smtp.messages and len(receiver.calls) >= 30, TIMEOUT_SECONDS)
    worker.kill()
    worker.start()
    views = map_in_parallel(lambda key: reach.status(key, wait=TIMEOUT_SECONDS), keys)

    email_counts = Counter(key for key in keys for email in smtp.messages if key in email.text)
    assert max(email_counts.values()) == 1
    for view in views:
        if view.channel == "mail":
            assert view.status == "unknown" or (view.status, email_counts[view.envelope_id]) == ("delivered", 1)
        else:
            assert view.status == "delivered"
            assert len({call.delivery_id for call in get_receiver_calls(receiver, view.envelope_id)}) == 1
    assert len(receiver.calls) > 150, "the kill interrupted no send"
    assert not receiver.violations


def test_worker_crash_with_redis_flush_during_email_reports_unknown_without_resending(stack, smtp):
    reach, key = stack.client(), make_unique_id()
    smtp.hangs_after_data = True
    reach.send(key, key=key, channel="mail")
    wait_for_emails(smtp, key)
    stack.workers[0].kill()
    stack.redis.erase_data()
    smtp.hangs_after_data = False
    stack.workers[0].start()
    assert reach.status(key, wait=TIMEOUT_SECONDS).status == "unknown"
    assert len(wait_for_emails(smtp, key)) == 1


def test_sigterm_lets_in_flight_send_finish(stack, receiver):
    reach, key = stack.client(), make_unique_id()
    reach.send({"answers": [500, {"delay": 1.5}]}, key=key)
    wait_until(lambda: len(get_receiver_calls(receiver, key)) == 2, TIMEOUT_SECONDS)
    stack.workers[0].stop()
    assert stack.workers[0].returncode == 0
    stack.workers[0].start()
    assert (wait_until_closed(reach, key).status, len(get_receiver_calls(receiver, key))) == ("delivered", 2)


def test_sends_continue_while_redis_is_unavailable(stack, receiver, smtp):
    reach, key = stack.client(), make_unique_id()
    stack.redis.stop()
    handles = [reach.send(key, key=key), reach.send(key, channel="mail", thread_id="during-the-outage")]
    assert [handle.wait(TIMEOUT_SECONDS).status for handle in handles] == ["delivered", "delivered"]
    assert len(get_receiver_calls(receiver, key)) == len(wait_for_emails(smtp, key)) == 1


def test_submissions_and_callbacks_are_stored_while_all_workers_are_stopped(stack, receiver):
    reach, waiting_key, thread_id = stack.client(), make_unique_id(), make_unique_id("thread")
    reach.send("Review", key=waiting_key, thread_id=thread_id, expect={"type": "callback"}).wait(TIMEOUT_SECONDS)
    stack.workers[0].stop()
    keys = [reach.send("In order", thread_id=thread_id).envelope_id for _ in range(5)]
    assert reach.send("In order", key=keys[0], thread_id=thread_id).duplicate
    with pytest.raises(KeyReused):
        reach.send("Changed", key=keys[0])
    body = {"thread_id": thread_id, "type": "ok", "data": 1}
    assert post_callback(stack, "hook", receiver.secrets, body).status_code == 200
    assert (
        http_client.post(get_receiver_calls(receiver, waiting_key)[0].json["reach"]["reply_url"], json=2).status_code
        == 200
    )
    stack.redis.erase_data()
    stack.workers[0].start()
    assert wait_until_closed(reach, waiting_key).answer == 1
    assert [event.data for event in wait_for_events(reach, thread_id, 3) if event.type == "callback"] == [1, 2]
    wait_until_closed(reach, keys[-1])
    received_keys = [call.json["reach"]["envelope_id"] for call in receiver.effects]
    assert [key for key in received_keys if key in keys] == keys


def test_key_and_pending_approval_survive_full_restart(stack, receiver, smtp):
    reach, key, approval_key = stack.client(), make_unique_id(), make_unique_id()
    reach.send("Once", key=key).wait(TIMEOUT_SECONDS)
    reach.send(approval_key, key=approval_key, channel="mail", expect={"type": "approval", "approvers": "ada"})
    wait_for_status(reach, approval_key, "waiting")
    stack.temporal.stop()
    with pytest.raises(Unavailable, match="safe to repeat"):
        Reach(stack.url, api_key=stack.get_key(), retry_for=0).send("Temporal is unavailable")
    stack.restart()
    assert reach.send("Once", key=key).duplicate
    response = http_client.post(extract_link(wait_for_emails(smtp, approval_key)[0]), data={"action": "approve"})
    assert response.status_code == 303, response.text
    assert reach.approve(approval_key, key=approval_key, channel="mail", approvers=["ada"])
    assert len(get_receiver_calls(receiver, key)) == len(wait_for_emails(smtp, approval_key)) == 1


def test_decision_applies_on_new_worker_after_no_op_signals(stack, smtp):
    reach, key = stack.client(), make_unique_id()
    reach.send(key, key=key, channel="mail", expect={"type": "approval", "approvers": "ada"})
    wait_for_status(reach, key, "waiting")

    async def wake_request(client):
        """Signal as a worker does after Redis has lost the wait queues. The query waits for that signal's task."""
        await client.get_workflow_handle(key).signal("channel_turn", "")
        await client.get_workflow_handle(key).query("status")

    for _ in range(3):
        run_with_temporal_client(stack, wake_request)
    stack.workers[0].stop()
    stack.workers[0].start()
    assert http_client.post(extract_link(wait_for_emails(smtp, key)[0]), data={"action": "reject"}).status_code == 303
    assert reach.status(key).status == "rejected"
