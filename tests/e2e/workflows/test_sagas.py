"""Sagas, with the workflows in Temporal's sandbox."""

import pytest
from support.helpers import (
    SANDBOX_ENV,
    TIMEOUT_SECONDS,
    build_webhook_settings,
    get_receiver_calls,
    http_client,
    make_unique_id,
    post_callback,
    script_receiver_responses,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)

from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

CONNECTION_RESET = {"reset": True}


@pytest.fixture(scope="module")
def stack(receiver):
    config = {
        "channels": {
            "hook": build_webhook_settings(script_receiver_responses(receiver), retry=[]),
            "safe": build_webhook_settings(receiver, retry=[], safe_compensation=True),
        },
        "default_channel": "hook",
        "people": {"ada": {"addresses": {"hook": "ada"}}},
    }
    with Stack(config, env=SANDBOX_ENV) as stack:
        yield stack


def build_step(name, *responses, compensation_responses=(), **fields):
    """Return a step whose attempts get `responses`, and whose compensation's get `compensation_responses`."""
    compensate = {"payload": {"do": f"undo {name}", "answers": [*compensation_responses]}}
    return {"name": name, "payload": {"do": name, "answers": [*responses]}, "compensate": compensate} | fields


def list_received_actions(receiver, key):
    return [call.json["payload"]["do"] for call in get_receiver_calls(receiver, key)]


def start_saga(stack, *steps, **fields):
    return stack.client().saga(steps, **fields).envelope_id


def approve_replay(stack, key):
    for operator in ("ada", "ben"):
        stack.client(operator).decide(key, "replay")


def test_steps_run_in_order_and_reference_earlier_responses(stack, receiver):
    charge_payload = {
        "do": "charge",
        "id": "{{ steps.order.response.id }}",
        "note": "No. {{steps[0].response.id}} {{ 7*7 }}",
    }
    key = start_saga(stack, build_step("order", 500, {"json": {"id": 42}}, retry=["10ms"]), {"payload": charge_payload})
    assert wait_until_closed(stack.client(), key).status == "delivered"
    order_call, retry_call, charge_call = get_receiver_calls(receiver, key)
    assert charge_call.json["payload"] == {"do": "charge", "id": 42, "note": "No. 42 {{ 7*7 }}"}
    assert order_call.delivery_id == retry_call.delivery_id != charge_call.delivery_id


def test_failure_compensates_finished_steps_in_reverse_order(stack, receiver):
    compensation = {"payload": {"do": "undo a", "id": "{{ steps.a.response.id }}"}}
    key = start_saga(
        stack,
        build_step("a", {"json": {"id": 1}}, compensate=compensation),
        build_step("b"),
        build_step("c", 400),
        build_step("d"),
    )
    view = wait_until_closed(stack.client(), key)
    assert list_received_actions(receiver, key) == ["a", "b", "c", "undo b", "undo a"]
    assert view.status == "compensated"
    assert [step.status for step in view.steps] == ["compensated", "compensated", "dead", "skipped"]
    call_a, call_b, _, compensation_b, compensation_a = calls = get_receiver_calls(receiver, key)
    assert compensation_a.json["reach"]["compensates"] == call_a.delivery_id
    assert compensation_b.json["reach"]["compensates"] == call_b.delivery_id
    assert len({call.delivery_id for call in calls}) == 5 and compensation_a.json["payload"]["id"] == 1


def test_step_without_compensation_is_reported_as_not_undone(stack):
    key = start_saga(stack, build_step("a", compensate=None), build_step("b"), build_step("c", 400))
    view = wait_until_closed(stack.client(), key)
    assert (view.not_undone, view.steps[0].status) == ([0], "not_undone")
    assert wait_for_events(stack.client(), key, 1)[0].data["not_undone"] == [0]


def test_missing_reference_fails_step_before_sending(stack, receiver):
    key = start_saga(stack, build_step("a"), build_step("b", payload={"do": "b", "id": "{{ steps.a.response.id }}"}))
    assert any("no value at" in entry.detail for entry in wait_until_closed(stack.client(), key).timeline)
    assert list_received_actions(receiver, key) == ["a", "undo a"]


@pytest.mark.parametrize("cause", ["callback_rejection", "expiry", "cancel", "approver_rejection"])
def test_rejection_expiry_and_cancel_compensate_saga(stack, receiver, cause):
    expect = {"type": "callback", "timeout": "100ms" if cause == "expiry" else "1h"}
    waiting_step = build_step("b", expect=expect)
    if cause == "approver_rejection":
        waiting_step = build_step("b", expect={"type": "approval", "approvers": "ada"}, compensate=None)
    thread_id = make_unique_id("thread")
    key = start_saga(stack, build_step("a"), waiting_step, build_step("c"), thread_id=thread_id)
    if cause != "expiry":
        wait_for_status(stack.client(), key, "waiting")
    if cause == "callback_rejection":
        post_callback(stack, "hook", receiver.secrets, {"thread_id": thread_id, "type": "rejected"})
    elif cause == "cancel":
        stack.client().cancel(key)
    elif cause == "approver_rejection":
        stack.client("ada").decide(key, "reject")
    view = wait_until_closed(stack.client(), key)
    expected_compensations = ["undo b", "undo a"] if cause in ("expiry", "cancel") else ["undo a"]
    assert (view.status, view.not_undone) == ("compensated", [])
    assert list_received_actions(receiver, key) == ["a", "b", *expected_compensations]


def test_step_without_expect_can_be_rejected_while_saga_runs(stack, receiver):
    key = start_saga(stack, build_step("a"), build_step("b"), build_step("c", expect={"type": "callback"}))
    wait_for_status(stack.client(), key, "waiting")
    http_client.post(get_receiver_calls(receiver, key)[1].json["reach"]["reply_url"], json={"type": "rejected"})
    assert wait_until_closed(stack.client(), key).steps[1].status == "rejected"
    assert list_received_actions(receiver, key)[3:] == ["undo c", "undo a"]


def test_unknown_step_is_compensated_automatically_only_if_safe(stack, receiver):
    referencing_compensation = {"payload": {"do": "undo b", "id": "{{ steps.b.response.id }}"}}
    safe_key = start_saga(stack, build_step("a"), build_step("b", CONNECTION_RESET, channel="safe"))
    unsafe_key = start_saga(stack, build_step("a"), build_step("b", CONNECTION_RESET))
    referencing_key = start_saga(
        stack, build_step("a"), build_step("b", CONNECTION_RESET, channel="safe", compensate=referencing_compensation)
    )
    assert wait_until_closed(stack.client(), safe_key).status == "compensated"
    for key in (unsafe_key, referencing_key):
        assert stack.client().status(key, wait=TIMEOUT_SECONDS).status == "unknown"
        assert list_received_actions(receiver, key) == ["a", "b"]
    stack.client("ada").decide(unsafe_key, "compensate")
    stack.client("ada").decide(referencing_key, "mark_delivered")
    assert wait_until_closed(stack.client(), unsafe_key).status == "compensated"
    assert wait_until_closed(stack.client(), referencing_key).status == "delivered"
    for key in (safe_key, unsafe_key):
        assert list_received_actions(receiver, key) == ["a", "b", "undo b", "undo a"]


def test_failed_compensation_escalates_and_earlier_steps_are_still_compensated(stack, receiver):
    key = start_saga(stack, build_step("a"), build_step("b", compensation_responses=[400]), build_step("c", 400))
    wait_until(lambda: "undo a" in list_received_actions(receiver, key), TIMEOUT_SECONDS)
    assert wait_for_status(stack.client(), key, "dead").help.actions == ["replay", "drop"]
    approve_replay(stack, key)
    assert wait_until_closed(stack.client(), key).status == "compensated"
    assert list_received_actions(receiver, key)[3:] == ["undo b", "undo a", "undo b"]


def test_on_failure_escalate_lets_operator_replay_or_compensate(stack, receiver):
    replayed_key, compensated_key = (
        start_saga(stack, build_step("a"), build_step("b", 400), build_step("c"), on_failure="escalate")
        for _ in range(2)
    )
    for key in (replayed_key, compensated_key):
        wait_for_status(stack.client(), key, "dead")
    approve_replay(stack, replayed_key)
    stack.client("ada").decide(compensated_key, "compensate")
    assert wait_until_closed(stack.client(), replayed_key).status == "delivered"
    assert wait_until_closed(stack.client(), compensated_key).status == "compensated"
    assert list_received_actions(receiver, replayed_key) == ["a", "b", "b", "c"]
    assert list_received_actions(receiver, compensated_key) == ["a", "b", "undo a"]


def test_rejected_step_is_replayed_with_new_delivery_id(stack, receiver):
    key = start_saga(stack, build_step("a"), build_step("b", expect={"type": "callback"}), on_failure="escalate")
    for call_index, callback_type in ((1, "rejected"), (2, "accepted")):
        wait_for_status(stack.client(), key, "waiting")
        reply_url = get_receiver_calls(receiver, key)[call_index].json["reach"]["reply_url"]
        http_client.post(reply_url, json={"type": callback_type})
        if callback_type == "rejected":
            wait_for_status(stack.client(), key, "dead")
            approve_replay(stack, key)
    assert wait_until_closed(stack.client(), key).status == "delivered"
    assert len({call.delivery_id for call in get_receiver_calls(receiver, key)}) == 3
