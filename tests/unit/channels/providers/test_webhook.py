import json
import time
from datetime import UTC, datetime

import pytest
from svix.webhooks import Webhook, WebhookVerificationError

from agent_reach.channels.base import Inbound
from agent_reach.core.channel_settings import DAY_RETRY_DELAYS_SECONDS
from agent_reach.core.delivery import Callback, Envelope, Kind, Prompt
from agent_reach.core.errors import ConfigError, InvalidRequest, TooLarge, Unauthorized
from agent_reach.core.signing import build_signed_headers, new_secret
from agent_reach.testing.conformance import attempt, open_channel, sample_delivery
from agent_reach.testing.receiver import Answer, MockReceiver

NEW_SECRET, OLD_SECRET = new_secret(), new_secret()
TOKEN = "Zq3pX9vB2mN7cK4wR8tY1uL6sD0fG5hJ-aE_iO"
PROMPT = Prompt("approval", f"https://reach.example.com/a/{TOKEN}", "r1")


@pytest.fixture
def receiver():
    with MockReceiver() as server:
        yield server


def open_webhook_channel(config=None, **settings):
    return open_channel({"type": "webhook", "secrets": [NEW_SECRET, OLD_SECRET]} | settings, **config or {})


@pytest.fixture
async def channel(receiver):
    headers = {"Authorization": "Bearer proxy-key"}
    async with open_webhook_channel(url=receiver.url + "/hook", headers=headers) as webhook_channel:
        yield webhook_channel


async def test_body_and_headers_follow_contract(channel, receiver):
    envelope = Envelope("k/1", "bot", "chat-9", "task-1", 3)
    delivery = sample_delivery({"text": "磁盘 🔥"}, envelope=envelope, reply_url="http://r/1")
    delivery.trace_headers = {"traceparent": "00-ab-cd-01"}
    receiver.script({"id": 5})
    outcome = await channel.send(delivery)
    (call,) = receiver.calls
    reach = {"envelope_id": "k/1", "agent_id": "bot", "thread_id": "chat-9", "task_id": "task-1", "sequence": 3}
    assert call.json == {"reach": reach | {"reply_url": "http://r/1"}, "payload": {"text": "磁盘 🔥"}}
    assert {call.headers[name] for name in ("webhook-id", "idempotency-key", "x-idempotency-key")} == {delivery.id}
    assert (call.headers["traceparent"], call.headers["authorization"]) == ("00-ab-cd-01", "Bearer proxy-key")
    assert (outcome.kind, outcome.response) == (Kind.SENT, {"id": 5})
    assert (channel.settings.dedup_window, channel.settings.retry) == (72 * 3600, DAY_RETRY_DELAYS_SECONDS)


async def test_body_includes_compensates_recipient_and_prompt_when_set(channel, receiver):
    await channel.send(sample_delivery(compensates="d-1", to=["ann"], prompt=PROMPT))
    reach = receiver.calls[0].json["reach"]
    assert (reach["compensates"], reach["to"]) == ("d-1", "ann")
    assert reach["prompt"] == {"type": "approval", "link": PROMPT.link, "choices": []}


async def test_svix_verifies_signature_with_configured_secrets_only(channel, receiver):
    await channel.send(sample_delivery({"text": "磁盘 🔥"}))
    (call,) = receiver.calls
    for secret in (NEW_SECRET, OLD_SECRET):
        assert Webhook(secret).verify(call.body, call.headers) == call.json
    with pytest.raises(WebhookVerificationError):
        Webhook(new_secret()).verify(call.body, call.headers)


async def test_body_bytes_do_not_depend_on_key_order(channel, receiver):
    for payload in ({"b": 1, "a": {"y": 2, "x": 3}}, {"a": {"x": 3, "y": 2}, "b": 1}):
        await channel.send(sample_delivery(payload))
    assert receiver.calls[0].body == receiver.calls[1].body


async def test_conflict_and_proxy_errors_are_unknown_and_other_server_errors_are_retryable(channel, receiver):
    receiver.script(Answer(409, headers={"Retry-After": "2"}), 502, 504, 500, 503, 410)
    outcomes = [await channel.send(sample_delivery()) for _ in range(6)]
    assert [outcome.kind for outcome in outcomes] == [*[Kind.UNKNOWN] * 3, Kind.RETRY, Kind.RETRY, Kind.REFUSED]
    assert outcomes[0].retry_after == 2


async def test_server_error_is_unknown_without_dedup_window(receiver):
    receiver.script(500)
    async with open_webhook_channel(url=receiver.url, dedup_window=0) as channel:
        assert (await channel.send(sample_delivery())).kind is Kind.UNKNOWN


@pytest.mark.parametrize("status", [200, 400])
async def test_echoed_personal_link_is_redacted(channel, receiver, status):
    receiver.respond = lambda call: Answer(status, call.json["reach"]["prompt"])
    outcome = await channel.send(sample_delivery(prompt=PROMPT))
    assert "approval" in repr(outcome) and TOKEN not in repr(outcome)


async def test_agent_supplied_url_is_guarded(channel, receiver):
    outcome = await attempt(channel, sample_delivery(to=[receiver.url + "/admin"]))
    assert (outcome.kind, outcome.code, receiver.calls) == (Kind.REFUSED, "address_not_allowed", [])


@pytest.mark.parametrize(("is_trusted", "allowed_networks"), [(True, []), (False, ["127.0.0.1/32"])])
async def test_permitted_url_receives_no_configured_headers(receiver, is_trusted, allowed_networks):
    settings = {"url": receiver.url + "/hook", "headers": {"Authorization": "Bearer proxy-key"}}
    async with open_webhook_channel({"allowed_networks": allowed_networks}, **settings) as channel:
        await channel.send(sample_delivery(to=[receiver.url + "/other"], trusted_to=is_trusted))
    (call,) = receiver.calls
    assert call.path == "/other" and "authorization" not in call.headers and "to" not in call.json["reach"]


async def test_missing_url_is_refused_and_names_setting():
    async with open_webhook_channel() as channel:
        outcome = await channel.send(sample_delivery(to=["ann"]))
        assert await channel.available() is None
    assert outcome.kind is Kind.REFUSED and "`url`" in outcome.detail


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"secrets": None}, "secrets: is required"),
        ({"secrets": []}, "secrets: a whsec_ secret is required"),
        ({"url": "billing.example.com"}, "url: must be a URL"),
        ({"headers": {"Webhook-Id": "1"}}, "headers: webhook-id is set by the channel"),
        ({"headers": {"X-A": "1\nX-B: 2"}}, "headers: X-A must be one line"),
    ],
)
async def test_invalid_settings_error_names_field(settings, expected_message):
    with pytest.raises(ConfigError, match=f"channels.main.{expected_message}"):
        async with open_webhook_channel(**settings):
            pass


def create_signed_callback(body, secret=NEW_SECRET, signed_at=None):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Inbound("POST", "", {}, build_signed_headers([secret], "evt_1", raw, signed_at), raw)


async def test_callback_signed_by_svix_with_old_secret_is_accepted(channel):
    body, now = json.dumps({"thread_id": 9, "type": "rejected", "data": {"reason": "late"}}), datetime.now(UTC)
    headers = {"webhook-id": "evt_1", "webhook-timestamp": str(int(now.timestamp()))}
    headers["webhook-signature"] = Webhook(OLD_SECRET).sign("evt_1", now, body)
    result = await channel.receive(Inbound("POST", "", {}, headers, body.encode()))
    assert result.callbacks == [Callback("callback", "evt_1", "rejected", {"reason": "late"}, thread_id="9")]


async def test_forged_stale_or_altered_callback_is_unauthorized(channel):
    body = {"thread_id": "t", "type": "ok"}
    altered = create_signed_callback(body)
    altered.body += b" "
    unsigned = Inbound("POST", "", {}, {}, b"not even JSON")
    for call in (
        create_signed_callback(body, new_secret()),
        create_signed_callback(body, signed_at=time.time() - 900),
        altered,
        unsigned,
    ):
        with pytest.raises(Unauthorized):
            await channel.receive(call)


@pytest.mark.parametrize(
    ("body", "error_class", "expected_message"),
    [
        ({"type": "ok"}, InvalidRequest, "thread_id or envelope_id"),
        ({"threadid": "t"}, InvalidRequest, "did you mean 'thread_id'"),
        ([1], InvalidRequest, "expected an object"),
        (b"{", InvalidRequest, "not valid JSON"),
        ({"thread_id": "t", "data": "x" * 300_000}, TooLarge, "256,000"),
    ],
)
async def test_malformed_callback_error_states_reason(channel, body, error_class, expected_message):
    with pytest.raises(error_class, match=expected_message):
        await channel.receive(create_signed_callback(body))
