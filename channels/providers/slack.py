"""A Slack app's bot: messages with buttons, recall, clicks and replies."""

import hmac
import html
import json
import re
from urllib.parse import parse_qsl

from pydantic import SecretStr

from ...core.delivery import Callback, Delivery, Kind, Outcome
from ...core.fields import Rate, RateList
from ...core.signing import validate_timestamp
from ...core.validation import MINUTE_SECONDS
from ...text.links import format_plain_link
from ...text.message import TextMessage
from ...text.provider_dialects import SlackMarkdown, SlackText
from ...text.split import Layout, count_utf16_units
from ..base import Inbound, Received
from ..callback_auth import require_callback_secret, verify_credential
from ..chat import ChatSettings, EditableChannel, MessagePart, create_sent_outcome
from ..interactions import Button, build_click_callbacks, build_reply_callbacks, parse_callback_body
from ..provider_api import SUCCESS_CODE, BaseUrl, JsonObject, ProviderApi, ProviderAttempt, get_string, require_string

MAX_SECTION_LENGTH = 3000
MAX_LABEL_LENGTH = 75
_USER_SUBTYPES = (None, "thread_broadcast", "file_share", "me_message")
_LINK = re.compile(r"<([a-z]+:[^<>|]+)(?:\|([^<>]*))?>")
# A link preview would make Slack fetch a personal link, or a URL that a model invented.
_NO_PREVIEWS = {"unfurl_links": False, "unfurl_media": False}


def compute_signature(secret: str, timestamp: str, body: bytes) -> str:
    """Return the `X-Slack-Signature` of a callback with `timestamp` and `body`."""
    return "v0=" + hmac.digest(secret.encode(), f"v0:{timestamp}:".encode() + body, "sha256").hex()


class SlackSettings(ChatSettings):
    """The settings of a `slack` channel."""

    token: SecretStr
    signing_secret: SecretStr | None = None  # verifies callbacks
    base_url: BaseUrl = "https://slack.com"
    recipient_rate: RateList = [Rate(1, 1)]


class SlackChannel(EditableChannel[SlackSettings]):
    """Uses Slack's Web API. A message ID is `channel:ts`, with the channel from Slack's response."""

    Settings = SlackSettings
    api = ProviderApi(
        "slack",
        lambda body: SUCCESS_CODE if body.get("ok") is True else get_string(body, "error"),
        lambda body: get_string(body, "response_metadata.messages.0"),
        kinds_by_code={
            "service_unavailable": Kind.RETRY,
            "request_timeout": Kind.RETRY,  # the request body was truncated
            "org_login_required": Kind.RETRY,  # this code and the next occur while a workspace is migrated
            "team_added_to_org": Kind.RETRY,
            "internal_error": Kind.UNKNOWN,
            "fatal_error": Kind.UNKNOWN,
        },
        throttle_seconds_by_code={"ratelimited": 1.0, "rate_limited": 1.0, "message_limit_exceeded": MINUTE_SECONDS},
        already_deleted_codes=["message_not_found"],
    )

    def layout(self, message: TextMessage) -> Layout:
        """Select text or `mrkdwn` by the format of `message`. A part fits in one section block."""
        dialect = SlackText if message.format == "text" else SlackMarkdown
        return Layout(dialect(self.settings.allow_mentions), MAX_SECTION_LENGTH, count_utf16_units)

    @property
    def can_verify_callbacks(self) -> bool:
        """Whether `signing_secret` is set."""
        return bool(self.settings.signing_secret)

    def can_show_buttons(self, buttons: list[Button]) -> bool:
        """Return whether every label of `buttons` is within `MAX_LABEL_LENGTH`."""
        return all(count_utf16_units(button.label) <= MAX_LABEL_LENGTH for button in buttons)

    def is_group_address(self, address: str) -> bool:
        """Return whether `address` is neither a user ID nor a direct message ID."""
        return not re.fullmatch("[UWD][A-Z0-9]+", address)

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part` with `chat.postMessage`, as blocks if it has buttons."""
        body = {"channel": part.to, "text": part.text, "mrkdwn": part.message.format != "text", **_NO_PREVIEWS}
        if part.buttons:
            elements = [_build_button(button, index) for index, button in enumerate(part.buttons)]
            body["blocks"] = [*_build_sections(part), {"type": "actions", "elements": elements}]
        response = await self._call_api(attempt, "chat.postMessage", body)
        channel = require_string(response, "channel")
        return create_sent_outcome(f"{channel}:{require_string(response, 'ts')}", f"from:{channel}")

    async def delete_part(self, message_id: str, attempt: ProviderAttempt) -> None:
        """Delete `message_id` with `chat.delete`."""
        await self._call_api(attempt, "chat.delete", _parse_message_id(message_id))

    async def edit_part(self, message_id: str, part: MessagePart, note: str, attempt: ProviderAttempt) -> None:
        """Update `message_id` with `chat.update`, with `note` in a context block."""
        note = SlackText().escape_text(note)
        blocks = [*_build_sections(part), {"type": "context", "elements": [_build_plain_text(note)]}]
        body = {"text": part.text or note, "blocks": blocks, "parse": "none"}
        await self._call_api(attempt, "chat.update", _parse_message_id(message_id) | body)

    async def check_credentials(self, attempt: ProviderAttempt) -> None:
        """Check the token with `auth.test`."""
        await self._call_api(attempt, "auth.test", {})

    async def receive(self, call: Inbound) -> Received:
        """Verify the signature of `call`, and parse it as a click, a URL verification or a reply."""
        secret = require_callback_secret(self.settings.signing_secret, "signing_secret")
        validate_timestamp(timestamp := call.headers.get("x-slack-request-timestamp", ""))
        actual, expected = call.headers.get("x-slack-signature", ""), compute_signature(secret, timestamp, call.body)
        verify_credential([actual], [expected], "the signature does not match this channel's signing_secret")
        if not call.body.lstrip().startswith(b"{"):
            payload = dict(parse_qsl(call.body.decode(errors="replace"))).get("payload", "{}")
            return Received(_parse_click(parse_callback_body(payload.encode())), b"", "text/plain")
        body = parse_callback_body(call.body)
        if body.get("type") == "url_verification":
            return Received([], json.dumps({"challenge": get_string(body, "challenge")}).encode())
        return Received(_parse_reply(body), b"", "text/plain")

    async def _call_api(self, attempt: ProviderAttempt, method: str, body: JsonObject) -> JsonObject:
        token = self.settings.token.get_secret_value()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json; charset=utf-8"}
        return await attempt.call_api("POST", f"{self.settings.base_url}/api/{method}", headers=headers, json=body)


def _parse_message_id(message_id: str) -> JsonObject:
    channel, _, ts = message_id.partition(":")
    return {"channel": channel, "ts": ts}


def _build_plain_text(text: str) -> JsonObject:
    return {"type": "plain_text", "text": text, "emoji": False}


def _build_button(button: Button, index: int) -> JsonObject:
    text = _build_plain_text(button.label)
    return {"type": "button", "text": text, "action_id": f"reach{index}", "value": button.value}


def _build_sections(part: MessagePart) -> list[JsonObject]:
    # Without `verbatim`, Slack turns a bare @channel into a mention.
    mrkdwn = {"type": "mrkdwn", "text": part.text, "verbatim": True}
    text = _build_plain_text(part.text) if part.message.format == "text" else mrkdwn
    return [{"type": "section", "text": text}] if part.text else []


def _parse_click(payload: JsonObject) -> list[Callback]:
    user = get_string(payload, "user.id")
    message_id = f"{get_string(payload, 'container.channel_id')}:{get_string(payload, 'container.message_ts')}"
    event_id = f"{message_id}:{user}:{get_string(payload, 'actions.0.action_ts')}"
    return build_click_callbacks(get_string(payload, "actions.0.value"), event_id, user, message_id)


def _restore_typed_link(link: re.Match[str]) -> str:
    target, label = link[1], link[2] or link[1]
    return label if target == f"http://{label}" else format_plain_link(label, target)


def _parse_reply(body: JsonObject) -> list[Callback]:
    event = body.get("event", {})
    if get_string(event, "type") != "message" or event.get("bot_id") or event.get("subtype") not in _USER_SUBTYPES:
        return []
    channel, thread_ts = get_string(event, "channel"), get_string(event, "thread_ts")
    direct_reference = f"from:{channel}" if event.get("channel_type") == "im" else None
    reference = f"{channel}:{thread_ts}" if thread_ts else direct_reference
    # Restore the text as it was typed: without a leading mention of the bot, and without Slack's automatic links.
    text = get_string(event, "text").removeprefix(f"<@{get_string(body, 'authorizations.0.user_id')}>").strip()
    text = html.unescape(_LINK.sub(_restore_typed_link, text))
    return build_reply_callbacks(text, get_string(body, "event_id"), get_string(event, "user"), reference)
