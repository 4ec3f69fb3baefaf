"""The base of the chat, SMS and voice channels: a message is sent in parts, one for each call of `send`."""

import asyncio
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from cachetools import TTLCache
from pydantic import Field, validator

from ..core.channel_settings import ChannelSettings
from ..core.delivery import Delivery, Kind, Outcome, Prompt
from ..core.ids import compute_hash
from ..core.templates import validate_template
from ..core.validation import MINUTE_SECONDS
from ..text.lines import TextLine, build_literal_lines
from ..text.message import MessageFault, TextMessage, read_message
from ..text.split import Layout, TextTooLongError, split_lines
from .base import Channel
from .interactions import LABELS_BY_PROMPT_TYPE, Button, build_buttons
from .provider_api import ProviderApi, ProviderAttempt, ProviderError, convert_unknown_to_retry, create_refusal_error

MAX_PART_COUNT = 100
MAX_TEXT_LENGTH = 200_000
MAX_OUTCOME_LENGTH = 200
# Text of this length is split on a thread, so that it does not block other sends.
_THREADED_SPLIT_LENGTH = 2000


class ChatSettings(ChannelSettings):
    """The settings that every chat, SMS and voice channel has."""

    template: str | None = None
    allow_mentions: bool = False
    max_parts: int = Field(50, ge=1, le=MAX_PART_COUNT)

    @validator("template")
    def _validate_template(cls, template: str) -> str:
        validate_template(template)
        return template


class KeywordSettings(ChatSettings):
    """For a group robot that can be configured to accept only messages that contain `keyword`."""

    keyword: str = Field("", max_length=50)

    def append_keyword(self, text: str) -> str:
        """Return `text`, followed by `keyword` unless it already contains it."""
        return text if self.keyword in text else f"{text}\n\n{self.keyword}"


SettingsT = TypeVar("SettingsT", bound=ChatSettings)


@dataclass
class MessagePart:
    """One provider message: all or part of `message`."""

    text: str  # rendered in the dialect of `layout`
    message: TextMessage
    layout: Layout
    dedup_key: str = ""  # the same on every attempt at this part
    to: str = ""  # empty if the channel has one fixed destination
    buttons: list[Button] = field(default_factory=list)


@dataclass
class _SplitMessage:
    message: TextMessage
    layout: Layout
    texts: list[str]  # independent of the prompt, so that a new link moves no part boundary
    fingerprint: str  # of `texts`


class ChatChannel(Channel[SettingsT]):
    """Splits a message, adds its prompt, and tracks progress. A subclass implements `layout` and `post`.

    `progress` holds `parts` (how many were sent), their `ids`, and `cuts` (a fingerprint of the split).
    """

    api: ClassVar[ProviderApi]

    @abstractmethod
    def layout(self, message: TextMessage) -> Layout:
        """Return the dialect and the size limit for the parts of `message`."""

    @abstractmethod
    async def post(self, part: MessagePart, delivery: Delivery, attempt: ProviderAttempt) -> Outcome:
        """Send `part`, and return an outcome whose `receipt` is the ID that a recall needs. Raises `ProviderError`."""

    async def check_credentials(self, attempt: ProviderAttempt) -> None:
        """Make an API call that sends no message, for `available`. Raises `ProviderError`."""

    def get_lines(self, message: TextMessage) -> list[TextLine]:
        """Return the lines of `message` to split. By default, they include the title."""
        return message.get_lines_with_title()

    @property
    def can_verify_callbacks(self) -> bool:
        """Whether the channel can authenticate the provider's report of who clicked or replied."""
        return False

    def can_show_buttons(self, buttons: list[Button]) -> bool:
        """Return whether `buttons` are within the provider's limits. It is called only if `can_verify_callbacks`."""
        return True

    def can_attach_buttons(self, message: TextMessage) -> bool:
        """Return whether the last part of `message` can carry buttons. If not, they follow in a separate part."""
        return True

    def is_group_address(self, address: str) -> bool:
        """Return whether `address` identifies a group, and not one person."""
        return False

    def is_shared(self, address: str) -> bool:
        """Return whether others would see a personal link at `address`. With verified callbacks, no link is needed."""
        return self.is_group_channel or (self.is_group_address(address) and not self.can_verify_callbacks)

    def start_attempt(self, prompt: Prompt | None = None) -> ProviderAttempt:
        """Start the timeout of an attempt. The link of `prompt` and its token are redacted from errors."""
        link_secrets = [prompt.link, prompt.link.rpartition("/")[2]] if prompt else []
        secrets = [secret for secret in link_secrets if len(secret) > 7]
        return ProviderAttempt(self.services.http, self.api, self.settings.timeout, secrets)

    async def send(self, delivery: Delivery) -> Outcome:
        """Send the next part of `delivery`. The outcome is `PART` while more parts remain."""
        progress = delivery.progress
        attempt, sent_count = self.start_attempt(delivery.prompt), progress.get("parts", 0)
        try:
            split = await self._split_message(delivery)
            if progress.get("cuts", split.fingerprint) != split.fingerprint:
                detail = "the channel's settings changed between parts of the message; restore them, or resend it"
                raise create_refusal_error("text_changed", detail)
            part, is_last = self._build_part(delivery, split, sent_count)
            outcome = await self.post(part, delivery, attempt)
        except ProviderError as error:
            return replace(error.outcome, progress=progress)
        ids = [*progress.get("ids", []), *filter(None, [outcome.receipt])]
        # Not the provider's response, which repeats the text and with it a personal link.
        response = {"parts": sent_count + 1, "ids": ids}
        return Outcome(
            Kind.SENT if is_last else Kind.PART,
            "ok",
            response=response,
            receipt=outcome.receipt,
            references=[message_id for message_id in ids if message_id != outcome.receipt] + outcome.references,
            progress=outcome.progress | response | {"cuts": split.fingerprint},
        )

    async def available(self) -> str | None:
        """Run `check_credentials`, and return the detail of its error, if any."""
        try:
            await self.check_credentials(self.start_attempt())
        except ProviderError as error:
            return error.outcome.detail
        return None

    @cached_property
    def _splits_by_delivery_id(self) -> TTLCache[str, _SplitMessage]:
        return TTLCache(maxsize=32, ttl=MINUTE_SECONDS)

    async def _split_message(self, delivery: Delivery) -> _SplitMessage:
        try:
            message = read_message(delivery, self.settings.template)
        except MessageFault as error:
            raise create_refusal_error("bad_message", str(error)) from None
        if (split := self._splits_by_delivery_id.get(delivery.id)) and split.message == message:
            return split
        if message.length > MAX_TEXT_LENGTH:
            detail = f"the text exceeds the limit of {MAX_TEXT_LENGTH:,} characters; send a link"
            raise create_refusal_error("too_long", detail)
        layout, max_parts = self.layout(message), self.settings.max_parts

        def split_text() -> list[str]:
            return split_lines(self.get_lines(message), layout, max_parts)

        try:
            async with asyncio.timeout(self.settings.timeout):
                texts = split_text() if message.length < _THREADED_SPLIT_LENGTH else await asyncio.to_thread(split_text)
        except TimeoutError:
            raise ProviderError(Outcome(Kind.RETRY, "out_of_time", "splitting the text exceeded the timeout")) from None
        except TextTooLongError:
            detail = f"the text does not fit in this channel's max_parts of {max_parts}; shorten it, or send a link"
            raise create_refusal_error("too_long", detail) from None
        split = _SplitMessage(message, layout, texts, compute_hash(texts, 8))
        if len(texts) > 1:
            self._splits_by_delivery_id[delivery.id] = split
        return split

    def _build_part(self, delivery: Delivery, split: _SplitMessage, index: int) -> tuple[MessagePart, bool]:
        """Return the part at `index`, and whether it is the last. The last part carries the prompt."""
        texts, prompt, to = list(split.texts), delivery.prompt, self._get_recipient(delivery)
        buttons = build_buttons(prompt) if prompt else []
        if prompt and buttons and self.can_verify_callbacks and self.can_show_buttons(buttons):
            if not self.can_attach_buttons(split.message):
                texts.append(LABELS_BY_PROMPT_TYPE[prompt.type])
        elif prompt:
            buttons, prompt_text = [], self._render_prompt(prompt, split.layout, to)
            if not split.layout.is_within_limit(prompt_text):
                raise create_refusal_error("link_too_long", "the response link exceeds this channel's message size")
            if index < len(texts) and split.layout.is_within_limit(joined := f"{texts[-1]}\n\n{prompt_text}"):
                texts[-1] = joined
            else:
                texts.append(prompt_text)
        if index >= len(texts):
            raise create_refusal_error("already_sent", "every part of this message has been sent")
        is_last, dedup_key = index == len(texts) - 1, compute_hash([delivery.id, index])
        part = MessagePart(texts[index], split.message, split.layout, dedup_key, to, buttons if is_last else [])
        return part, is_last

    def _get_recipient(self, delivery: Delivery) -> str:
        if self.many_recipients:
            return ""
        if len(to := delivery.to or self.settings.to) != 1:
            raise create_refusal_error("no_recipient", "name one recipient in the request's `to`, or in the channel's")
        return to[0]

    def _render_prompt(self, prompt: Prompt, layout: Layout, to: str) -> str:
        """Render the link of `prompt`. If a person's address is a group, ask for a reply: members could use a link."""
        is_personal = any(person.addresses.get(self.name) == to for person in self.services.config.people.values())
        if not (self.can_verify_callbacks and is_personal and self.is_group_address(to)):
            return layout.dialect.render_prompt_link(LABELS_BY_PROMPT_TYPE[prompt.type], prompt.link)
        if prompt.type != "answer":
            detail = "the buttons exceed the provider's limits, and a personal link cannot be sent to a group"
            raise create_refusal_error("cannot_prompt", detail)
        instruction = "Answer in a reply to this message" + (", with one of:" if prompt.choices else ".")
        return layout.dialect.render_lines(build_literal_lines("\n".join([instruction, *prompt.choices])))


class RecallableChannel(ChatChannel[SettingsT]):
    """A chat channel whose provider can delete a message."""

    @abstractmethod
    async def delete_part(self, message_id: str, attempt: ProviderAttempt) -> None:
        """Delete the part for which `post` returned `message_id`. Raises `ProviderError`."""

    async def recall(self, delivery: Delivery, sent: Outcome) -> Outcome:
        """Delete every part in `sent`, last first. The recall is refused if a part's message ID is unknown."""
        if not self.can("recall"):  # a subclass's settings may rule it out
            return await super().recall(delivery, sent)
        ids, attempt = sent.progress.get("ids", []), self.start_attempt()
        for message_id in reversed(ids):
            try:
                await self.delete_part(message_id, attempt)
            except ProviderError as error:
                if error.provider_code not in self.api.already_deleted_codes:
                    return convert_unknown_to_retry(error.outcome)
        if sent.kind is Kind.UNKNOWN or len(ids) < sent.progress.get("parts", sent.kind is Kind.SENT):
            return Outcome(Kind.REFUSED, "no_receipt", "a part may have been delivered, but its message ID is unknown")
        return Outcome(Kind.SENT, "recalled")


class EditableChannel(RecallableChannel[SettingsT]):
    """A chat channel whose provider can also replace the content of a message."""

    @abstractmethod
    async def edit_part(self, message_id: str, part: MessagePart, note: str, attempt: ProviderAttempt) -> None:
        """Replace the content of `message_id` with `part` and the plain text `note`. Raises `ProviderError`."""

    async def show_outcome(self, delivery: Delivery, sent: Outcome, text: str) -> None:
        """Replace the buttons or link of the last part in `sent` with `text`."""
        with suppress(ProviderError):  # the decision is valid whether or not the message shows it
            split = await self._split_message(delivery)
            if sent.receipt and sent.progress.get("cuts") == split.fingerprint:
                part_text = split.texts[-1] if sent.progress.get("parts") == len(split.texts) else ""
                part = MessagePart(part_text, split.message, split.layout)
                await self.edit_part(sent.receipt, part, text[:MAX_OUTCOME_LENGTH], self.start_attempt())


def create_sent_outcome(receipt: str | None = None, *references: str, **progress: Any) -> Outcome:
    """Return the result of a successful `post`. `progress` is stored, for `recall` and `show_outcome` to read."""
    return Outcome(Kind.SENT, receipt=receipt, references=list(references), progress=progress)
