"""A DingTalk custom robot. It posts to one fixed group, and can neither recall a message nor receive a reply."""

import base64
import hmac
import re
import time

from pydantic import SecretStr

from ...core.delivery import Delivery, Kind, Outcome
from ...core.fields import Rate, RateList
from ...core.validation import MINUTE_SECONDS
from ...text.message import TextMessage
from ...text.provider_dialects import DingTalkMarkdown, DingTalkText
from ...text.split import Layout, count_json_bytes
from ..chat import ChatChannel, KeywordSettings, MessagePart, create_sent_outcome
from ..provider_api import JsonObject, ProviderApi, ProviderAttempt, SecretUrl, create_path_reader

MAX_PART_BYTES = 15_000  # a whole request may have 20,000
MAX_PREVIEW_LENGTH = 60
RATE_LIMIT_BLOCK_SECONDS = 10 * MINUTE_SECONDS
_MENTION = re.compile(r"(?<![\w/])@(all|1\d{10})\b", re.ASCII)


def compute_signature(secret: str, timestamp_ms: str) -> str:
    """Return the `sign` parameter of a request made at `timestamp_ms`."""
    return base64.b64encode(hmac.digest(secret.encode(), f"{timestamp_ms}\n{secret}".encode(), "sha256")).decode()


class DingtalkSettings(KeywordSettings):
    """The settings of a `dingtalk` channel."""

    url: SecretUrl
    secret: SecretStr | None = None  # for a robot that is configured to verify signatures
    rate: RateList = [Rate(20, MINUTE_SECONDS)]


class DingtalkChannel(ChatChannel[DingtalkSettings]):
    """Posts to the robot's webhook URL."""

    Settings = DingtalkSettings
    many_recipients = is_group_channel = True
    api = ProviderApi(
        "dingtalk",
        create_path_reader("errcode"),
        create_path_reader("errmsg"),
        kinds_by_code={"-1": Kind.RETRY},
        throttle_seconds_by_code=dict.fromkeys(("410100", "130101", "660026"), RATE_LIMIT_BLOCK_SECONDS),
    )

    def layout(self, message: TextMessage) -> Layout:
        """Select text or Markdown by the format of `message`, and measure it as JSON."""
        dialect = DingTalkText if message.format == "text" else DingTalkMarkdown
        return Layout(dialect(self.settings.allow_mentions), MAX_PART_BYTES, count_json_bytes)

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part` with the keyword, mentions and signature that the settings require. It gets no message ID."""
        text = self.settings.append_keyword(part.text)
        body: JsonObject = {"msgtype": "text", "text": {"content": text}}
        if part.message.format != "text":
            body = {"msgtype": "markdown", "markdown": {"title": _render_preview(part.message), "text": text}}
        if self.settings.allow_mentions and (mentions := set(_MENTION.findall(text))):
            body["at"] = {"isAtAll": "all" in mentions, "atMobiles": sorted(mentions - {"all"})[:50]}
        body["msgUuid"] = part.dedup_key
        query = {}
        if secret := self.settings.secret:
            timestamp_ms = str(int(time.time() * 1000))
            query = {"timestamp": timestamp_ms, "sign": compute_signature(secret.get_secret_value(), timestamp_ms)}
        await attempt.call_api("POST", self.settings.url.get_secret_value(), params=query, json=body)
        return create_sent_outcome()

    async def available(self) -> str | None:
        """Connect to the webhook's host without sending, and return the error, if any."""
        return await self.services.http.reachable(self.settings.url.get_secret_value(), self.settings.timeout)


def _render_preview(message: TextMessage) -> str:
    """Return the text that the chat list shows."""
    first_line = next(line for line in message.get_lines_with_title() if line.text.strip())
    return DingTalkText().render_lines([first_line]).strip()[:MAX_PREVIEW_LENGTH]
