"""Feishu and Lark: a group's custom bot (`url`), or an app (`app_id`) with cards, recall and callbacks."""

import base64
import hmac
import json
import time
from urllib.parse import quote

from pydantic import SecretStr, root_validator

from ....core.delivery import Delivery, Kind, Outcome
from ....core.validation import HOUR_SECONDS, MINUTE_SECONDS
from ....text.message import TextMessage
from ....text.provider_dialects import FeishuMarkdown, FeishuText
from ....text.split import Layout, count_json_bytes
from ...access_tokens import AccessTokenCache
from ...base import ChannelServices, Inbound, Received
from ...chat import EditableChannel, KeywordSettings, MessagePart, create_sent_outcome
from ...interactions import Button
from ...provider_api import BaseUrl, JsonObject, ProviderApi, ProviderAttempt, SecretUrl, get_string, require_string
from .callbacks import read_callback

MAX_PART_BYTES = 14_000  # a bot's request may have 20 KB, and an app's card 30 KB including its buttons
MAX_LABEL_LENGTH = 50
_STALE_TOKEN_CODES = ("99991663", "99991664", "99991665", "99991671")
# These can come with HTTP 200 or 400.
_INTERNAL_ERROR_CODES = "1500 1503 1642 1663 1665 1668 2200 5000 10101 10500 18053 40003 45500 55001 65001".split()
_STILL_SENDING_CODE, _MONTHLY_QUOTA_CODE = "230049", "99991403"
_ID_TYPES_BY_PREFIX = {"ou_": "open_id", "oc_": "chat_id", "on_": "union_id"}
_BOT_DEFAULTS: JsonObject = {"rate": ["5/s", "100/min"]}
_APP_DEFAULTS: JsonObject = {"rate": ["50/s", "1000/min"], "recipient_rate": "5/s", "dedup_window": "50m"}


def compute_signature(secret: str, timestamp: str) -> str:
    """Return the `sign` field of a bot's request made at `timestamp`, in Unix seconds."""
    return base64.b64encode(hmac.digest(f"{timestamp}\n{secret}".encode(), b"", "sha256")).decode()


class FeishuSettings(KeywordSettings):
    """The settings of a `feishu` channel. `url` and `secret` configure a bot, and the others an app."""

    url: SecretUrl | None = None
    secret: SecretStr | None = None  # for a bot that is configured to verify signatures
    app_id: str | None = None
    app_secret: SecretStr | None = None
    verification_token: SecretStr | None = None  # either this or `encrypt_key` verifies callbacks
    encrypt_key: SecretStr | None = None
    base_url: BaseUrl = "https://open.feishu.cn"

    @root_validator(pre=True)
    def _validate_bot_or_app(cls, values: JsonObject) -> JsonObject:
        is_bot = "url" in values
        if not (is_bot or values.keys() >= {"app_id", "app_secret"}):
            raise ValueError("set url for a group's custom bot, or app_id and app_secret for an app")
        forbidden_keys = ("app_id", "app_secret", "verification_token", "encrypt_key") if is_bot else ("secret",)
        for key in values.keys() & forbidden_keys:
            raise ValueError(f"{key}: cannot be combined with {'url' if is_bot else 'app_id'}; remove one of them")
        return {**(_BOT_DEFAULTS if is_bot else _APP_DEFAULTS), **values}

    @root_validator(skip_on_failure=True)
    def _validate_dedup_window(cls, values: JsonObject) -> JsonObject:
        if values["dedup_window"] > (0 if values["url"] else HOUR_SECONDS):
            raise ValueError("dedup_window: an app deduplicates for at most 1h, and a bot does not deduplicate")
        return values


class FeishuChannel(EditableChannel[FeishuSettings]):
    """Posts to a bot's webhook URL, or uses the messages API as an app."""

    Settings = FeishuSettings
    api = ProviderApi(
        "feishu",
        lambda body: get_string(body, "code") or get_string(body, "StatusCode"),
        lambda body: get_string(body, "msg"),
        kinds_by_code={
            **dict.fromkeys(_STALE_TOKEN_CODES, Kind.RETRY),
            **dict.fromkeys((*_INTERNAL_ERROR_CODES, _STILL_SENDING_CODE), Kind.UNKNOWN),
            _MONTHLY_QUOTA_CODE: Kind.REFUSED,
        },
        throttle_seconds_by_code={
            **dict.fromkeys(("11232", "11233", "11247"), MINUTE_SECONDS),
            **dict.fromkeys(("99991400", "230020", "1000004", "1000005"), 1.0),
        },
        read_retry_after=lambda response: response.headers.get("x-ogw-ratelimit-reset", ""),
        already_deleted_codes=["230110", "230011"],
    )

    def __init__(self, name: str, settings: FeishuSettings, services: ChannelServices) -> None:
        super().__init__(name, settings, services)
        self.many_recipients = self.is_group_channel = bool(settings.url)
        app_secret = settings.app_secret.get_secret_value() if settings.app_secret else ""  # a bot needs no token
        url = f"{settings.base_url}/open-apis/auth/v3/tenant_access_token/internal"
        request = {"method": "POST", "url": url, "json": {"app_id": settings.app_id, "app_secret": app_secret}}
        self._token_cache = AccessTokenCache(request, "tenant_access_token", "expire", _STALE_TOKEN_CODES)

    def can(self, ability: str) -> bool:
        """Return whether the channel supports `ability`. A bot supports none."""
        return not self.settings.url and super().can(ability)

    def layout(self, message: TextMessage) -> Layout:
        """Select text or card Markdown by the format of `message`, and measure it as nested JSON."""
        dialect = FeishuText if message.format == "text" else FeishuMarkdown
        return Layout(dialect(self.settings.allow_mentions), MAX_PART_BYTES, _count_nested_json_bytes)

    @property
    def can_verify_callbacks(self) -> bool:
        """Whether `verification_token` or `encrypt_key` is set."""
        return bool(self.settings.verification_token or self.settings.encrypt_key)

    def can_show_buttons(self, buttons: list[Button]) -> bool:
        """Return whether every label of `buttons` is within `MAX_LABEL_LENGTH`."""
        return all(len(button.label) <= MAX_LABEL_LENGTH for button in buttons)

    def is_group_address(self, address: str) -> bool:
        """Return whether `address` is a chat ID."""
        return address.startswith("oc_")

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part` as a card, or as a text message if it is plain text without buttons."""
        part.text = self.settings.append_keyword(part.text)
        is_card = part.message.format != "text" or bool(part.buttons)
        message_type, content = ("interactive", _build_card(part)) if is_card else ("text", {"text": part.text})
        if self.settings.url:
            body = {"msg_type": message_type, "card" if is_card else "content": content}
            if secret := self.settings.secret:
                timestamp = str(int(time.time()))
                body |= {"timestamp": timestamp, "sign": compute_signature(secret.get_secret_value(), timestamp)}
            await attempt.call_api("POST", self.settings.url.get_secret_value(), json=body)
            return create_sent_outcome()
        id_type = "email" if "@" in part.to else _ID_TYPES_BY_PREFIX.get(part.to[:3], "user_id")
        body = {"receive_id": part.to, "msg_type": message_type, "content": _dump_json(content), "uuid": part.dedup_key}
        response = await self._call_api(attempt, "POST", f"?receive_id_type={id_type}", body)
        message_id, chat_id = require_string(response, "data.message_id"), get_string(response, "data.chat_id")
        return create_sent_outcome(message_id, f"from:{chat_id}", card=is_card)

    async def delete_part(self, message_id: str, attempt: ProviderAttempt) -> None:
        """Delete `message_id` through the messages API."""
        await self._call_api(attempt, "DELETE", f"/{quote(message_id, safe='')}", None)

    async def show_outcome(self, delivery: Delivery, sent: Outcome, text: str) -> None:
        """Replace the buttons or link of the last part in `sent` with `text`, if that part is a card."""
        if sent.progress.get("card"):
            await super().show_outcome(delivery, sent, text)

    async def edit_part(self, message_id: str, part: MessagePart, note: str, attempt: ProviderAttempt) -> None:
        """Update the card `message_id`, with `note` in a note element."""
        card = _build_card(part)
        card["elements"].append({"tag": "note", "elements": [_build_plain_text(note)]})
        await self._call_api(attempt, "PATCH", f"/{quote(message_id, safe='')}", {"content": _dump_json(card)})

    async def available(self) -> str | None:
        """Connect to a bot's host, or check an app's credentials, and return the error, if any."""
        if url := self.settings.url:
            return await self.services.http.reachable(url.get_secret_value(), self.settings.timeout)
        return await super().available()

    async def check_credentials(self, attempt: ProviderAttempt) -> None:
        """Get an access token."""
        await self._token_cache.get_token(attempt)

    async def receive(self, call: Inbound) -> Received:
        """Authenticate `call`, and parse it as a URL verification, a click or a reply."""
        return read_callback(call, self.settings.verification_token, self.settings.encrypt_key)

    async def _call_api(self, attempt: ProviderAttempt, method: str, url_suffix: str, body: object) -> JsonObject:
        url = f"{self.settings.base_url}/open-apis/im/v1/messages{url_suffix}"
        return await self._token_cache.call_with_token(
            attempt,
            lambda token: attempt.call_api(method, url, headers={"Authorization": f"Bearer {token}"}, json=body),
        )


def _dump_json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def _count_nested_json_bytes(text: str) -> int:
    """Return the size of `text` in an app's `content`, which is JSON inside a JSON string."""
    return count_json_bytes(_dump_json(text))


def _build_plain_text(text: str) -> JsonObject:
    return {"tag": "plain_text", "content": text}


def _build_card(part: MessagePart) -> JsonObject:
    elements: list[JsonObject] = []
    if part.text and part.message.format == "text":
        elements.append({"tag": "div", "text": _build_plain_text(part.text)})
    elif part.text:
        elements.append({"tag": "markdown", "content": part.text})
    actions = [{"tag": "button", "text": _build_plain_text(b.label), "value": {"reach": b.value}} for b in part.buttons]
    if actions:
        elements.append({"tag": "action", "actions": actions})
    # A forwarded card would include its buttons.
    return {"config": {"update_multi": True, "enable_forward": not actions}, "elements": elements}
