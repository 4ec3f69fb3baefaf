"""Results and callbacks that exceed Temporal's size limits. They are random text, which does not compress."""

import html
import secrets

from support.bad_input import assert_no_task_failures, get_delivery_metadata
from support.helpers import (
    TIMEOUT_SECONDS,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)

from agent_reach.testing.waiting import wait_until

ANSWER_BYTES = 250_000
CALLBACK_STEP = {"payload": {}, "expect": {"type": "callback"}}


def make_random_text(size):
    return secrets.token_urlsafe(size)[:size]


def start_answered_saga(stack, receiver, count, *later_steps, **first_step_fields):
    """Start a saga, and give each of its first `count` steps a large answer. Return its key and the answers."""
    key = make_unique_id()
    answers = [{"ids": [f"id-{n}"], "blob": make_random_text(ANSWER_BYTES)} for n in range(count)]
    stack.client().saga([CALLBACK_STEP | first_step_fields, *[CALLBACK_STEP] * (count - 1), *later_steps], key=key)
    for number, answer in enumerate(answers, 1):
        assert (
            http_client.post(get_delivery_metadata(receiver, key, number)["reply_url"], json=answer).status_code == 200
        )
    return key, answers


def list_payloads(receiver, key):
    return [call.json["payload"] for call in get_receiver_calls(receiver, key)]


def test_three_megabytes_of_answers_are_referenced_displayed_and_compensated(stack, receiver):
    ids = " ".join(f"{{{{ steps.{n}.answer.ids[0] }}}}" for n in range(12))
    approval_step = {"payload": {"text": ids}, "expect": {"type": "approval", "approvers": "ada"}}
    failing_step = {"payload": {"first": "{{ steps.0.answer }}", "answers": [500, 400]}}
    compensation = {"payload": {"blob": "{{ steps.0.answer.blob }}"}}
    key, answers = start_answered_saga(stack, receiver, 12, approval_step, failing_step, compensate=compensation)
    link = get_delivery_metadata(receiver, key, 13)["prompt"]["link"]
    assert " ".join(f"id-{n}" for n in range(12)) in html.unescape(http_client.get(link).text)
    http_client.post(link, data={"action": "approve"})

    view = wait_until_closed(stack.client(), key)
    assert view.status == "compensated"
    *_, first_attempt, second_attempt, compensation_payload = list_payloads(receiver, key)
    assert first_attempt["first"] == second_attempt["first"] == answers[0]
    assert compensation_payload["blob"] == answers[0]["blob"]
    assert view.steps[11].answer == answers[11] and "500,000" in view.steps[0].answer["left_out"]
    assert stack.client().events(key).events[0].data == answers[0]
    assert_no_task_failures(stack, key, f"reach:thread:bot:{key}")


def test_step_with_oversized_references_fails_unsent_and_names_limit(stack, receiver, console):
    many_references = {f"all{n}": f"{{{{ steps.{n}.answer }}}}" for n in range(5)}
    repeated_reference = {"text": "{{ steps.0.answer.blob }}" * 20_000}
    for count, payload in ((5, many_references), (1, repeated_reference)):
        key, _ = start_answered_saga(stack, receiver, count, {"payload": payload})
        view = wait_until_closed(stack.client(), key)
        assert view.status == "compensated" and "limit of 1,000,000 bytes" in view.deliveries[-1].detail
        assert len(get_receiver_calls(receiver, key)) == count
        assert_no_task_failures(stack, key)


def test_question_with_unresolvable_reference_renders_in_console(stack, console):
    approval_step = {
        "payload": {"text": "{{ steps.0.response.no." + "9" * 5000 + " }}"},
        "expect": {"type": "approval"},
    }
    first_step = {"payload": {"answers": [{"json": {"no": []}}]}}
    key = stack.client().saga([first_step, approval_step], on_failure="escalate").envelope_id
    assert "there is no value at" in wait_for_status(stack.client(), key, "dead").reason
    assert console.get(f"/console/requests/{key}").status_code == 200


def test_oversized_receiver_response_is_omitted_and_message_is_delivered(stack):
    handles = [stack.client().send({"answers": [{"json": make_random_text(size)}]}) for size in (200_000, 1_400_000)]
    assert [handle.wait(TIMEOUT_SECONDS).status for handle in handles] == ["delivered"] * 2
    assert "32,000" in handles[0].wait().response["left_out"]


def test_callback_backlog_limit_rejects_callbacks_before_thread_overflows(stack, receiver):
    key = stack.client().send("Flood me").envelope_id
    url = get_delivery_metadata(receiver, key)["reply_url"]
    bodies = [make_random_text(ANSWER_BYTES) for _ in range(100)]
    stack.workers[0].suspend()
    try:
        responses = map_in_parallel(lambda body: http_client.post(url, json=body), bodies, 30)
    finally:
        stack.workers[0].resume()
    error_bodies = {response.text for response in responses if response.status_code == 503}
    assert len(error_bodies) == 1 and "limit of 12,000,000 bytes" in error_bodies.pop()
    wait_until(lambda: http_client.post(url, json=make_random_text(ANSWER_BYTES)).is_success, TIMEOUT_SECONDS, 0.3)
    stored = {body for body, response in zip(bodies, responses, strict=True) if response.is_success}
    assert stored and stored < {event.data for event in wait_for_events(stack.client(), key, len(stored) + 1)}
