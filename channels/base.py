"""The interface that every channel implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from ..core.channel_settings import ChannelSettings
from ..core.config.models import Config
from ..core.delivery import MAX_CALLBACK_BYTES, Callback, Delivery, Kind, Outcome, Report
from ..core.errors import NotFound, Unavailable
from ..core.serialization import encode_json

if TYPE_CHECKING:
    from ..stores.redis.connection import RedisConnection
    from .transport import HttpClient

SettingsT = TypeVar("SettingsT", bound=ChannelSettings)


class EventSink(Protocol):
    """Write access to the event logs of threads."""

    async def publish_event(self, agent_id: str, thread_id: str, event_id: str, type: str, data: Any) -> None:
        """Store an event in a thread, deduplicated by `event_id`. Raises `Unavailable` if the outcome is unknown."""


@dataclass
class ChannelServices:
    """The dependencies that all channels of a process share."""

    config: Config
    http: "HttpClient"
    redis: "RedisConnection"
    threads: EventSink

    async def publish_message(self, agent_id: str, thread_id: str, delivery_id: str, data: Any) -> Outcome:
        """Store `data` as a `message` event in a thread, deduplicated by `delivery_id`, and return the outcome."""
        if len(encode_json(data)) > MAX_CALLBACK_BYTES:
            detail = f"the message exceeds the limit of {MAX_CALLBACK_BYTES:,} bytes; send it in parts, or send a link"
            return Outcome(Kind.REFUSED, "too_large", detail)
        try:
            await self.threads.publish_event(agent_id, thread_id, delivery_id, "message", data)
        except Unavailable as error:
            return Outcome(Kind.UNKNOWN, error.code, str(error))
        return Outcome(Kind.SENT, receipt=delivery_id)


@dataclass
class Inbound:
    """An HTTP request to `/v1/callbacks/{channel}`, not yet authenticated."""

    method: str
    url: str  # the public URL that the provider requested, with its query
    query: Mapping[str, str]
    headers: Mapping[str, str]  # lowercase names
    body: bytes


@dataclass
class Received:
    """The callbacks parsed from a provider's request, and the response to send once they are stored."""

    callbacks: list[Callback] = field(default_factory=list)
    body: bytes | None = None  # None: the gateway's default JSON response
    content_type: str = "application/json"


class Channel(ABC, Generic[SettingsT]):
    """Makes one attempt per call. The engine handles retries, rate limits and the ledger.

    The engine cancels a call after `settings.timeout` plus a grace period. It records that, or any exception from
    `send`, as an unknown outcome. So return `Kind.RETRY` whenever it is certain that nothing was sent.
    """

    Settings: ClassVar[type[ChannelSettings]]
    for_people: ClassVar[bool] = True  # False: a system reads the messages
    many_recipients: bool = False  # False: the engine creates one delivery per recipient
    is_group_channel: bool = False  # a group sees every message, so none may contain a personal link
    # `send` is one HTTP request with its own timeout. The engine then sets no second timer, which is costly in batches.
    enforces_own_timeout: ClassVar[bool] = False
    carries_links: ClassVar[bool] = True  # False if an agent could read a personal link

    def __init__(self, name: str, settings: SettingsT, services: ChannelServices) -> None:
        self.name = name
        self.settings = settings
        self.services = services

    @abstractmethod
    async def send(self, delivery: Delivery) -> Outcome:
        """Make one attempt at `delivery`, and return its outcome. May raise `TransportFault`."""

    async def status(self, delivery: Delivery, last: Outcome) -> Report:
        """Query the provider about an earlier attempt at `delivery`, whose outcome was `last`."""
        return Report()

    async def available(self) -> str | None:
        """Check the endpoint and credentials without sending. Return the error message, or None on success."""
        return None

    async def recall(self, delivery: Delivery, sent: Outcome) -> Outcome:
        """Retract every message that `sent` records. Must be idempotent; `Kind.SENT` means that they are gone."""
        return Outcome(Kind.REFUSED, "no_recall", "this channel cannot recall a message")

    async def show_outcome(self, delivery: Delivery, sent: Outcome, text: str) -> None:
        """Replace a prompt's buttons with `text`, if the provider supports that. Best effort."""

    async def receive(self, call: Inbound) -> Received:
        """Authenticate and parse `call`. Raises `Unauthorized`, `InvalidRequest`, or `NotFound` if unsupported."""
        raise NotFound(f"the channel {self.name!r} takes no callbacks")

    async def close(self) -> None:
        """Close the connections that this channel owns."""

    def is_shared(self, address: str) -> bool:
        """Return whether other people would see a personal link that is sent to `address`."""
        return self.is_group_channel

    def can(self, method_name: str) -> bool:
        """Return whether `status`, `recall` or `show_outcome` is implemented. The engine calls it only if so."""
        return getattr(type(self), method_name) is not getattr(Channel, method_name)

    @property
    def polls_for_verdict(self) -> bool:
        """Whether the engine must poll `status` for the verdict, because the provider sends no callbacks."""
        return False
