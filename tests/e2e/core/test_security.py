"""The scope of a link, key rotation, and the absence of plaintext payloads from storage and logs."""

import json
import os
import re
from pathlib import Path

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_email_settings,
    build_webhook_settings,
    extract_link,
    get_receiver_calls,
    http_client,
    make_unique_id,
    post_callback,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_emails,
    wait_for_events,
    wait_for_status,
    wait_until_closed,
)

from agent_reach.channels.registry import ENTRY_POINT_GROUP
from agent_reach.core.security.tokens import LinkClaims, TokenCodec
from agent_reach.core.signing import new_secret
from agent_reach.devstack.keys import generate_key
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

EXPECT_APPROVAL = {"type": "approval", "approvers": "ada"}


@pytest.fixture(scope="module")
def stack(receiver, smtp, tmp_path_factory):
    (dist_info := tmp_path_factory.mktemp("plugins") / "raising-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: raising")
    (dist_info / "entry_points.txt").write_text(
        f"[{ENTRY_POINT_GROUP}]\nraising = support.raising_channel:RaisingChannel"
    )
    python_paths = (dist_info.parent, Path(__file__).parents[2], os.environ.get("PYTHONPATH"))
    config = {
        "channels": {
            "hook": build_webhook_settings(script_receiver_responses(receiver)),
            "mail": build_email_settings(smtp),
            "raising": {"type": "raising"},
            "shop": build_webhook_settings(receiver, headers={"x-token": "123456"}),
        },
        "rules": [{"match": {"intent": "progress"}, "channel": "mail", "digest": "200ms"}],
        "default_channel": "hook",
        "escalation": {"channel": "mail"},
        "people": {"ada": {"addresses": {"mail": "ada@example.com"}}, "ben": {"addresses": {"raising": "ben"}}},
    }
    with Stack(config, env={"PYTHONPATH": os.pathsep.join(map(str, filter(None, python_paths)))}) as stack:
        yield stack


@pytest.fixture(scope="module")
def pending_approval(stack):
    stack.client().send("Mine", key="pending", thread_id="pending", expect=EXPECT_APPROVAL)
    return wait_for_status(stack.client(), "pending", "waiting")


def test_link_authorizes_only_its_own_request(stack, pending_approval, receiver):
    round_id = pending_approval.open_question.round
    other_key = stack.client().send("Other", expect=EXPECT_APPROVAL).wait(TIMEOUT_SECONDS).envelope_id
    stack.client().send("Hook", key=(key := make_unique_id())).wait(TIMEOUT_SECONDS)
    expected_statuses_by_token = {
        TokenCodec(stack.config["link_keys"]).encode(LinkClaims(other_key, "ada", round_id)): 410,
        TokenCodec(stack.config["payload_keys"]).encode(LinkClaims("pending", "ada", round_id)): 401,
        get_receiver_calls(receiver, key)[0].json["reach"]["reply_url"].rpartition("/")[2]: 401,
    }
    for token, expected_status in expected_statuses_by_token.items():
        assert http_client.post(f"{stack.url}/a/{token}", data={"action": "approve"}).status_code == expected_status
    assert {stack.client().status(request_key).status for request_key in ("pending", other_key)} == {"waiting"}


def test_retired_link_key_invalidates_links_and_reissue_sends_new_ones(stack, smtp):
    reach, key = stack.client(), make_unique_id()
    reach.send(key, key=key, expect=EXPECT_APPROVAL).wait(TIMEOUT_SECONDS)
    old_link = extract_link(wait_for_emails(smtp, key)[0])
    old_decision = json.loads(stack.run_cli("decide", key, "reject", "--print", "--json", name="ada").stdout)
    stack.rewrite_config({"link_keys": [generate_key("link")]})
    wait_until(lambda: http_client.get(old_link).status_code == 401, TIMEOUT_SECONDS)
    wait_until(lambda: "config_reloaded" in stack.workers[0].read_output(), TIMEOUT_SECONDS)
    run_with_temporal_client(stack, lambda client: client.get_workflow_handle(key).signal("decision", old_decision))
    assert stack.run_cli("reissue-links", name="ada").returncode == 0
    http_client.post(extract_link(wait_for_emails(smtp, key, 2)[1]), data={"action": "approve"})
    assert (view := wait_until_closed(reach, key)).status == "approved"
    assert any("not signed with a current link key" in entry.detail for entry in view.timeline)
    assert "reissue_links" in stack.run_cli("audit", name="ada").stdout


def test_saga_forwards_secret_lookalike_and_fails_on_real_secret(stack, receiver):
    def run_forwarding_saga(channel, value):
        """Return the final view, and the IDs that step 1 sent, of a saga whose step 0 gets `value` in its response."""
        first_step = {"channel": channel, "payload": {"answers": [{"json": {"id": value}}]}}
        sent = stack.client().saga([first_step, {"payload": {"id": "{{ steps.0.response.id }}"}}])
        view = wait_until_closed(stack.client(), sent.envelope_id)
        return view, [call.json["payload"]["id"] for call in get_receiver_calls(receiver, sent.envelope_id)[1:]]

    assert run_forwarding_saga("shop", "ord_91234567")[1] == ["ord_91234567"]
    assert run_forwarding_saga("hook", "123456")[1] == ["123456"]
    view, forwarded_ids = run_forwarding_saga("shop", "123456")
    assert (view.status, view.steps[0].response, forwarded_ids) == ("compensated", {"id": "[secret removed]"}, [])


def list_audit_details(stack, action):
    return [entry["detail"] for entry in stack.client("ada").call("GET", "audit", action=action)["entries"]]


def test_retired_signing_secret_neither_signs_nor_verifies_and_rotation_is_audited(stack, receiver):
    reach, key = stack.client(), make_unique_id()
    old_secrets, earlier_entries = [*receiver.secrets], list_audit_details(stack, "keys")
    reach.send("Before", key=key, thread_id=key, expect={"type": "callback"}).wait(TIMEOUT_SECONDS)
    reload_count = stack.read_logs().count("config_reloaded")
    receiver.secrets[:] = [new_secret()]
    stack.rewrite_config({"channels": {"hook": {"secrets": receiver.secrets}}})
    wait_until(lambda: stack.read_logs().count("config_reloaded") == reload_count + 2, TIMEOUT_SECONDS)
    assert post_callback(stack, "hook", old_secrets, {"thread_id": key, "data": "forged"}).status_code == 401
    assert post_callback(stack, "hook", receiver.secrets, {"thread_id": key, "data": "true"}).status_code == 200
    assert wait_until_closed(reach, key).answer == "true"
    view = reach.send("After").wait(TIMEOUT_SECONDS)
    assert view.status == "delivered"
    assert len(get_receiver_calls(receiver, view.envelope_id)[0].headers["webhook-signature"].split()) == 1
    wait_until(lambda: "changed: channels" in list_audit_details(stack, "reload"), TIMEOUT_SECONDS)
    (entry,) = wait_until(lambda: {*list_audit_details(stack, "keys")} - {*earlier_entries}, TIMEOUT_SECONDS)
    assert "channels.hook" in entry and receiver.secrets[0] not in entry


def restart_with_payload_keys(stack, payload_keys):
    stack.rewrite_config({"payload_keys": payload_keys})
    for process in (*stack.workers, *stack.gateways):
        process.stop()
    stack.start()


def test_payload_keys_rotate_with_open_requests_and_missing_key_loses_nothing(stack, receiver):
    reach, key = stack.client(), make_unique_id()
    (old_payload_key,), new_payload_key = stack.config["payload_keys"], generate_key("payload")
    reach.send("Before", key=key, thread_id=key, expect={"type": "callback"}).wait(TIMEOUT_SECONDS)
    reach.send({"answers": [400]}, key=f"{key}-dead", thread_id=(thread_id := make_unique_id())).wait(TIMEOUT_SECONDS)
    approval = reach.send("Approve", expect={"type": "approval", "approvers": "ada"}, channel="mail")
    items = [{"envelope_id": f"{key}-{code}", "payload": {"answers": [code]}} for code in (200, 400)]
    batch = reach.send_many(items)
    assert (approval.wait(TIMEOUT_SECONDS).status, batch.wait(TIMEOUT_SECONDS).status) == ("waiting", "dead")
    earlier_entries = list_audit_details(stack, "keys")
    restart_with_payload_keys(stack, [new_payload_key])
    headers = {"authorization": f"Bearer {stack.get_key()}"}
    response = http_client.get(f"{stack.url}/v1/reach/{key}", headers=headers)
    assert response.status_code == 503 and "add it to payload_keys" in response.text
    assert reach.send("Meanwhile", thread_id=key, key=f"{key}-2").envelope_id
    wait_until(lambda: "payload_key_missing" in stack.workers[0].read_output(), TIMEOUT_SECONDS)
    metrics = http_client.get(f"{stack.url}/metrics").text
    assert re.search(r'faults_total{kind="payload_key_missing"} [1-9]', metrics)
    restart_with_payload_keys(stack, [new_payload_key, old_payload_key])
    wait_until(lambda: {*list_audit_details(stack, "keys")} - {*earlier_entries}, TIMEOUT_SECONDS)
    stack.client("ada").decide(f"{key}-dead", "drop")
    assert [event.type for event in wait_for_events(reach, thread_id, 2)] == ["dead", "dropped"]
    assert reach.send("Before", key=key, thread_id=key, expect={"type": "callback"}).duplicate
    http_client.post(get_receiver_calls(receiver, key)[0].json["reach"]["reply_url"], json="after")
    assert (wait_until_closed(reach, key).answer, wait_until_closed(reach, f"{key}-2").status) == ("after", "delivered")
    stack.client("ada").decide(approval.envelope_id, "approve")
    stack.client("ada").decide(f"{key}-400", "drop")
    assert wait_until_closed(reach, approval.envelope_id).status == "approved"
    assert wait_until_closed(reach, batch.envelope_id).items == {"delivered": 1, "dropped": 1}


def test_payload_marker_appears_in_no_server_file_or_log(stack, receiver, smtp):
    reach, operator, marker, key = stack.client(), stack.client("ada"), make_unique_id("marker"), make_unique_id()
    echoed_payload = {"text": marker, "answers": [{"json": {"echo": marker}}]}
    refused_payload = {"text": marker, "answers": [{"status": 400, "json": {"error": marker}}]}
    compensation = {"payload": {"undo": "{{ steps.0.response.echo }}"}}
    items = [
        {"envelope_id": make_unique_id(), "payload": payload}
        for payload in (echoed_payload, echoed_payload, refused_payload)
    ]
    batch = reach.send_many(items)
    handles = {
        "single": reach.send(echoed_payload, key=key),
        "ordered": reach.send(echoed_payload, thread_id=key),
        "e-mail": reach.send(marker, channel="mail", to=f"{marker}@example.com"),
        "digest": reach.send(marker, intent="progress", to=f"{marker}@example.com"),
        "saga": reach.saga([{"payload": echoed_payload, "compensate": compensation}, {"payload": refused_payload}]),
        "callback": reach.send(marker, thread_id=key, expect={"type": "callback"}),
        "approval": reach.send(marker, expect=EXPECT_APPROVAL),
        "dead": reach.send(refused_payload),
        "send raises": reach.send(marker, channel="raising", to=marker),
        "activity raises": reach.send(marker, channel="raising", expect=EXPECT_APPROVAL | {"approvers": "ben"}),
    }
    keys = {scenario: handle.wait(TIMEOUT_SECONDS).envelope_id for scenario, handle in handles.items()}
    http_client.post(get_receiver_calls(receiver, key)[0].json["reach"]["reply_url"], json=marker)
    post_callback(stack, "hook", receiver.secrets, {"thread_id": key, "data": marker})
    wait_for_status(reach, items[2]["envelope_id"], "dead")
    operator.decide(items[2]["envelope_id"], "drop")
    operator.decide(keys["approval"], "approve", comment=marker)
    stack.client("ben").decide(keys["activity raises"], "reject", comment=marker)
    operator.decide(keys["send raises"], "mark_delivered", comment=marker)
    operator.decide(keys["dead"], "drop", comment=marker)
    final_statuses = {scenario: wait_until_closed(reach, key).status for scenario, key in keys.items()}
    assert final_statuses == dict.fromkeys(keys, "delivered") | {
        "saga": "compensated",
        "callback": "answered",
        "approval": "approved",
        "dead": "dropped",
        "activity raises": "rejected",
    }
    assert batch.wait(TIMEOUT_SECONDS).items["delivered"] == 2
    wait_for_emails(smtp, "agent-reach decide")
    stack.stop()
    stored_bytes = b"".join(
        path.read_bytes()
        for server in (stack.temporal, stack.redis)
        for path in server.log_path.parent.rglob("*")
        if path.is_file()
    )
    assert all(text.encode() in stored_bytes for text in (key, ":ledger", "RuntimeError", "ReachEscalation"))
    assert marker.encode() not in stored_bytes and marker not in stack.read_logs()
