import base64
import hmac
import json
import time
from urllib.parse import parse_qs

import pytest

from agent_reach.channels.base import Inbound
from agent_reach.core.delivery import Kind, Outcome, Prompt, Report
from agent_reach.core.errors import ConfigError, InvalidRequest, NotFound, Unauthorized
from agent_reach.core.security.redaction import REMOVED_SECRET_MARKER
from agent_reach.testing.conformance import attempt, open_channel, sample_delivery
from agent_reach.testing.receiver import Answer, MockReceiver

SPECIAL_CHARACTERS = 'a/b?c=d&e#f "g" {{ 7*7 }} +%2F 磁盘'
SENT_OUTCOME = Outcome(Kind.SENT, receipt="c/7")
VERDICT_SETTINGS = {"verdict": "state", "rejected": ["denied", False], "pending": "open"}
CALLBACK_SETTINGS = {"token": ["new-callback-word", "old-callback-word"], "thread_id": "ref", "event_id": "id"}


@pytest.fixture
def receiver():
    with MockReceiver() as server:
        yield server


@pytest.fixture
def open_http_channel(receiver):
    def open_with_settings(path="/cases", **settings):
        return open_channel({"type": "http", "url": receiver.url + path} | settings)

    return open_with_settings


async def test_template_values_are_escaped_in_url_headers_and_body(open_http_channel, receiver):
    body = {"content": "{{ payload.text }}", "n": "{{ payload.n }}", "note": "for {{ to }}", "task": "{{ task_id }}"}
    body |= {"notify": "{{ reply_url }}", "id": "{{ delivery_id }}"}
    delivery = sample_delivery({"text": SPECIAL_CHARACTERS, "n": [1, True]}, to=["ann"], reply_url="http://r/1")
    receiver.script({"case": {"id": 7}})
    path = "/t/{{ payload.text }}/cases?q={{ payload.text }}"
    async with open_http_channel(
        path, method="put", body=body, headers={"X-Ref": "{{ thread_id }}"}, receipt="case.id"
    ) as channel:
        outcome = await channel.send(delivery)
    (call,) = receiver.calls
    assert (call.method, call.path, call.query) == ("PUT", f"/t/{SPECIAL_CHARACTERS}/cases", {"q": SPECIAL_CHARACTERS})
    assert call.headers["x-ref"] == "chat-9"
    expected = {"content": SPECIAL_CHARACTERS, "n": [1, True], "note": "for ann", "task": None}
    assert call.json == expected | {"notify": "http://r/1", "id": delivery.id}
    assert (outcome.kind, outcome.receipt, outcome.response) == (Kind.SENT, "7", {"case": {"id": 7}})


async def test_payload_is_default_body(open_http_channel, receiver):
    async with open_http_channel() as channel:
        await channel.send(sample_delivery({"amount": 5}))
        assert not (channel.can("status") or channel.can("recall") or channel.polls_for_verdict)
    assert receiver.calls[0].json == {"amount": 5}


async def test_form_body_is_url_encoded(open_http_channel, receiver):
    body = {"text": "{{ payload.text }}", "tags": ["a", 2], "urgent": True, "task": "{{ task_id }}"}
    async with open_http_channel(encoding="form", body=body) as channel:
        await channel.send(sample_delivery({"text": SPECIAL_CHARACTERS}))
    assert parse_qs(receiver.calls[0].body.decode()) == {
        "text": [SPECIAL_CHARACTERS],
        "tags": ["a", "2"],
        "urgent": ["true"],
    }


@pytest.mark.parametrize(
    ("settings", "value", "expected_message"),
    [
        ({"path": "/cases/{{ payload.v }}/notes"}, "..", "path"),
        ({"path": "/cases/{{ payload.v }}"}, "", "path"),
        ({"headers": {"X-Ref": "{{ payload.v }}"}}, "1\r\nX-Admin: 1", "line break"),
        ({"body": {"a": "{{ payload.missing }}"}}, "", "missing"),
        ({"body": {"a": "{{ to }}"}}, "", "'to'"),
        ({"body": {"a": "{{ payload.v.__class__ }}"}}, "", "unsafe"),
    ],
)
async def test_invalid_template_value_is_refused_without_sending(
    open_http_channel, receiver, settings, value, expected_message
):
    async with open_http_channel(**settings) as channel:
        outcome = await attempt(channel, sample_delivery({"v": value}))
    assert outcome.kind is Kind.REFUSED and expected_message in outcome.detail and not receiver.calls


async def test_200_without_receipt_is_unknown(open_http_channel, receiver):
    receiver.script({"ok": False, "error": "no credit"})
    async with open_http_channel(receipt="case.id") as channel:
        outcome = await channel.send(sample_delivery())
    assert outcome.kind is Kind.UNKNOWN and "no credit" in outcome.detail


@pytest.mark.parametrize(
    "response, expected_kind",
    [
        ({"ok": False}, Kind.UNKNOWN),
        ({"errcode": 40001}, Kind.UNKNOWN),
        ({"errors": [{"message": "no credit"}]}, Kind.UNKNOWN),
        ({"success": True, "errcode": "0", "error": None, "errors": []}, Kind.SENT),
        (Answer(303, headers={"Location": "/cases/7"}), Kind.UNKNOWN),
        (Answer(308, headers={"Location": "/v2/cases"}), Kind.REFUSED),
    ],
)
async def test_error_in_200_body_or_redirect_to_result_is_unknown_by_default(
    open_http_channel, receiver, response, expected_kind
):
    receiver.script(response)
    async with open_http_channel() as channel:
        assert (await channel.send(sample_delivery())).kind is expected_kind


async def test_409_is_unknown_only_with_idempotency_header(open_http_channel, receiver):
    receiver.script(409, 409)
    delivery = sample_delivery()
    async with (
        open_http_channel(idempotency_header="Idempotency-Key", dedup_window="24h") as idempotent_channel,
        open_http_channel() as default_channel,
    ):
        kinds = [(await channel.send(delivery)).kind for channel in (idempotent_channel, default_channel)]
    assert kinds == [Kind.UNKNOWN, Kind.REFUSED]
    assert [call.headers.get("idempotency-key") for call in receiver.calls] == [delivery.id, None]


async def test_response_redacts_only_credentials_and_personal_link(open_http_channel, receiver):
    prompt = Prompt("ack", "https://reach.example.com/a/Zq3pX9vB2mN7cK4wR8tY1uL6sD0fG5hJ", "r1")
    headers = {"Authorization": "Bearer echoed-credential", "X-Tenant": "acme-corp"}
    public_fields = {"self": receiver.url + "/cases/7", "tenant": "acme-corp"}
    receiver.respond = lambda call: public_fields | {"auth": "echoed-credential", "link": call.json["link"]}
    async with open_http_channel(headers=headers, body={"link": "{{ link }}"}) as channel:
        outcome = await channel.send(sample_delivery(prompt=prompt))
    assert receiver.calls[0].json == {"link": prompt.link}
    assert outcome.response == public_fields | {"auth": REMOVED_SECRET_MARKER, "link": REMOVED_SECRET_MARKER}


async def test_status_reports_verdict(open_http_channel, receiver):
    receiver.script({"state": "OPEN"}, {"state": "granted"}, {"state": "Denied"}, {"state": False}, 404, 500)
    status = {"url": receiver.url + "/cases/{{ receipt }}"} | VERDICT_SETTINGS
    async with open_http_channel(status=status, headers={"Authorization": "Bearer status-word"}) as channel:
        reports = [await channel.status(sample_delivery(), SENT_OUTCOME) for _ in range(6)]
        assert channel.can("status") and channel.polls_for_verdict
    expected = [(True, None), (True, "granted"), (True, "rejected"), (True, "rejected"), (None, None), (None, None)]
    assert [(report.arrived, report.type) for report in reports] == expected
    assert reports[1].data == {"state": "granted"}
    call = receiver.calls[0]
    assert (call.method, call.path, call.body) == ("GET", "/cases/c/7", b"")
    assert call.headers["authorization"] == "Bearer status-word"


async def test_status_resolves_unknown_outcome_only_with_proof(open_http_channel, receiver):
    receiver.script({"items": [{"id": 1}]}, {"items": []}, Answer(body=b"<html>"), 404, Answer(reset=True))
    status = {"url": receiver.url + "/cases?ref={{ delivery_id }}", "arrived": "items.0.id", "missing": 404}
    async with open_http_channel(status=status) as channel:
        reports = [await channel.status(sample_delivery(), Outcome(Kind.UNKNOWN)) for _ in range(5)]
    assert [report.arrived for report in reports] == [True, None, None, False, None]


async def test_status_by_receipt_is_inconclusive_without_receipt(open_http_channel, receiver):
    status = {"url": receiver.url + "/cases/{{ receipt }}", "arrived": "id", "missing": [404]}
    async with open_http_channel(status=status) as channel:
        report = await channel.status(sample_delivery(), Outcome(Kind.UNKNOWN))
    assert report == Report(detail=report.detail) and "receipt" in report.detail and not receiver.calls


async def test_recall_is_idempotent_and_sends_no_credentials_to_other_host(open_http_channel):
    with MockReceiver() as other:
        other.script(204, 410, 404, {"success": False})
        recall = {"url": other.url + "/cases/{{ receipt }}"}
        async with open_http_channel(recall=recall, headers={"Authorization": "Bearer recall-word"}) as channel:
            kinds = [(await channel.recall(sample_delivery(), SENT_OUTCOME)).kind for _ in range(4)]
    assert kinds == [Kind.SENT, Kind.SENT, Kind.REFUSED, Kind.UNKNOWN]
    assert other.calls[0].method == "DELETE" and "authorization" not in other.calls[0].headers


def create_callback_request(body, headers=None, query=None):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"authorization": "Bearer new-callback-word"} if headers is None else headers
    return Inbound("POST", "", query or {}, headers, raw)


async def test_callback_verdict_maps_to_kind_and_type(open_http_channel):
    async with open_http_channel(callback=CALLBACK_SETTINGS | VERDICT_SETTINGS) as channel:
        bodies = [{"ref": 9, "id": "e1", "state": state} for state in ("granted", "denied", "open", None)]
        events = [(await channel.receive(create_callback_request(body))).callbacks[0] for body in bodies]
    expected = [("callback", "granted"), ("callback", "rejected"), ("receipt", "open"), ("receipt", "pending")]
    assert [(event.kind, event.type) for event in events] == expected
    assert (events[0].thread_id, events[0].event_id, events[0].data) == ("9", "e1", bodies[0])


async def test_form_callback_is_matched_by_receipt_and_deduplicated_by_body(open_http_channel):
    headers = {"x-token": "form-callback-word", "content-type": "application/x-www-form-urlencoded"}
    callback = {"token": "form-callback-word", "token_header": "X-Token", "receipt": "sid"}
    async with open_http_channel(receipt="id", callback=callback) as channel:
        bodies = (b"sid=7&s=a", b"sid=7&s=a", b"sid=7&s=b")
        first, duplicate, other = [
            (await channel.receive(create_callback_request(body, headers))).callbacks[0] for body in bodies
        ]
    assert (first.kind, first.reference, first.data) == ("callback", "7", {"sid": "7", "s": "a"})
    assert first.event_id == duplicate.event_id != other.event_id


async def test_callback_accepts_configured_tokens_only(open_http_channel):
    basic_auth = "Basic " + base64.b64encode(b"any:new-callback-word").decode()
    body = {"ref": "t"}
    async with open_http_channel(callback=CALLBACK_SETTINGS) as channel:
        valid_calls = [
            create_callback_request(body, {"authorization": authorization})
            for authorization in ("old-callback-word", basic_auth)
        ]
        for call in (*valid_calls, create_callback_request(body, {}, {"token": "new-callback-word"})):
            assert (await channel.receive(call)).callbacks[0].thread_id == "t"
        for authorization in ("", "Bearer", "Bearer new-callback-wor", "Basic é", "é"):
            with pytest.raises(Unauthorized):
                await channel.receive(create_callback_request(body, {"authorization": authorization}))


async def test_hmac_covers_body_and_fresh_timestamp(open_http_channel):
    hmac_settings = {"secrets": ["new-hmac-word", "old-hmac-word"], "header": "X-Sig", "prefix": "v0="}
    hmac_settings |= {"timestamp_header": "X-Time", "signed": "v0:{timestamp}:{body}"}
    body = b'{"ref": "t"}'

    def create_signed_callback(secret, age_seconds=0, sent_body=body):
        timestamp = str(int(time.time()) - age_seconds)
        mac = hmac.new(secret.encode(), f"v0:{timestamp}:".encode() + body, "sha256").hexdigest()
        return create_callback_request(sent_body, {"x-sig": f"v0={mac}", "x-time": timestamp})

    async with open_http_channel(callback={"hmac": hmac_settings, "thread_id": "ref"}) as channel:
        for secret in hmac_settings["secrets"]:
            assert (await channel.receive(create_signed_callback(secret))).callbacks[0].thread_id == "t"
        forged = create_signed_callback("new-hmac-word", sent_body=b'{"ref": "u"}')
        for call in (
            create_signed_callback("other-hmac-word"),
            create_signed_callback("new-hmac-word", age_seconds=900),
            forged,
            create_callback_request(body, {}),
        ):
            with pytest.raises(Unauthorized):
                await channel.receive(call)


async def test_unmatchable_callback_error_states_reason(open_http_channel):
    async with open_http_channel(callback=CALLBACK_SETTINGS) as channel, open_http_channel() as default_channel:
        for body, expected_message in (
            ({"x": 1}, "nothing at ref"),
            ({"ref": "t" * 300}, "ref: is longer"),
            (b"{", "JSON"),
        ):
            with pytest.raises(InvalidRequest, match=expected_message):
                await channel.receive(create_callback_request(body))
        with pytest.raises(NotFound):
            await default_channel.receive(create_callback_request({"ref": "t"}))


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"url": "http://{{ payload.host }}/x"}, "url: the host must be a literal"),
        ({"body": {"a": "{{ oops"}}, "body: the template failed"),
        ({"body": '{"a": "{{ payload.text }}"}'}, "body: write it as a mapping"),
        ({"dedup_window": "1h"}, "set idempotency_header"),
        ({"callback": {"thread_id": "ref"}}, "callback: set token or hmac"),
        ({"callback": CALLBACK_SETTINGS | {"token": ""}}, "callback.token: expected one secret"),
        ({"callback": CALLBACK_SETTINGS | {"verdict": "state"}}, "rejected: is required"),
        ({"callback": CALLBACK_SETTINGS | {"receipt": "id"}}, "receipt: is required"),
        ({"status": {"url": "http://127.0.0.1/x"}}, "status: set arrived or verdict"),
    ],
)
async def test_invalid_settings_error_names_field_and_fix(open_http_channel, settings, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        async with open_http_channel(**settings):
            pass
