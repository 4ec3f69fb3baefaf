"""Escalation of dead, unknown and stuck requests, and the operators' decisions on them."""

import json
import re

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    get_receiver_calls,
    make_unique_id,
    map_in_parallel,
    script_receiver_responses,
    wait_for_emails,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)

from agent_reach import Conflict, Forbidden
from agent_reach.core.signing import new_secret
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def pager():
    with MockReceiver(secrets=[new_secret()]) as server:
        yield server


@pytest.fixture(scope="module")
def reach_config(receiver, smtp, pager):
    return {
        "channels": {
            "hook": build_webhook_settings(script_receiver_responses(receiver), retry=[]),
            "slow": build_webhook_settings(receiver, retry=["1h", "1h"]),
            "mail": build_email_settings(smtp),
            "pager": build_webhook_settings(pager),
        },
        "default_channel": "hook",
        "escalation": {"channel": "pager", "stuck_after": "1s", "notice_every": "3s"},
    }


def send_until_status(stack, *responses, status="dead", **fields):
    """Send a message whose attempts get `responses`, and return its key once it has `status`."""
    key = stack.client().send({"text": "Hello", "answers": [*responses]}, **fields).envelope_id
    wait_for_status(stack.client(), key, status)
    return key


def approve_replay(stack, key, **corrections):
    stack.client("ada").decide(key, "replay", **corrections)
    return stack.client("ben").decide(key, "replay")


def test_dead_request_notifies_operator_and_agent(stack, pager):
    key = send_until_status(stack, 400)
    notice = pager.wait_for(lambda call: key in call.json["payload"]["text"], TIMEOUT_SECONDS)[0]
    assert "dead on hook" in notice.json["payload"]["text"]
    assert [event.type for event in wait_for_events(stack.client(), key, 1)] == ["dead"]


def test_replay_requires_two_operators_and_is_repeatable(stack, receiver):
    key = send_until_status(stack, 400, 400)
    with pytest.raises(Forbidden):
        stack.client().decide(key, "replay")
    for _ in range(2):
        view = stack.client("ada").decide(key, "replay")
    assert (view.status, len(view.help.replay_votes), len(get_receiver_calls(receiver, key))) == ("dead", 1, 1)
    stack.client("ben").decide(key, "replay")
    wait_until(lambda: (view := stack.client().status(key)).attempts == 2 and view.status == "dead", TIMEOUT_SECONDS)
    approve_replay(stack, key)
    assert wait_until_closed(stack.client(), key).status == "delivered"
    assert len({call.delivery_id for call in get_receiver_calls(receiver, key)}) == 1


def test_replay_can_change_channel_and_address(stack, smtp):
    key = send_until_status(stack, 400)
    stack.client("ben").decide(key, "replay")
    assert stack.client("ada").decide(key, "replay", channel="mail", to="right@example.com").status == "dead"
    stack.client("ben").decide(key, "replay")
    assert wait_until_closed(stack.client(), key).channel == "mail"
    assert wait_for_emails(smtp, "Hello")[0].recipients == ["right@example.com"]


def test_only_unknown_request_can_be_marked_delivered(stack, receiver):
    dead_key, unknown_key = send_until_status(stack, 400), send_until_status(stack, {"reset": True}, status="unknown")
    with pytest.raises(Conflict, match="choose from: replay, compensate, drop"):
        stack.client("ada").decide(dead_key, "mark_delivered")
    stack.client().cancel(unknown_key)
    assert stack.client().status(unknown_key).status == "unknown"
    assert stack.run_cli("decide", dead_key, "drop", "--comment", "Obsolete", name="ada").returncode == 0
    stack.client("ada").decide(unknown_key, "mark_delivered")
    assert wait_until_closed(stack.client(), dead_key).status == "dropped"
    assert wait_until_closed(stack.client(), unknown_key).status == "delivered"
    assert len(get_receiver_calls(receiver, unknown_key)) == 1


def test_stuck_request_keeps_thread_position_and_can_be_replayed(stack, receiver):
    thread_id = make_unique_id("thread")
    head_key = send_until_status(stack, 500, status="stuck", channel="slow", thread_id=thread_id)
    queued_key = send_until_status(stack, status="stuck", channel="slow", thread_id=thread_id)
    assert not get_receiver_calls(receiver, queued_key)
    approve_replay(stack, head_key)
    assert [wait_until_closed(stack.client(), key).status for key in (head_key, queued_key)] == ["delivered"] * 2


def test_replay_of_delivered_webhook_creates_linked_request(stack, receiver):
    key = send_until_status(stack, status="delivered")
    resend = stack.client("ada").decide(key, "replay")
    assert (resend.status, resend.resend_of, get_receiver_calls(receiver, resend.envelope_id)) == ("held", key, [])
    stack.client("ben").decide(key, "replay")
    assert wait_until_closed(stack.client(), resend.envelope_id).status == "delivered"
    (original_call,) = get_receiver_calls(receiver, key)
    (resend_call,) = get_receiver_calls(receiver, resend.envelope_id)
    assert resend_call.json["payload"] == original_call.json["payload"]
    assert resend_call.delivery_id != original_call.delivery_id


def test_many_dead_requests_produce_few_notices_and_replay_in_bulk(stack, pager):
    reach, task_id, initial_call_count = stack.get_direct_client(), make_unique_id("task"), len(pager.calls)
    map_in_parallel(lambda _: reach.send({"answers": [400]}, task_id=task_id), range(60))

    def count_reported_dead():
        texts = [call.json["payload"]["text"] for call in pager.calls[initial_call_count:]]
        return sum(int(count) for text in texts for count in re.findall(r"(\d+) dead on hook", text))

    def count_requests(status):
        return len(reach.list(task_id=task_id, status=status, limit=200).requests)

    wait_until(lambda: count_reported_dead() >= 60 == count_requests("dead"), TIMEOUT_SECONDS)
    assert len(pager.calls) - initial_call_count < 20
    filters = "--where", "status=dead", "--where", f"task_id={task_id}"
    for operator in ("ada", "ben"):
        result = stack.run_cli("decide", "replay", *filters, "--json", name=operator)
        assert len(json.loads(result.stdout)["results"]) == 60
    wait_until(lambda: count_requests("delivered") == 60, TIMEOUT_SECONDS)


def test_failed_escalation_notice_is_not_escalated(stack, pager):
    pager.respond = lambda call: 400
    send_until_status(stack, 400)
    operator = stack.client("ada")
    (notice, *_) = wait_until(lambda: operator.list(channel="pager", status="dead").requests, TIMEOUT_SECONDS)
    pager.respond = None
    assert wait_until_closed(operator, notice.envelope_id).help is None
    assert not [line for line in stack.read_logs().splitlines() if "needs_person" in line and "pager" in line]


def test_sole_operator_replays_without_second_vote(stack):
    stack.rewrite_config({"people": {"ben": None}})
    stack.workers[0].stop()
    stack.workers[0].start()
    key = send_until_status(stack, 400)
    stack.client("ada").decide(key, "replay")
    assert wait_until_closed(stack.client(), key).status == "delivered"
