"""Only a named approver decides, and a timeout never approves. The workflows run in Temporal's sandbox."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.helpers import (
    SANDBOX_ENV,
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    extract_link,
    get_receiver_calls,
    http_client,
    make_unique_id,
    run_with_temporal_client,
    wait_for_emails,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)
from temporalio.api.common.v1 import Payload, Payloads, WorkflowExecution
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest

from agent_reach import Conflict, Forbidden, InvalidRequest, NotApproved
from agent_reach.core.security.tokens import DecisionClaims, TokenCodec
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="module")
def stack(receiver, smtp):
    receiver.respond = lambda call: call.json
    people = {name: {"addresses": {"mail": f"{name}@example.com"}} for name in ("ada", "ben", "cy", "boss")}
    people["ada"]["addresses"]["echo"] = "ada"
    config = {
        "channels": {"mail": build_email_settings(smtp), "echo": build_webhook_settings(receiver)},
        "default_channel": "mail",
        "people": people,
        "agents": {"bot": {"approvers": [*people]}, "other": {"min_approvals": 2}},
    }
    with Stack(config, env=SANDBOX_ENV) as stack:
        yield stack


@pytest.fixture
def run_in_background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def wait_for_links(smtp, key, count=1):
    """Return the links in at least `count` e-mails about `key`, by the local part of the recipient's address."""
    return {email.recipients[0].split("@")[0]: extract_link(email) for email in wait_for_emails(smtp, key, count)}


def request_approval(stack, approvers=("ada",), agent="bot", payload=None, fields=None, **expect):
    key, expect = make_unique_id(), {"type": "approval", "approvers": [*approvers], **expect}
    stack.client(agent).send({"text": f"May I? {key}", **(payload or {})}, key=key, expect=expect, **(fields or {}))
    return key


def post_vote(link, action, **form):
    return http_client.post(link, data={"action": action, **form}, follow_redirects=True)


def test_approval_page_works_on_phone_viewport_and_unblocks_agent(stack, smtp, browser, run_in_background):
    reach, key = stack.client(), make_unique_id()
    payload = {"text": f"Refund <b>120</b> EUR? {key}", "iban": "DE\u202e12", "items": [{"sku": "<script>"}]}
    future = run_in_background(
        reach.approve, payload, key=key, thread_id=key, approvers=["ada"], timeout=TIMEOUT_SECONDS
    )
    page = browser.new_page(viewport={"width": 360, "height": 640})
    page.goto(wait_for_links(smtp, key)["ada"])
    page_text = page.inner_text("main")
    assert all(text in page_text for text in ("Refund <b>120</b> EUR?", "DE<U+202E>12", "<script>", "bot asks"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("button[value=approve]").bounding_box()["height"] >= 44
    page.fill("#comment", "Fine by me")
    page.click("button[value=approve]")
    assert "Approved" in page.inner_text("[role=status]") and not page.query_selector("button")
    decision = future.result().decision
    assert future.result() and (decision.by, decision.comment) == ("ada", "Fine by me") and decision.at
    assert wait_for_events(reach, key, 1)[0].data["decision"]["by"] == "ada"
    assert stack.get_direct_client().approve(
        payload, key=key, thread_id=key, approvers=["ada"], timeout=TIMEOUT_SECONDS
    )
    assert len(wait_for_emails(smtp, key)) == 1


def test_get_and_head_do_not_decide_and_outcome_is_final(stack, smtp):
    link = wait_for_links(smtp, key := request_approval(stack))["ada"]
    for method in ("GET", "HEAD"):
        assert http_client.request(method, link, params={"action": "approve"}).status_code == 200
    assert stack.client().status(key, wait=TIMEOUT_SECONDS).status == "waiting"
    assert "Rejected" in post_vote(link, "reject").text
    assert post_vote(link, "approve").status_code == 409
    assert wait_until_closed(stack.client(), key).status == "rejected"


def test_approval_timeout_returns_falsy_expired_result_and_invalidates_link(stack, smtp):
    key = make_unique_id()
    result = stack.client().approve(key, key=key, approvers=["ada"], timeout="200ms")
    assert (bool(result), result.status) == (False, "expired")
    link = wait_for_links(smtp, key)["ada"]
    assert http_client.get(link).status_code == post_vote(link, "approve").status_code == 410


def test_quorum_of_two_requires_distinct_approvers(stack, smtp):
    links_by_person = wait_for_links(smtp, key := request_approval(stack, ["ada", "ben", "cy"], quorum=2), 3)
    for _ in range(2):
        assert "1 of the 2" in post_vote(links_by_person["ada"], "approve").text
    post_vote(links_by_person["cy"], "approve")
    votes = wait_until_closed(stack.client(), key).decision.votes
    assert [(vote.by, vote.action) for vote in votes] == [("ada", "approve"), ("cy", "approve")]


def test_min_approvals_sets_quorum_and_one_rejection_is_final(stack, smtp):
    links_by_person = wait_for_links(smtp, key := request_approval(stack, [], agent="other"), 2)
    post_vote(links_by_person["ada"], "approve")
    stack.client("ben").decide(key, "reject", comment="Too much")
    view = wait_until_closed(stack.client("other"), key)
    assert (view.status, view.decision.by, view.decision.comment) == ("rejected", "ben", "Too much")
    with pytest.raises(InvalidRequest, match="2 approvals"):
        request_approval(stack, ["ada"], agent="other")
    with pytest.raises(Forbidden, match="may not ask 'cy'"):
        request_approval(stack, ["ada", "cy"], agent="other")


def test_agent_can_neither_read_link_nor_decide(stack, receiver):
    reach, key = stack.client(), request_approval(stack, fields={"channel": "echo"})
    view = wait_for_status(reach, key, "waiting")
    metadata = get_receiver_calls(receiver, key)[0].json["reach"]
    token = metadata["prompt"]["link"].rpartition("/")[2]

    async def decode_activity_results(client):
        events = [event async for event in client.get_workflow_handle(key).fetch_history_events()]
        results = [
            payload for event in events for payload in event.activity_task_completed_event_attributes.result.payloads
        ]
        assert results
        return await client.data_converter.decode(results)

    activity_results = run_with_temporal_client(stack, decode_activity_results)
    assert token not in repr([view, activity_results, reach.events(key)]) + stack.read_logs()
    http_client.post(metadata["reply_url"], json={"type": "approved", "data": True})
    with pytest.raises(Forbidden):
        reach.decide(key, "approve")
    with pytest.raises(Forbidden, match="ben is not among those asked"):
        stack.client("ben").decide(key, "approve")
    with pytest.raises(InvalidRequest, match="configured address"):
        request_approval(stack, fields={"to": "agent@example.com"})
    assert reach.status(key).status == "waiting"


def test_forged_and_malformed_decision_signals_are_recorded_and_ignored(stack, smtp):
    reach, key, other_key = stack.client(), request_approval(stack), request_approval(stack)
    round_id = wait_for_status(reach, key, "waiting").open_question.round
    wait_for_status(reach, other_key, "waiting")
    link_codec = TokenCodec(stack.config["link_keys"])
    tokens = [
        TokenCodec(stack.config["payload_keys"]).encode(DecisionClaims(key, "ada", round_id, "approve", 0)),
        link_codec.encode(DecisionClaims(other_key, "ada", round_id, "approve", 0)),
        link_codec.encode(DecisionClaims(key, "ada", "an old round", "approve", 0)),
        link_codec.encode(DecisionClaims(key, "ben", round_id, "approve", 0)),
        wait_for_links(smtp, key)["ada"].rpartition("/")[2],
    ]

    def build_json_payload(data):
        return Payload(metadata={"encoding": b"json/plain"}, data=data)

    signals = [
        [],
        [build_json_payload(b"1"), build_json_payload(b"2")],
        [build_json_payload(b"{oops")],
        [build_json_payload(b'{"action": "approve"}')],
    ]
    signals += [[Payload(metadata={"encoding": name}, data=b"\x01junk" * 9)] for name in (b"binary/encrypted", b"?")]
    signals += [[build_json_payload(json.dumps({"token": token}).encode())] for token in tokens]

    def send_decision_signals(*inputs):
        async def send_signals(client):
            for payloads in inputs:
                await client.workflow_service.signal_workflow_execution(
                    SignalWorkflowExecutionRequest(
                        namespace="default",
                        workflow_execution=WorkflowExecution(workflow_id=key),
                        signal_name="decision",
                        input=Payloads(payloads=payloads),
                    )
                )

        run_with_temporal_client(stack, send_signals)

    def count_ignored_signals():
        return sum(entry.event == "ignored" for entry in reach.status(key).timeline)

    send_decision_signals(*signals)
    wait_until(lambda: count_ignored_signals() == len(signals), TIMEOUT_SECONDS)
    assert reach.status(key).status == "waiting"
    signal_json = stack.run_cli("decide", key, "approve", "--print", name="ada").stdout
    assert reach.status(key).status == "waiting"
    send_decision_signals([build_json_payload(signal_json.encode())])
    assert wait_until_closed(reach, key).status == "approved"


def test_ask_accepts_free_text_or_listed_choice(stack, smtp, run_in_background):
    reach, text_key, choice_key = stack.client(), make_unique_id(), make_unique_id()
    text_future = run_in_background(
        reach.ask, text_key, key=text_key, to="customer@example.org", timeout=TIMEOUT_SECONDS
    )
    choice_future = run_in_background(
        reach.ask, choice_key, key=choice_key, choices=["Red", "Blue"], approvers="cy", timeout=TIMEOUT_SECONDS
    )
    post_vote(wait_for_links(smtp, text_key)["customer"], "answer", answer="周二, please")
    assert post_vote(wait_for_links(smtp, choice_key)["cy"], "answer", answer="Green").status_code == 400
    http_client.post(wait_for_links(smtp, choice_key)["cy"], data={"choice": "1"})
    assert (text_future.result().answer, choice_future.result().answer) == ("周二, please", "Blue")


def test_reminders_and_escalation_tiers_continue_until_decision(stack, smtp):
    tiers = [{"after": "500ms", "approvers": "boss"}, {"after": "1h", "approvers": "cy"}]
    key = request_approval(stack, remind_every="1s", escalate=tiers)

    def count_emails_to_ada():
        return sum(email.recipients == ["ada@example.com"] for email in wait_for_emails(smtp, key))

    wait_until(lambda: count_emails_to_ada() > 1, TIMEOUT_SECONDS)
    post_vote(wait_until(lambda: wait_for_links(smtp, key).get("boss"), TIMEOUT_SECONDS), "approve")
    view = wait_until_closed(stack.client(), key)
    assert (view.status, view.decision.by) == ("approved", "boss")
    assert wait_for_links(smtp, key).keys() == {"ada", "boss"}


def test_cancelled_approval_rejects_decisions(stack, smtp):
    link = wait_for_links(smtp, key := request_approval(stack))["ada"]
    stack.client().cancel(key)
    assert wait_until_closed(stack.client(), key).status == "cancelled"
    assert post_vote(link, "approve").status_code == 410
    with pytest.raises(Conflict):
        stack.client("ada").decide(key, "approve")


def test_requires_approval_runs_tool_only_after_approval_and_passes_key(stack, smtp, run_in_background):
    tool_calls = []

    @stack.client().requires_approval("Refund {amount} EUR on {order}?", approvers=["ada"], timeout=TIMEOUT_SECONDS)
    def refund_order(order, amount=5, *, key):
        tool_calls.append((order, amount, key))
        return "refunded"

    approved_key, rejected_key = make_unique_id("order"), make_unique_id("order")
    approved_future = run_in_background(refund_order, approved_key, key=approved_key)
    rejected_future = run_in_background(refund_order, rejected_key, 9, key=rejected_key)
    assert f"Refund 5 EUR on {approved_key}?" in wait_for_emails(smtp, approved_key)[0].text and not tool_calls
    post_vote(wait_for_links(smtp, approved_key)["ada"], "approve")
    post_vote(wait_for_links(smtp, rejected_key)["ada"], "reject", comment="Fraud")
    with pytest.raises(NotApproved, match="rejected: Fraud"):
        rejected_future.result()
    assert approved_future.result() == refund_order(approved_key, key=approved_key) == "refunded"
    assert tool_calls == [(approved_key, 5, approved_key)] * 2


async def test_requires_approval_supports_async_tool(stack, smtp, run_in_background):
    @stack.client().requires_approval("Delete {name}?", approvers=["ada"], timeout=TIMEOUT_SECONDS)
    async def delete_table(name):
        return f"deleted {name}"

    name = make_unique_id("table")
    run_in_background(lambda: post_vote(wait_for_links(smtp, name)["ada"], "approve"))
    assert await delete_table(name) == f"deleted {name}"
