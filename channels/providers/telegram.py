"""A Telegram bot: messages with buttons, recall, clicks and replies."""

import json
import re

from pydantic import SecretStr, validator

from ...core.delivery import Callback, Delivery, Outcome
from ...core.fields import Rate, RateList
from ...core.templates import get_by_path
from ...core.validation import MINUTE_SECONDS
from ...text.message import TextMessage
from ...text.provider_dialects import TelegramHtml
from ...text.split import Layout, count_utf8_bytes, count_utf16_units
from ..base import Inbound, Received
from ..callback_auth import require_callback_secret, verify_credential
from ..chat import MAX_OUTCOME_LENGTH, ChatSettings, EditableChannel, MessagePart, create_sent_outcome
from ..interactions import Button, build_click_callbacks, build_reply_callbacks, parse_callback_body
from ..provider_api import SUCCESS_CODE, BaseUrl, JsonObject, ProviderApi, ProviderAttempt, get_string, require_string

# Telegram's limit is 4096 UTF-16 code units. The remainder is reserved for appending the outcome of a prompt.
MAX_PART_LENGTH = 4096 - 2 * MAX_OUTCOME_LENGTH - 2
MAX_VALUE_BYTES = 64
MAX_LABEL_LENGTH = 40
# A link preview would make Telegram fetch a personal link, or a URL that a model invented.
_HTML_OPTIONS = {"parse_mode": "HTML", "disable_web_page_preview": True}


class TelegramSettings(ChatSettings):
    """The settings of a `telegram` channel."""

    token: SecretStr
    secret_token: SecretStr | None = None  # as passed to setWebhook; verifies callbacks
    base_url: BaseUrl = "https://api.telegram.org"
    rate: RateList = [Rate(30, 1)]
    recipient_rate: RateList = [Rate(1, 1), Rate(20, MINUTE_SECONDS)]

    @validator("token")
    def _validate_url_safe_token(cls, token: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[\w:-]+", token.get_secret_value(), re.ASCII):
            raise ValueError("must be the token from BotFather, such as 123456:ABC-def")
        return token


def _measure_html(text: str) -> int:
    # Telegram ignores styles and links after the 100th. At 30 extra units for each, a part never has that many.
    return count_utf16_units(text) + 30 * text.count("</")


def _read_code(body: JsonObject) -> str:
    if body.get("ok") is True:
        return SUCCESS_CODE
    if "message to delete not found" in get_string(body, "description"):
        return "gone"
    return get_string(body, "error_code")


def _read_description(body: JsonObject) -> str:
    new_chat_id = get_string(body, "parameters.migrate_to_chat_id")
    return f"the group has a new ID; send to {new_chat_id}" if new_chat_id else get_string(body, "description")


class TelegramChannel(EditableChannel[TelegramSettings]):
    """Uses the Bot API. A message ID is `chat_id:message_id`, since Telegram's IDs are unique only within a chat."""

    Settings = TelegramSettings
    api = ProviderApi(
        "telegram",
        _read_code,
        _read_description,
        throttle_seconds_by_code={"429": 1.0},
        read_retry_after=lambda response: get_string(response.json(), "parameters.retry_after"),
        already_deleted_codes=["gone"],
    )

    def layout(self, message: TextMessage) -> Layout:
        """Use HTML, whatever the format of `message`."""
        return Layout(TelegramHtml(self.settings.allow_mentions), MAX_PART_LENGTH, _measure_html)

    @property
    def can_verify_callbacks(self) -> bool:
        """Whether `secret_token` is set."""
        return bool(self.settings.secret_token)

    def can_show_buttons(self, buttons: list[Button]) -> bool:
        """Return whether all `buttons` are within `MAX_VALUE_BYTES` and `MAX_LABEL_LENGTH`."""
        return all(count_utf8_bytes(b.value) <= MAX_VALUE_BYTES and len(b.label) <= MAX_LABEL_LENGTH for b in buttons)

    def is_group_address(self, address: str) -> bool:
        """Return whether `address` is a negative ID or an `@name`, and so not a private chat."""
        return not address.isdigit()

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part` with `sendMessage`, with one keyboard row for each button."""
        body: JsonObject = {"chat_id": part.to, "text": part.text, **_HTML_OPTIONS}
        if rows := [[{"text": button.label, "callback_data": button.value}] for button in part.buttons]:
            body["reply_markup"] = {"inline_keyboard": rows}
        response = await self._call_api(attempt, "sendMessage", body)
        chat_id = get_string(response, "result.chat.id") or part.to
        return create_sent_outcome(f"{chat_id}:{require_string(response, 'result.message_id')}", f"from:{chat_id}")

    async def delete_part(self, message_id: str, attempt: ProviderAttempt) -> None:
        """Delete `message_id` with `deleteMessage`."""
        await self._call_api(attempt, "deleteMessage", _parse_message_id(message_id))

    async def edit_part(self, message_id: str, part: MessagePart, note: str, attempt: ProviderAttempt) -> None:
        """Update `message_id` with `editMessageText`, with `note` in italics."""
        text = f"{part.text}\n\n<i>{TelegramHtml().escape_text(note)}</i>".lstrip()
        await self._call_api(attempt, "editMessageText", _parse_message_id(message_id) | {"text": text} | _HTML_OPTIONS)

    async def check_credentials(self, attempt: ProviderAttempt) -> None:
        """Check the token with `getMe`."""
        await self._call_api(attempt, "getMe", {})

    async def receive(self, call: Inbound) -> Received:
        """Verify the secret token of `call`, and parse its update as a reply or a click."""
        secret = require_callback_secret(self.settings.secret_token, "secret_token")
        header = call.headers.get("x-telegram-bot-api-secret-token", "")
        verify_credential([header], [secret], "the header does not match this channel's secret_token")
        update = parse_callback_body(call.body)
        event_id = get_string(update, "update_id")
        if not (query := update.get("callback_query")):
            return Received(_parse_reply(update.get("message"), event_id), b"{}")
        message_id = f"{get_string(query, 'message.chat.id')}:{get_string(query, 'message.message_id')}"
        # Telegram runs the method that the response names. This one stops the button's spinner.
        response = {"method": "answerCallbackQuery", "callback_query_id": get_string(query, "id")}
        callbacks = build_click_callbacks(get_string(query, "data"), event_id, get_string(query, "from.id"), message_id)
        return Received(callbacks, json.dumps(response).encode())

    async def _call_api(self, attempt: ProviderAttempt, method: str, body: JsonObject) -> JsonObject:
        url = f"{self.settings.base_url}/bot{self.settings.token.get_secret_value()}/{method}"
        return await attempt.call_api("POST", url, json=body)


def _parse_message_id(message_id: str) -> JsonObject:
    chat_id, _, number = message_id.rpartition(":")
    return {"chat_id": chat_id, "message_id": int(number)}


def _parse_reply(message: object, event_id: str) -> list[Callback]:
    text = get_string(message, "text") or get_string(message, "caption")
    if text.partition(" ")[0] == "/start":  # the client sends it when a person opens the chat
        return []
    chat_id, quoted = get_string(message, "chat.id"), get_by_path(message, "reply_to_message")
    reference = f"from:{chat_id}" if get_string(message, "chat.type") == "private" else None
    # In a forum, every message is a reply to the service message that opened its topic, which has no text.
    if get_by_path(quoted, "from.is_bot") and get_by_path(quoted, "text"):
        reference = f"{chat_id}:{get_string(quoted, 'message_id')}"
    return build_reply_callbacks(text, event_id, get_string(message, "from.id"), reference)
