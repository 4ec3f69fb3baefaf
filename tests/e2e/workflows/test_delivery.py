"""A single message from submission to its final status, while every server is available."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    get_receiver_calls,
    http_client,
    make_unique_id,
    map_in_parallel,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_status,
    wait_until_closed,
)
from svix.webhooks import Webhook

from agent_reach import AsyncReach, Forbidden, InvalidRequest, KeyReused, NotFound, Reach, Unauthorized
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def api_server():
    with MockReceiver() as server:
        yield script_receiver_responses(server)


@pytest.fixture(scope="module")
def reach_config(receiver, smtp, api_server):
    http_settings = {"type": "http", "url": api_server.url, "body": {"payload": "{{ payload }}"}, "retry": ["50ms"] * 3}
    return {
        "channels": {
            "hook": build_webhook_settings(script_receiver_responses(receiver)),
            "short_timeout": build_webhook_settings(receiver, timeout="500ms"),
            "slow_retry": build_webhook_settings(receiver, retry=["1h"]),
            "mail": build_email_settings(smtp, timeout="3s"),
            "api": http_settings | {"headers": {"Idempotency-Key": "{{ delivery_id }}", "X-Token": "api-token-123456"}},
        },
        "rules": [{"match": {"intent": "report", "priority": "P1"}, "channel": "mail"}],
        "default_channel": "hook",
    }


def list_timeline_events(view):
    return [entry.event for entry in view.timeline]


@pytest.mark.parametrize("client_factory", ["client", "get_direct_client"])
def test_message_arrives_signed_and_records_timeline(stack, receiver, client_factory):
    key, payload = make_unique_id(), {"text": "发票 🧾", "big": 2**70, "answers": [{"json": {"id": 7}}]}
    view = getattr(stack, client_factory)().send(payload, key=key, task_id=5).wait(TIMEOUT_SECONDS)
    (call,) = get_receiver_calls(receiver, key)
    assert Webhook(receiver.secrets[0]).verify(call.body, call.headers)["payload"] == payload
    assert call.json["reach"]["agent_id"] == "bot" and call.json["reach"]["task_id"] == "5"
    assert (view.status, view.channel, view.attempts, view.response) == ("delivered", "hook", 1, {"id": 7})
    assert list_timeline_events(view) == ["accepted", "routing", "sending", "delivered"]
    assert view.timeline[1].detail == "default channel" and view.timeline[3].duration_ms > 0


async def test_async_client_generates_key(stack, receiver):
    async with AsyncReach(stack.url, api_key=stack.get_key()) as reach:
        sent = await reach.send("Hello", title="Hi")
        assert (await sent.wait(TIMEOUT_SECONDS)).status == "delivered"
    assert get_receiver_calls(receiver, sent.envelope_id)[0].json["payload"] == {"text": "Hello", "title": "Hi"}


def test_fifty_concurrent_submissions_of_one_key_deliver_once(stack, receiver):
    key, clients = make_unique_id(), [stack.client(), stack.get_direct_client()]
    handles = map_in_parallel(lambda n: clients[n % 2].send("Once", key=key), range(50), 50)
    assert sorted(handle.duplicate for handle in handles) == [False] + [True] * 49
    assert wait_until_closed(clients[0], key).status == "delivered"
    assert clients[0].send("Once", key=key, priority="p2").duplicate
    assert len(get_receiver_calls(receiver, key)) == 1


def test_key_reuse_with_different_content_or_agent_is_rejected(stack):
    key = make_unique_id()
    stack.client().send("Mine", key=key).wait(TIMEOUT_SECONDS)
    for reach, text in [
        (stack.client(), "Other"),
        (stack.client("other"), "Mine"),
        (stack.get_direct_client(), "Other"),
    ]:
        with pytest.raises(KeyReused):
            reach.send(text, key=key)


def test_agent_accesses_only_own_requests(stack):
    key, thread_id = make_unique_id(), make_unique_id("thread")
    stack.client().send("Mine", key=key, thread_id=thread_id).wait(TIMEOUT_SECONDS)
    wait_until(lambda: stack.client("ada").list(thread_id=thread_id, status="delivered").requests, TIMEOUT_SECONDS)
    for other_client in (stack.client("other"), stack.get_direct_client("other")):
        assert other_client.list(thread_id=thread_id, agent_id="bot").requests == []
        for method in (other_client.status, other_client.cancel):
            with pytest.raises(NotFound):
                method(key)
    with pytest.raises(Forbidden):
        stack.client("other").send("As you", agent_id="bot")
    with pytest.raises(Unauthorized):
        Reach(stack.url, api_key="wrong").status(key)


def test_explicit_channel_overrides_rule_which_overrides_default(stack):
    def get_channel_and_reason(**fields):
        view = stack.client().send("Where to?", **fields).wait(TIMEOUT_SECONDS)
        return view.channel, view.timeline[1].detail

    assert get_channel_and_reason(intent="report")[0] == "hook"
    channel, reason = get_channel_and_reason(intent="report", priority="P1")
    assert channel == "mail" and "rule" in reason
    assert get_channel_and_reason(intent="report", priority="P1", channel="short_timeout")[0] == "short_timeout"


def test_retry_keeps_delivery_id_and_honours_retry_after(stack, receiver):
    key, responses = make_unique_id(), [500, {"status": 503, "headers": {"Retry-After": "1"}}]
    view = stack.client().send({"answers": responses}, key=key).wait(TIMEOUT_SECONDS)
    first, second, third = get_receiver_calls(receiver, key)
    assert (view.status, view.attempts) == ("delivered", 3)
    assert first.delivery_id == second.delivery_id == third.delivery_id and not receiver.violations
    assert third.time - second.time >= 1
    assert list_timeline_events(view)[2:6] == ["sending", "failed", "retrying", "sending"]


@pytest.mark.parametrize(
    ("responses", "attempt_count"), [([{"status": 422, "json": {"error": "no such SKU"}}], 1), ([500] * 9, 4)]
)
def test_refusal_or_exhausted_retries_leave_request_dead_and_listed(stack, receiver, responses, attempt_count):
    reach, key = stack.client(), make_unique_id()
    view = reach.send({"answers": responses}, key=key).wait(TIMEOUT_SECONDS)
    assert (view.status, view.closed, len(get_receiver_calls(receiver, key))) == ("dead", False, attempt_count)
    assert ("no such SKU" if attempt_count == 1 else "500") in view.reason
    wait_until(lambda: key in [summary.envelope_id for summary in reach.list(status="dead").requests], TIMEOUT_SECONDS)


def test_webhook_timeout_is_retried_with_same_delivery_id(stack, receiver):
    key = make_unique_id()
    view = stack.client().send({"answers": [{"delay": 2}]}, key=key, channel="short_timeout").wait(TIMEOUT_SECONDS)
    assert view.status == "delivered"
    calls = get_receiver_calls(receiver, key)
    assert len({call.delivery_id for call in calls}) == 1 < len(calls)


def test_later_refusal_does_not_clear_unknown_outcome(stack):
    assert stack.client().send({"answers": [{"reset": True}, 400]}).wait(TIMEOUT_SECONDS).status == "unknown"


@pytest.mark.parametrize(("http_status", "expected_status", "call_count"), [(500, "unknown", 1), (503, "delivered", 2)])
def test_channel_without_dedup_is_not_retried_after_unknown_outcome(
    stack, api_server, http_status, expected_status, call_count
):
    marker = make_unique_id()
    view = stack.client().send({"answers": [http_status], "marker": marker}, channel="api").wait(TIMEOUT_SECONDS)
    assert view.status == expected_status
    assert sum(marker.encode() in call.body for call in api_server.calls) == call_count


def test_unresponsive_smtp_server_receives_one_copy_or_two_of_p0(stack, smtp):
    smtp.hangs_after_data = True
    normal_text, p0_text = make_unique_id("normal"), make_unique_id("p0")
    handles = [
        stack.client().send(normal_text, channel="mail"),
        stack.client().send(p0_text, channel="mail", priority="P0"),
    ]
    statuses = [handle.wait(TIMEOUT_SECONDS).status for handle in handles]
    smtp.hangs_after_data = False
    assert statuses == ["unknown", "unknown"]
    assert [sum(text in email.text for email in smtp.messages) for text in (normal_text, p0_text)] == [1, 2]


def test_secret_echoed_by_provider_is_redacted(stack):
    echo_response = {"status": 400, "json": {"error": "bad token api-token-123456"}}
    view = stack.client().send({"answers": [echo_response]}, channel="api").wait(TIMEOUT_SECONDS)
    assert "bad token" in view.reason and "api-token-123456" not in repr(view)


def test_cancel_stops_retries(stack, receiver):
    reach, key = stack.client(), make_unique_id()
    reach.send({"answers": [500]}, key=key, channel="slow_retry")
    wait_for_status(reach, key, "retrying")
    reach.cancel(key)
    assert (wait_until_closed(reach, key).status, len(get_receiver_calls(receiver, key))) == ("cancelled", 1)


def test_cancel_during_send_still_reports_delivered(stack, receiver):
    reach, key = stack.client(), make_unique_id()
    reach.send({"answers": [{"hang": True}]}, key=key)
    wait_until(lambda: get_receiver_calls(receiver, key), TIMEOUT_SECONDS)
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).signal("cancel", "bot"))
    receiver.release()
    assert (wait_until_closed(reach, key).status, len(get_receiver_calls(receiver, key))) == ("delivered", 1)


def test_temporal_cancellation_reports_cancelled_and_termination_reports_dropped(stack):
    reach, send_at = stack.client(), datetime.now(UTC) + timedelta(hours=1)
    cancelled_key, terminated_key = (reach.send("Later", send_at=send_at).envelope_id for _ in range(2))
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(cancelled_key).cancel())
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(terminated_key).terminate())
    assert wait_until_closed(reach, cancelled_key).status == "cancelled"
    assert wait_until_closed(reach, terminated_key).status == "dropped"


def test_largest_request_is_retried_intact_without_filling_history(stack, receiver):
    key, payload = make_unique_id(), {"text": "长" * 499_000, "answers": [500, 500]}
    assert stack.client().send(payload, key=key).wait(TIMEOUT_SECONDS).status == "delivered"
    assert [call.json["payload"] == payload for call in get_receiver_calls(receiver, key)] == [True] * 3


def test_list_is_paginated(stack):
    reach, task_id = stack.client(), make_unique_id("task")
    keys = [reach.send("Row", task_id=task_id).wait(TIMEOUT_SECONDS).envelope_id for _ in range(5)]
    wait_until(lambda: len(reach.list(task_id=task_id, status="delivered").requests) == 5, TIMEOUT_SECONDS)
    first_page = reach.list(task_id=task_id, limit=3)
    second_page = reach.list(task_id=task_id, limit=3, cursor=first_page.cursor)
    assert [summary.envelope_id for summary in first_page.requests + second_page.requests] == keys[::-1]
    with pytest.raises(InvalidRequest, match="did you mean 'dead'"):
        reach.list(status="ded")


def post_request(stack, content, **headers):
    return http_client.post(
        f"{stack.url}/v1/reach", content=content, headers={"authorization": f"Bearer {stack.get_key()}", **headers}
    )


@pytest.mark.parametrize("header", ["Idempotency-Key", "X-Idempotency-Key"])
def test_http_api_reads_key_from_header(stack, header):
    key = make_unique_id()
    responses = [
        post_request(stack, b'{"payload": {}, "intent": null}', **{header: value}) for value in (key, f'"{key}"')
    ]
    assert [(response.status_code, response.json()) for response in responses] == [
        (200, {"envelope_id": key, "status": "accepted", "duplicate": duplicate}) for duplicate in (False, True)
    ]
    assert post_request(stack, b'{"payload": {"other": 1}}', **{header: key}).status_code == 422


def encode_request(**fields):
    return json.dumps({"envelope_id": "bad", "payload": {}} | fields).encode()


@pytest.mark.parametrize(
    ("content", "http_status", "expected_detail"),
    [
        (b'{"payload": {}}', 400, "a key is required"),
        (b"{nope", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (encode_request(envelope_id="reach:thread:x"), 400, "reserved"),
        (encode_request(envelope_id="k" * 256), 400, "255 bytes"),
        (encode_request(payload=None), 400, "payload: is required"),
        (encode_request(payload="text"), 400, "payload: must be a JSON object"),
        (encode_request(payload={"n": float("nan")}), 400, "not JSON"),
        (encode_request(payload={"text": "\ud83d"}), 400, "surrogate"),
        (encode_request(priorty="P0"), 400, "did you mean 'priority'"),
        (encode_request(priority="urgent"), 400, "priority: must be P0"),
        (encode_request(channel="hok"), 400, "did you mean 'hook'"),
        (encode_request(sequence=1), 400, "add thread_id"),
        (encode_request(send_at="2030-01-01T09:00"), 400, "send_at: must be a time with its zone"),
        (encode_request(steps=[{"payload": {}}] * 51), 400, "at most 50"),
        (encode_request(steps=[{"payload": {"id": "{{ steps.1.response.id }}"}}]), 400, "has not run by then"),
        (encode_request(payload={"text": "x" * 1_500_000}), 413, "the limit is 1,500,000"),
        (b"[" * 100_000, 400, "limit of 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_rejected_with_cause(stack, content, http_status, expected_detail):
    response = post_request(stack, content)
    assert response.status_code == http_status and expected_detail in response.json()["detail"]


def test_errors_detected_by_worker_appear_in_status(stack):
    no_channel_view = stack.get_direct_client().send("Hello", channel="hok").wait(TIMEOUT_SECONDS)
    assert no_channel_view.status == "dead" and "did you mean 'hook'" in no_channel_view.reason
    no_agent_view = stack.get_direct_client("nobody").send("Hello").wait(TIMEOUT_SECONDS)
    assert no_agent_view.status == "dropped" and "no agent 'nobody'" in no_agent_view.reason


def test_logs_contain_key_and_outcome_but_no_payload(stack):
    key = make_unique_id()
    for _ in range(2):
        sent = stack.client().send("a private matter", key=key, channel="mail", to="margaret@example.org")
        sent.wait(TIMEOUT_SECONDS)
    records = [json.loads(line) for line in stack.read_logs().splitlines() if key in line]
    assert sorted(record["outcome"] for record in records) == ["accepted", "deduplicated", "sent"]
    assert len({record["fingerprint"] for record in records}) == 1
    assert "private matter" not in stack.read_logs() and "margaret" not in stack.read_logs()
