"""The gateway's responses while Temporal or the workers are unavailable."""

import time

import pytest
from support.bad_input import build_auth_header, get_delivery_metadata
from support.helpers import (
    TIMEOUT_SECONDS,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    post_callback,
    wait_for_events,
    wait_until_closed,
)


def measure_call(call):
    started_at = time.monotonic()
    return call(), time.monotonic() - started_at


@pytest.mark.parametrize(("stop_method", "restore_method"), [("suspend", "resume"), ("kill", "start")])
def test_submit_during_temporal_outage_fails_fast_with_503_and_retry_is_sent_once(
    stack, receiver, stop_method, restore_method
):
    keys, item_key = [make_unique_id() for _ in range(3)], make_unique_id()
    variants = [{}, {"thread_id": make_unique_id()}, {"messages": [{"envelope_id": item_key}]}]
    bodies = [variant | {"envelope_id": key, "payload": {}} for key, variant in zip(keys, variants, strict=True)]

    def submit_body(body):
        return measure_call(
            lambda: http_client.post(f"{stack.url}/v1/reach", json=body, headers=build_auth_header(stack))
        )

    stack.client().send("The gateway is connected")
    getattr(stack.temporal, stop_method)()
    try:
        responses = map_in_parallel(submit_body, bodies)
    finally:
        getattr(stack.temporal, restore_method)()
    for response, seconds in responses:
        assert (response.status_code, response.json()["error"]) == (503, "unavailable") and seconds < 8
    for body in bodies:
        stack.client().submit(body)
    assert {wait_until_closed(stack.client(), key).status for key in keys} == {"delivered"}
    assert [len(get_receiver_calls(receiver, key)) for key in (*keys[:2], item_key)] == [1, 1, 1]


def test_callback_without_workers_is_stored_within_half_second(stack, receiver):
    reach, key, item_key = stack.client(), make_unique_id(), make_unique_id()
    reach.send("Review", key=key, thread_id=key, expect={"type": "callback"}).wait(TIMEOUT_SECONDS)
    reach.send_many([{"envelope_id": item_key, "payload": {}}]).wait(TIMEOUT_SECONDS)
    senders = [
        lambda: post_callback(stack, "hook", receiver.secrets, {"thread_id": key, "data": "first"}),
        lambda: post_callback(stack, "hook", receiver.secrets, {"envelope_id": key}),
        lambda: http_client.post(get_delivery_metadata(receiver, key)["reply_url"], json=make_unique_id()),
        lambda: http_client.post(get_delivery_metadata(receiver, item_key)["reply_url"], json=make_unique_id()),
    ]
    stack.workers[0].suspend()
    try:
        for send_callback in senders:
            responses, seconds = zip(*(measure_call(send_callback) for _ in range(3)), strict=True)
            # Take the fastest of three calls, since a busy machine can delay any single call.
            assert {response.status_code for response in responses} == {200} and min(seconds) < 0.5
    finally:
        stack.workers[0].resume()
    assert wait_until_closed(reach, key).answer == "first"
    assert len(wait_for_events(reach, key, 10)) == 10 and len(wait_for_events(reach, item_key, 3)) == 3
