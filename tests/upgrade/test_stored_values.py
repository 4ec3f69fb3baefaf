"""Stored payloads and tokens decode to the values that format 1 wrote.

msgspec ignores an unknown key and takes the field's default, so a rename that loses a stored name raises no error.
`format_1_samples.json` was written by 0.1.0. It has one value of each stored type, under the name that the type had
then, with no field at its default. Never regenerate it.
"""

import asyncio
import json
from collections import defaultdict
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from upgrade.fixture_stack import FIXTURES_DIRECTORY, LINK_KEY, PAYLOAD_KEY, load_histories

from agent_reach.core import attempts, batch, digests, plan, threads
from agent_reach.core.audit_entries import AuditEntry
from agent_reach.core.control_state import ControlChange, ControlState
from agent_reach.core.decision import DecisionVerification
from agent_reach.core.delivery import Report
from agent_reach.core.escalation import EscalationItem, EscalationNotice
from agent_reach.core.ids import compute_hash, derive_delivery_id
from agent_reach.core.request import Request
from agent_reach.core.security.encryption import PayloadCipher
from agent_reach.core.security.tokens import DecisionClaims, LinkClaims, ReplyClaims, TokenCodec
from agent_reach.core.serialization import convert_to_type, to_builtins
from agent_reach.core.views import RequestView
from agent_reach.gateway.console.session import SessionClaims
from agent_reach.gateway.routes.websocket_session import ReplyToClaims, SocketClaims
from agent_reach.services.channel_health import ChannelHealth
from agent_reach.stores.temporal.codec import create_data_converter
from agent_reach.workflows.thread.workflow import ThreadState

RELEASE = FIXTURES_DIRECTORY / "0.1.0"
SAMPLES = json.loads((Path(__file__).parent / "format_1_samples.json").read_text())
SAMPLE_TYPES = {
    "Order": attempts.SendInput,
    "Ruling": DecisionVerification,
    "Notice": EscalationNotice,
    "Submission": plan.Submission,
    "Ownership": plan.Ownership,
    "Opened": plan.RouteResult,
    "News": threads.ThreadUpdate,
    "Offer": threads.PermitOffer,
    "Turn": threads.SendPermit,
    "Push": threads.PushInput,
    "Pushed": threads.PushResult,
    "Parked": threads.UnmatchedCallback,
    "Gathered": digests.DigestState,
    "Summary": digests.SummarySubmission,
    "Digested": digests.DigestResult,
    "Batch": batch.Batch,
    "Chunk": batch.Chunk,
    "ChunkResult": batch.ChunkResult,
    "Follow": batch.FollowItemsInput,
    "Change": ControlChange,
    "ControlState": ControlState,
    "AuditEntry": AuditEntry,
    "Report": Report,
    "ThreadState": ThreadState,
    "Vitals": ChannelHealth,
}
# By where a payload stands in a history, and the stored name of its workflow, activity, signal or memo field.
RECORDED_TYPES = {
    "input ReachRequest": plan.Submission,
    "input ReachBatch": batch.Batch,
    "input ReachThread": ThreadState,
    "input ReachEventPage": list[threads.EventRecord],
    "input ReachEscalation": EscalationNotice,
    "input ReachDigest": digests.DigestState,
    "input ReachSummary": digests.DigestState,
    "input ReachParkedCallback": threads.UnmatchedCallback,
    "input send": attempts.SendInput,
    "input send_chunk": batch.Chunk,
    "input follow_items": batch.FollowItemsInput,
    "result ReachRequest": RequestView,
    "result route": plan.RouteResult,
    "result reroute": plan.DeliveryTarget,
    "result check_decision": DecisionVerification,
    "result send_chunk": batch.ChunkResult,
    "result follow_items": list[batch.ItemGroup],
    "result write_summary": digests.SummarySubmission,
    "signal news": threads.ThreadUpdate,
    "signal thread_turn": threads.SendPermit | None,
    "signal trouble": EscalationItem,
    "signal join": digests.DigestItem,
    "signal digested": digests.DigestResult,
    "signal change": ControlChange,
    "memo reach": plan.Ownership,
    "memo audit": AuditEntry,
}


def iterate_payloads(events):
    """Yield the location and the payloads of each value in one history."""
    started = events[0].workflow_execution_started_event_attributes
    yield f"input {started.workflow_type.name}", started.input.payloads
    yield f"result {started.workflow_type.name}", events[
        -1
    ].workflow_execution_completed_event_attributes.result.payloads
    for name, payload in started.memo.fields.items():
        yield f"memo {name}", [payload]
    for event in events:
        signal, scheduled = (
            event.workflow_execution_signaled_event_attributes,
            event.activity_task_scheduled_event_attributes,
        )
        yield f"signal {signal.signal_name}", signal.input.payloads
        yield f"input {scheduled.activity_type.name}", scheduled.input.payloads
        if (completed := event.activity_task_completed_event_attributes).scheduled_event_id:
            activity_type = events[
                completed.scheduled_event_id - 1
            ].activity_task_scheduled_event_attributes.activity_type
            yield f"result {activity_type.name}", completed.result.payloads
        if "result" in (marker := event.marker_recorded_event_attributes.details):
            yield f"result {json.loads(marker['data'].payloads[0].data)['activity_type']}", marker["result"].payloads


@pytest.fixture(scope="module")
def recorded_values():
    async def decode_histories():
        converter, values = create_data_converter(PayloadCipher([PAYLOAD_KEY])), defaultdict(list)
        for entry in load_histories(RELEASE):
            for location, payloads in iterate_payloads(WorkflowHistory.from_json(entry["id"], entry["history"]).events):
                values[location] += await converter.decode(payloads) if payloads else []
        return values

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(decode_histories())


def select_stored_keys(value, stored):
    """Return `value` without the keys that `stored` lacks: a later release may add fields."""
    if isinstance(value, dict) and isinstance(stored, dict):
        return {key: select_stored_keys(item, stored[key]) for key, item in value.items() if key in stored}
    if isinstance(value, list) and isinstance(stored, list):
        return [select_stored_keys(item, stored_item) for item, stored_item in zip(value, stored, strict=True)]
    return value


def assert_round_trip(stored, stored_type):
    assert select_stored_keys(to_builtins(convert_to_type(stored, stored_type)), stored) == stored


@pytest.mark.parametrize("location", RECORDED_TYPES)
def test_recorded_payloads_keep_every_field(recorded_values, location):
    assert recorded_values[location]
    for stored in recorded_values[location]:
        assert_round_trip(stored, RECORDED_TYPES[location])


@pytest.mark.parametrize("name", SAMPLE_TYPES)
def test_sample_keeps_every_field(name):
    assert_round_trip(SAMPLES[name], SAMPLE_TYPES[name])


def test_batch_result_keeps_every_field(recorded_values):
    for stored in (*recorded_values["result ReachBatch"], SAMPLES["BatchView"]):
        assert_round_trip(stored["groups"], list[batch.ItemGroup])
        assert_round_trip({key: value for key, value in stored.items() if key != "groups"}, RequestView)


def test_fields_that_prevent_duplicates_decode_to_their_attributes():
    submission, order = SAMPLES["Submission"], SAMPLES["Order"]
    assert convert_to_type(submission, plan.Submission).outcome_unknown_since == submission["unsure_since"]
    assert convert_to_type(SAMPLES["Ownership"], plan.Ownership).content_hash == "content"
    send_input = convert_to_type(order, attempts.SendInput)
    assert (send_input.attempt_id, send_input.local_since) == ("holder", order["local_since"])
    assert (send_input.admitted, send_input.reserved, send_input.may_repeat) == (True, True, True)
    result = attempts.parse_result(SAMPLES["Result"], attempts.NotStarted)
    assert (result.has_unknown_earlier_attempt, result.duration_seconds) == (True, SAMPLES["Result"]["duration"])


def test_prompt_update_keeps_the_fields_of_its_message():
    stored = SAMPLES["Closing"]
    encoded = to_builtins(convert_to_type(stored, attempts.PromptUpdate))
    message_keys = "delivery_id envelope channel to trusted_to payload source results step ask compensates last holder"
    assert encoded == stored | {"order": {key: stored["order"][key] for key in message_keys.split()}}


@pytest.mark.parametrize(
    ("set_keys", "expected_type"),
    [
        (["outcome", "duration", "deduplicated", "unsure", "unhealthy", "outage"], attempts.Completed),
        (["wait"], attempts.Deferred),
        (["unhealthy"], attempts.Diverted),
        (["reserved"], attempts.Admitted),
        ([], attempts.Admitted),
    ],
)
def test_untagged_result_decodes_to_its_type(set_keys, expected_type):
    values = {key: SAMPLES["Result"][key] for key in set_keys}
    stored = dict.fromkeys(SAMPLES["Result"], False) | {"outcome": None, "wait": None, "duration": 0.0} | values
    result = attempts.parse_result(stored, attempts.Admitted)
    assert type(result) is expected_type
    assert select_stored_keys(to_builtins(result), values) == values
    assert attempts.parse_result(to_builtins(result), attempts.Admitted) == result


def test_recorded_requests_keep_their_content_hash(recorded_values):
    content_hashes = {owner["content"] for owner in recorded_values["memo reach"]}
    for submission in recorded_values["input ReachRequest"]:
        assert compute_hash(Request(**submission["request"]).to_stored_dict()) in content_hashes


def test_delivery_id_is_unchanged():
    assert derive_delivery_id("bot", "磁盘-7", "step0/ada") == "bb0c230d-7b20-509c-90f4-a02482137b69"


def test_recorded_links_decode_to_their_claims():
    paths, codec = json.loads((RELEASE / "paths.json").read_text()), TokenCodec([LINK_KEY])
    link_token, reply_token = (paths[name].rpartition("/")[2] for name in ("link", "reply"))
    assert codec.decode(LinkClaims, link_token) == LinkClaims(
        envelope_id="approval", person="ada", round="8a85736c8447.1"
    )
    expected = ReplyClaims(agent_id="bot", envelope_id="saga", thread_id="saga", channel="hook", step=1)
    assert codec.decode(ReplyClaims, reply_token) == expected


@pytest.mark.parametrize(
    ("token", "claims"),
    [
        (
            "UGklSwDUzCRv5871PHfBbmIlOntAgB0oNA7iNaDxWVim5ytuFoGfaaP4nt2nFeJzOLUv8xryvqF738Ul8wNyCr7p2pHVst-v_g",
            DecisionClaims(
                envelope_id="key",
                person="ada",
                round="r.1",
                action="replay",
                at=1.5,
                comment="why",
                answer="yes",
                channel="mail",
                to=["a"],
            ),
        ),
        (
            "8p2neh11XYchaA-Sf4ALTbxn_wwEuVwymcEPERGQK6KNrstPsisX5N5Kr6ue7CM",
            SocketClaims(channel="web", agent_id="bot", thread_id="thread", user="li", expires_at=1.5),
        ),
        (
            "7p808OJ9M5hBGmx86ErZzzweOI8SEXQgd5L4G_UrmNaHjVNrZA",
            ReplyToClaims(stream="stream", user="li", envelope_id="key"),
        ),
        (
            "Trr-iCE-V-PFtHIvQCkLwjFdaR_PEt-RETy7I9pqjMhF4lWD_sbf",
            SessionClaims(person="ada", key_hash="hash", expires_at=1.5, id="id"),
        ),
    ],
    ids=["decision", "websocket", "shown message", "console session"],
)
def test_token_from_format_1_decodes_and_encodes_identically(token, claims):
    codec = TokenCodec([LINK_KEY])
    assert codec.decode(type(claims), token) == claims
    assert codec.encode(claims) == token
