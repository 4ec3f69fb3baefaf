"""A thread keeps its order on each channel, with two workers and two gateways."""

import random
import time

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_webhook_settings,
    get_receiver_calls,
    make_unique_id,
    map_in_parallel,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_status,
    wait_until_closed,
)

from agent_reach.core.signing import new_secret
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def flaky_receiver():
    rng = random.Random(20)
    with MockReceiver(secrets=[new_secret()]) as server:
        server.respond = lambda call: 500 if rng.random() < 0.2 else 200
        yield server


@pytest.fixture(scope="module")
def stack(receiver, flaky_receiver):
    channels = {
        "hook": build_webhook_settings(script_receiver_responses(receiver)),
        "slow": build_webhook_settings(receiver, retry=["1h"]),
        "down": build_webhook_settings(receiver, "/down", retry=["1s", "1s", "1s", "1s", "1s", "170s"]),
        "flaky": build_webhook_settings(flaky_receiver, retry=["10ms"] * 30),
    }
    config = {"channels": channels, "default_channel": "hook", "threads": {"gap_timeout": "3s"}}
    with Stack(config, workers=2, gateways=2) as stack:
        yield stack


def list_accepted_numbers(receiver, thread_id):
    """Return the `n` of each payload of `thread_id` that `receiver` has accepted, in order of arrival."""
    return [call.json["payload"]["n"] for call in receiver.effects if call.json["reach"]["thread_id"] == thread_id]


@pytest.mark.timeout(480)
def test_twenty_threads_of_fifty_messages_keep_order_with_flaky_receiver(stack, flaky_receiver):
    clients = [stack.client(gateway=0), stack.client(gateway=1), stack.get_direct_client()]
    thread_ids = [make_unique_id("thread") for _ in range(20)]

    def send_thread_messages(thread_id):
        handles = [clients[n % 3].send({"n": n}, thread_id=thread_id, channel="flaky") for n in range(50)]
        return handles[-1].wait(400).status

    assert map_in_parallel(send_thread_messages, thread_ids, 20) == ["delivered"] * 20
    for thread_id in thread_ids:
        attempted_numbers = [
            call.json["payload"]["n"] for call in flaky_receiver.calls if call.json["reach"]["thread_id"] == thread_id
        ]
        assert attempted_numbers == sorted(attempted_numbers)
        assert list_accepted_numbers(flaky_receiver, thread_id) == list(range(50))
    assert len(flaky_receiver.calls) > 1150


def test_retrying_request_blocks_only_its_thread_and_channel(stack, receiver):
    reach, thread_id = stack.client(), make_unique_id("thread")
    head_key = reach.send({"n": 0, "answers": [500]}, thread_id=thread_id, channel="slow").envelope_id
    queued_key = reach.send({"n": 1}, thread_id=thread_id, channel="slow").envelope_id
    unblocked_handles = [
        reach.send({"n": 2}, thread_id=thread_id),
        reach.send({"n": 3}, thread_id=thread_id, channel="slow", priority="P0"),
        reach.send({"n": 4}, thread_id=thread_id, channel="slow", ordered=False),
        reach.send({"n": 5}, thread_id=make_unique_id(), channel="slow"),
        stack.client("other").send({"n": 6}, thread_id=thread_id, channel="slow"),
    ]
    assert [handle.wait(TIMEOUT_SECONDS).status for handle in unblocked_handles] == ["delivered"] * 5
    wait_for_status(reach, head_key, "retrying")
    assert not get_receiver_calls(receiver, queued_key)
    reach.cancel(head_key)
    assert wait_until_closed(reach, queued_key).status == "delivered"


def test_sequence_orders_concurrent_submissions(stack, receiver):
    reach, thread_id = stack.client(), make_unique_id("thread")
    handles = map_in_parallel(lambda n: reach.send({"n": n}, thread_id=thread_id, sequence=n), [5, 3, 6, 2, 4, 1], 3)
    assert {handle.wait(TIMEOUT_SECONDS).status for handle in handles} == {"delivered"}
    assert list_accepted_numbers(receiver, thread_id) == [1, 2, 3, 4, 5, 6]


def test_sequence_gap_times_out_and_is_recorded_in_timeline(stack, receiver):
    reach, thread_id, started_at = stack.client(), make_unique_id("thread"), time.monotonic()
    second_view = reach.send({"n": 2}, thread_id=thread_id, task_id="t", sequence=2).wait(TIMEOUT_SECONDS)
    assert get_receiver_calls(receiver, second_view.envelope_id)[0].time - started_at >= 2.9
    assert any("waited 3 s for sequence 1" in entry.detail for entry in second_view.timeline)
    first_view = reach.send({"n": 1}, thread_id=thread_id, task_id="t", sequence=1).wait(TIMEOUT_SECONDS)
    assert any("out of order" in entry.detail for entry in first_view.timeline)


def test_dead_or_waiting_request_releases_thread_position(stack, receiver):
    reach, thread_id = stack.client(), make_unique_id("thread")
    dead_key = reach.send({"n": 0, "answers": [400]}, thread_id=thread_id).envelope_id
    reach.send({"n": 1}, thread_id=thread_id, expect={"type": "callback"})
    assert reach.send({"n": 2}, thread_id=thread_id).wait(TIMEOUT_SECONDS).status == "delivered"
    for operator in ("ada", "ben"):
        stack.client(operator).decide(dead_key, "replay")
    assert any(entry.detail == "replayed, out of order" for entry in wait_until_closed(reach, dead_key).timeline)
    assert list_accepted_numbers(receiver, thread_id) == [1, 2, 0]


def test_terminated_request_does_not_block_thread(stack):
    reach, thread_id = stack.client(), make_unique_id("thread")
    head_key = reach.send({"n": 0, "answers": [500]}, thread_id=thread_id, channel="slow").envelope_id
    queued_handle = reach.send({"n": 1}, thread_id=thread_id, channel="slow")
    wait_for_status(reach, head_key, "retrying")
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(head_key).terminate())
    assert queued_handle.wait(TIMEOUT_SECONDS).status == "delivered"


def test_backlog_skips_retries_during_outage_and_wakes_on_recovery(stack, receiver):
    reach, original_responder = stack.get_direct_client(), receiver.respond
    receiver.respond = lambda call: 503
    keys = map_in_parallel(lambda n: reach.send({"n": n}, channel="down").envelope_id, range(60))

    def list_deferred_views():
        views = map_in_parallel(reach.status, keys)
        return [view for view in views if view.timeline[-1].detail.endswith("when down is back")]

    deferred_views = wait_until(lambda: len(views := list_deferred_views()) >= 20 and views or None, TIMEOUT_SECONDS)
    receiver.respond = original_responder
    reach.send({"n": 60}, channel="down")
    assert {wait_until_closed(reach, view.envelope_id).status for view in deferred_views} == {"delivered"}
