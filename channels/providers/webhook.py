"""The `webhook` channel: signed requests in the Standard Webhooks format, to a receiver that deduplicates."""

import json
from typing import Any

from pydantic import root_validator, validator

from ...core.channel_settings import DAY_RETRY_DELAYS_SECONDS, ChannelSettings, SigningSecrets, get_secret_values
from ...core.delivery import MAX_CALLBACK_BYTES, Callback, Delivery, Kind, Outcome
from ...core.errors import InvalidRequest
from ...core.fields import Duration, Identifier, StrictModel
from ...core.signing import build_signed_headers, verify_signature
from ...core.validation import HOUR_SECONDS, parse_json
from ..base import Channel, Inbound, Received
from .http.fields import MaskedHeaders, MaskedUrl, classify_and_redact

# 409: the receiver is still processing this ID. 502 and 504: a proxy got no response from the receiver.
_UNKNOWN_OUTCOME_STATUSES = (409, 502, 504)
# Keys are sorted, because storage may reorder them between attempts, and receivers compare duplicates byte by byte.
_BODY_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, sort_keys=True, separators=(",", ":"))


class WebhookSettings(ChannelSettings):
    """The common settings, the signing `secrets`, and the default `url` with its `headers`."""

    url: MaskedUrl | None = None
    secrets: SigningSecrets
    headers: MaskedHeaders = MaskedHeaders({})
    retry: list[Duration] = DAY_RETRY_DELAYS_SECONDS
    dedup_window: Duration = 72 * HOUR_SECONDS

    @validator("secrets")
    def _require_secret(cls, secrets: SigningSecrets) -> SigningSecrets:
        if not secrets:
            raise ValueError("a whsec_ secret is required, to sign the requests")
        return secrets

    @validator("headers")
    def _reject_reserved_headers(cls, headers: MaskedHeaders) -> MaskedHeaders:
        for name in headers.value.keys() & {*build_signed_headers([], "", b""), "webhook-signature"}:
            raise ValueError(f"{name} is set by the channel; remove it")
        return headers


class _CallbackBody(StrictModel):
    thread_id: Identifier | None = None
    envelope_id: Identifier | None = None
    agent_id: Identifier | None = None
    type: Identifier = "callback"
    data: Any = None

    @root_validator(skip_on_failure=True)
    def _require_request_id(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (values["thread_id"] or values["envelope_id"]):
            raise ValueError("thread_id or envelope_id is required; copy it from the webhook's `reach` object")
        return values


class WebhookChannel(Channel[WebhookSettings]):
    """Posts signed JSON, and accepts callbacks that are signed with the same secrets."""

    Settings = WebhookSettings
    for_people = False
    enforces_own_timeout = True

    async def send(self, delivery: Delivery) -> Outcome:
        """Post `delivery` to the URL in `to`, or else to `settings.url`. Only the latter gets `settings.headers`."""
        settings = self.settings
        recipient = next(iter(delivery.to or settings.to), None)
        url = configured_url = settings.url.value if settings.url else None
        if recipient and recipient.lstrip().lower().startswith(("http://", "https://")):
            url, recipient = recipient.strip(), None
        if not url:
            return Outcome(Kind.REFUSED, "no_url", "pass a URL in `to`, or set the channel's `url`")
        configured_headers = settings.headers.value if url == configured_url else {}
        body = encode_webhook_body(delivery, recipient)
        signed_headers = build_signed_headers(get_secret_values(settings.secrets), delivery.id, body)
        response = await self.services.http.request(
            "POST",
            url,
            timeout=settings.timeout,
            headers=delivery.trace_headers | configured_headers | signed_headers,
            body=body,
            guarded=not (delivery.trusted_to or url == configured_url or url in settings.to),
        )
        # A 500 can come after the side effect, so a retry is safe only if the receiver deduplicates.
        server_error_kind = Kind.RETRY if settings.dedup_window else Kind.UNKNOWN
        outcome = classify_and_redact(response, delivery, url, configured_headers, server_error_kind)
        if response.status in _UNKNOWN_OUTCOME_STATUSES:
            outcome.kind, outcome.retry_after = Kind.UNKNOWN, response.retry_after
        return outcome

    async def available(self) -> str | None:
        """Connect to `settings.url`, if it is set. Return the error message, or None on success."""
        url = self.settings.url
        return await self.services.http.reachable(url.value, self.settings.timeout) if url else None

    async def receive(self, call: Inbound) -> Received:
        """Verify the signature of `call`, and parse its callback. Raises `Unauthorized` or `InvalidRequest`."""
        event_id = verify_signature(get_secret_values(self.settings.secrets), call.headers, call.body)
        body = _CallbackBody.parse(parse_json(call.body, "the callback", MAX_CALLBACK_BYTES), InvalidRequest)
        return Received([Callback("callback", event_id, **dict(body))])


def encode_webhook_body(delivery: Delivery, recipient: str | None) -> bytes:
    """Return the JSON body, `{"payload": ..., "reach": ...}`. It is identical on every attempt at `delivery`."""
    envelope = delivery.envelope
    reach: dict[str, Any] = {
        "envelope_id": envelope.envelope_id,
        "agent_id": envelope.agent_id,
        "thread_id": envelope.thread_id,
        "task_id": envelope.task_id,
        "sequence": envelope.sequence,
        "reply_url": delivery.reply_url,
    }
    if delivery.compensates:
        reach["compensates"] = delivery.compensates
    if recipient:
        reach["to"] = recipient
    if prompt := delivery.prompt:
        reach["prompt"] = {"type": prompt.type, "link": prompt.link, "choices": prompt.choices}
    return _BODY_ENCODER.encode({"reach": reach, "payload": delivery.payload}).encode()
