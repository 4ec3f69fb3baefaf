"""A company's own WeCom app: messages to one member, with cards, recall, clicks and replies."""

import re
from contextlib import suppress
from functools import cached_property

from defusedxml import ElementTree
from pydantic import SecretStr, root_validator, validator

from ....core.delivery import Callback, Delivery, Outcome
from ....core.errors import InvalidRequest, Unauthorized
from ....core.fields import Duration, Rate, RateList, create_pair_validator
from ....core.signing import validate_timestamp
from ....core.validation import HOUR_SECONDS, MINUTE_SECONDS
from ....text.message import TextMessage
from ....text.provider_dialects import WeComMarkdown, WeComText
from ....text.split import Layout
from ...access_tokens import AccessTokenCache
from ...base import Inbound, Received
from ...callback_auth import require_callback_secret, verify_credential
from ...callback_crypto import KEY_MISMATCH_MESSAGE, compute_wecom_signature, decrypt_wecom_callback
from ...chat import MAX_OUTCOME_LENGTH, ChatSettings, MessagePart, RecallableChannel, create_sent_outcome
from ...interactions import LABELS_BY_PROMPT_TYPE, Button, build_click_callbacks, build_reply_callbacks
from ...provider_api import BaseUrl, JsonObject, ProviderAttempt, ProviderError, create_refusal_error, get_string
from .common import MAX_TEXT_BYTES, STALE_TOKEN_CODES, WECOM_API, build_message_body

DUPLICATE_CHECK_SECONDS = 4 * HOUR_SECONDS  # the longest interval that WeCom supports
MAX_BUTTON_COUNT, MAX_LABEL_LENGTH, MAX_CARD_LENGTH, MAX_CARD_LINE_COUNT = 6, 10, 100, 3
_ZERO_WIDTH_DIGITS = "\u200b\u200c\u200d\u2060"  # the digits of base 4, with 3 bytes each in UTF-8
_DEDUP_SUFFIX_LENGTH = 24
_DEDUP_SUFFIX_BYTES = 1 + 3 * _DEDUP_SUFFIX_LENGTH


class WecomAppSettings(ChatSettings):
    """The settings of a `wecom_app` channel."""

    corp_id: str
    agent_id: int
    secret: SecretStr
    token: SecretStr | None = None  # with `aes_key`, verifies callbacks
    aes_key: SecretStr | None = None
    base_url: BaseUrl = "https://qyapi.weixin.qq.com"
    rate: RateList = [Rate(10_000, MINUTE_SECONDS), Rate(150_000, HOUR_SECONDS)]
    recipient_rate: RateList = [Rate(30, MINUTE_SECONDS), Rate(1000, HOUR_SECONDS)]
    dedup_window: Duration = 3 * HOUR_SECONDS

    @validator("dedup_window")
    def _validate_dedup_window(cls, window_seconds: float) -> float:
        if window_seconds >= DUPLICATE_CHECK_SECONDS:
            raise ValueError("must be under 4h, after which WeCom no longer deduplicates a message")
        return window_seconds

    _validate_pair = create_pair_validator("token", "aes_key")

    @root_validator(skip_on_failure=True)
    def _validate_aes_key(cls, values: JsonObject) -> JsonObject:
        if (aes_key := values["aes_key"]) and not re.fullmatch("[A-Za-z0-9+/]{43}", aes_key.get_secret_value()):
            raise ValueError("aes_key: must be the app's EncodingAESKey, of 43 characters")
        return values


class WecomAppChannel(RecallableChannel[WecomAppSettings]):
    """Uses WeCom's application message API. A prompt with buttons is a template card."""

    Settings = WecomAppSettings
    api = WECOM_API

    def layout(self, message: TextMessage) -> Layout:
        """Select text or Markdown by the format of `message`, and reserve bytes for the deduplication suffix."""
        dialect = WeComText if message.format == "text" else WeComMarkdown
        return Layout(dialect(self.settings.allow_mentions), MAX_TEXT_BYTES - _DEDUP_SUFFIX_BYTES)

    @property
    def can_verify_callbacks(self) -> bool:
        """Whether `token` and `aes_key` are set."""
        return bool(self.settings.token)

    def can_show_buttons(self, buttons: list[Button]) -> bool:
        """Return whether `buttons` fit on a card. The label limit is a width, measured in Chinese characters."""
        widths = [len(button.label) / (1.5 if button.label.isascii() else 1) for button in buttons]
        return len(buttons) <= MAX_BUTTON_COUNT and max(widths) <= MAX_LABEL_LENGTH

    def can_attach_buttons(self, message: TextMessage) -> bool:
        """Return whether all of `message` fits on a card."""
        lines = message.get_lines_with_title()
        return len(lines) <= MAX_CARD_LINE_COUNT and len(WeComText().render_lines(lines)) <= MAX_CARD_LENGTH

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part` to one member, as a card if it has buttons."""
        if part.to.strip().lower() == "@all" or "|" in part.to:
            raise create_refusal_error("bad_recipient", "name one member's user ID; `@all` and `|` are not allowed")
        body = _build_card(part, delivery) if part.buttons else build_message_body(part, self._add_dedup_suffix(part))
        body |= {"touser": part.to, "agentid": self.settings.agent_id}
        if self.settings.dedup_window:
            body |= {"enable_duplicate_check": 1, "duplicate_check_interval": int(DUPLICATE_CHECK_SECONDS)}
        response = await self._call_api(attempt, "message/send", body)
        if response.get("invaliduser") or response.get("unlicenseduser"):
            detail = "the user does not exist, cannot see the app, or has no licence"
            raise create_refusal_error("wecom_invalid_user", detail)
        outcome = create_sent_outcome(get_string(response, "msgid") or None, f"from:{part.to.lower()}")
        if part.buttons:
            outcome.references.append(part.dedup_key)  # the card's task ID
            outcome.progress = {"card_code": get_string(response, "response_code"), "user": part.to}
        return outcome

    async def delete_part(self, message_id: str, attempt: ProviderAttempt) -> None:
        """Recall `message_id` with `message/recall`."""
        await self._call_api(attempt, "message/recall", {"msgid": message_id})

    async def show_outcome(self, delivery: Delivery, sent: Outcome, text: str) -> None:
        """Replace the buttons of the card in `sent`, if it has one, with `text`."""
        if response_code := sent.progress.get("card_code"):
            body = {"agentid": self.settings.agent_id, "userids": [sent.progress["user"]]}
            body |= {"response_code": response_code, "button": {"replace_name": text[:MAX_OUTCOME_LENGTH]}}
            with suppress(ProviderError):  # the decision is valid whether or not the card shows it
                await self._call_api(self.start_attempt(), "message/update_template_card", body)

    async def check_credentials(self, attempt: ProviderAttempt) -> None:
        """Get an access token."""
        await self._token_cache.get_token(attempt)

    async def receive(self, call: Inbound) -> Received:
        """Verify and decrypt `call`, and parse it as a URL verification (a GET), a click or a reply."""
        token = require_callback_secret(self.settings.token, "token and aes_key")
        is_url_verification, timestamp = call.method == "GET", call.query.get("timestamp", "")
        # An unescaped "+" in the query is decoded as a space.
        ciphertext = call.query.get("echostr", "").replace(" ", "+") if is_url_verification else _get_ciphertext(call)
        signature = compute_wecom_signature(token, timestamp, call.query.get("nonce", ""), ciphertext)
        verify_credential([call.query.get("msg_signature", "")], [signature], KEY_MISMATCH_MESSAGE)
        aes_key = require_callback_secret(self.settings.aes_key, "aes_key")
        plaintext = decrypt_wecom_callback(aes_key, self.settings.corp_id, ciphertext)
        if is_url_verification:
            return Received([], plaintext, "text/plain")
        # Once its event ID has expired, a replayed reply could answer a newer message.
        validate_timestamp(timestamp, HOUR_SECONDS)
        return Received(self._parse_event(_parse_xml_fields(plaintext)), b"", "text/plain")

    def _parse_event(self, event: dict[str, str]) -> list[Callback]:
        user = self._normalize_user_id(event.get("FromUserName", ""))
        if event.get("Event") == "template_card_event":
            task_id, value = event.get("TaskId", ""), event.get("EventKey", "")
            return build_click_callbacks(value, f"{task_id}:{user}:{event.get('CreateTime')}:{value}", user, task_id)
        return build_reply_callbacks(event.get("Content", ""), event.get("MsgId", ""), user, f"from:{user.lower()}")

    def _normalize_user_id(self, user_id: str) -> str:
        """Return `user_id` in the spelling of the configuration. WeCom's user IDs are case-insensitive."""
        people = self.services.config.people.values()
        known_ids = (person.accounts.get(self.name, person.addresses.get(self.name, "")) for person in people)
        return next((known_id for known_id in known_ids if known_id.lower() == user_id.lower()), user_id)

    def _add_dedup_suffix(self, part: MessagePart) -> str:
        """WeCom deduplicates by content. `dedup_key`, in zero-width characters, distinguishes intentional repeats."""
        if not self.settings.dedup_window:
            return part.text
        key = int(part.dedup_key, 16)
        suffix = "".join(_ZERO_WIDTH_DIGITS[key >> 2 * index & 3] for index in range(_DEDUP_SUFFIX_LENGTH))
        return part.text + ("\n" if part.text.endswith("```") else " ") + suffix

    @cached_property
    def _token_cache(self) -> AccessTokenCache:
        credentials = {"corpid": self.settings.corp_id, "corpsecret": self.settings.secret.get_secret_value()}
        request = {"method": "GET", "url": f"{self.settings.base_url}/cgi-bin/gettoken", "params": credentials}
        return AccessTokenCache(request, "access_token", "expires_in", STALE_TOKEN_CODES)

    async def _call_api(self, attempt: ProviderAttempt, path: str, body: JsonObject) -> JsonObject:
        url = f"{self.settings.base_url}/cgi-bin/{path}"
        return await self._token_cache.call_with_token(
            attempt, lambda token: attempt.call_api("POST", url, params={"access_token": token}, json=body)
        )


def _build_card(part: MessagePart, delivery: Delivery) -> JsonObject:
    """A card holds little text. If it follows a longer message, it repeats the start to identify the subject."""
    assert delivery.prompt
    summary = WeComText().render_lines(part.message.get_lines_with_title())
    if len(summary) > MAX_CARD_LENGTH:
        summary = " ".join(summary.split())[: MAX_CARD_LENGTH - 1] + "…"
    card = {
        "card_type": "button_interaction",
        "main_title": {"title": LABELS_BY_PROMPT_TYPE[delivery.prompt.type]},
        "sub_title_text": summary,
        "task_id": part.dedup_key,
        "button_list": [{"text": button.label, "key": button.value} for button in part.buttons],
    }
    return {"msgtype": "template_card", "template_card": card}


def _parse_xml_fields(xml: bytes) -> dict[str, str]:
    try:
        return {child.tag: child.text or "" for child in ElementTree.fromstring(xml, forbid_dtd=True)}
    except (ElementTree.ParseError, ValueError, LookupError):
        raise InvalidRequest("the callback must be well-formed XML without a DTD") from None


def _get_ciphertext(call: Inbound) -> str:
    try:
        return _parse_xml_fields(call.body).get("Encrypt", "")
    except InvalidRequest:
        raise Unauthorized(KEY_MISMATCH_MESSAGE) from None
