"""A WeCom group robot. It posts to one fixed group, and can neither recall a message nor receive a reply."""

import re

from ....core.delivery import Delivery, Outcome
from ....core.fields import Rate, RateList
from ....core.validation import MINUTE_SECONDS
from ....text.message import TextMessage
from ....text.provider_dialects import WeComMarkdown, WeComText
from ....text.split import Layout
from ...chat import ChatChannel, ChatSettings, MessagePart, create_sent_outcome
from ...provider_api import ProviderAttempt, SecretUrl
from .common import MAX_TEXT_BYTES, WECOM_API, build_message_body

MAX_MARKDOWN_BYTES = 4096
_MENTION_ALL = re.compile(r"(?<![\w/])@all\b", re.ASCII)


class WecomRobotSettings(ChatSettings):
    """The settings of a `wecom_robot` channel."""

    url: SecretUrl
    rate: RateList = [Rate(20, MINUTE_SECONDS)]


class WecomRobotChannel(ChatChannel[WecomRobotSettings]):
    """Posts to the robot's webhook URL."""

    Settings = WecomRobotSettings
    api = WECOM_API
    many_recipients = is_group_channel = True

    def layout(self, message: TextMessage) -> Layout:
        """Use Markdown, unless `message` is plain text or mentions `@all`, which only a text message supports."""
        allow_mentions = self.settings.allow_mentions
        if message.format == "text" or (allow_mentions and _MENTION_ALL.search(f"{message.title} {message.source}")):
            return Layout(WeComText(allow_mentions), MAX_TEXT_BYTES)
        return Layout(WeComMarkdown(allow_mentions), MAX_MARKDOWN_BYTES)

    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part`. WeCom returns no message ID for it."""
        body = build_message_body(part, part.text)
        if self.settings.allow_mentions and "text" in body and _MENTION_ALL.search(part.text):
            body["text"]["mentioned_list"] = ["@all"]
        await attempt.call_api("POST", self.settings.url.get_secret_value(), json=body)
        return create_sent_outcome()

    async def available(self) -> str | None:
        """Connect to the webhook's host without sending, and return the error, if any."""
        return await self.services.http.reachable(self.settings.url.get_secret_value(), self.settings.timeout)
