"""The tests that every channel must pass. Subclass a suite under a name that starts with `Test`.

    class TestPager(HttpConformance):
        secrets = ["pager-token-1234"]

        def settings(self, url):
            return {"type": "pager", "base_url": url, "token": "pager-token-1234"}

They need pytest-asyncio. `open_channel`, `sample_delivery` and `attempt` are for a channel's additional tests.
"""

import asyncio
import base64
import json
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal
from urllib.parse import unquote_plus

import pytest

from ..channels.base import Channel, ChannelServices
from ..channels.registry import build_channels
from ..channels.transport import HttpClient, TransportFault
from ..core.config.models import Config
from ..core.delivery import Delivery, Envelope, Kind, Outcome, Prompt
from ..core.errors import ConfigError, Unavailable
from ..core.ids import derive_delivery_id
from ..core.security.encryption import PayloadCipher
from ..core.security.redaction import mask_secrets
from ..stores.redis.connection import RedisConnection
from .receiver import Answer, MockReceiver, RecordedCall

# How the provider handles a send. After `error` it may have processed the message, and after `down` it has not.
Behaviour = Literal["accept", "refuse", "throttle", "down", "error", "hang", "reset", "garbage", "echo"]

SAMPLE_TEXT = "Disk full on db7"
RETRY_AFTER_SECONDS = 7


@dataclass
class FakeEventSink:
    """Replaces `services.threads`, and records the events that a channel publishes."""

    events: list[tuple[str, str, str, str, Any]] = field(default_factory=list)
    loses_responses: bool = False

    async def publish_event(self, agent_id: str, thread_id: str, event_id: str, type: str, data: Any) -> None:
        """Append the arguments to `events`. Then, if `loses_responses`, raise `Unavailable`."""
        self.events.append((agent_id, thread_id, event_id, type, data))
        if self.loses_responses:
            raise Unavailable("Temporal did not respond")


def sample_delivery(payload: dict[str, Any] | None = None, *, key: str = "disk-7", **fields: Any) -> Delivery:
    """Return a delivery of `payload`, by default `SAMPLE_TEXT`, for the request `key`, with the other `fields`."""
    fields.setdefault("envelope", Envelope(key, "support-bot", "chat-9"))
    payload = {"text": SAMPLE_TEXT} if payload is None else payload
    return Delivery(derive_delivery_id("support-bot", key), payload=payload, **fields)


@asynccontextmanager
async def open_channel(settings: dict[str, Any], **config: Any) -> AsyncIterator[Channel[Any]]:
    """Yield a channel with `settings`, built as a worker builds it. Raises `ConfigError`.

    `config` adds top-level sections. Unless it has `redis`, Redis is unavailable.
    """
    key = "a key for tests only"
    with reserve_closed_port() as port:
        sections = {"payload_keys": [key], "link_keys": [key + "."], "channels": {"main": settings}}
        full_config = Config.parse(sections | {"redis": {"url": f"redis://127.0.0.1:{port}"}} | config, ConfigError)
        http, redis = HttpClient(full_config.allowed_networks), RedisConnection(full_config.redis, PayloadCipher([key]))
        channel = build_channels(ChannelServices(full_config, http, redis, FakeEventSink()))["main"]
        try:
            yield channel
        finally:
            await channel.close()
            await http.close()
            await redis.close()


async def attempt(channel: Channel[Any], delivery: Delivery) -> Outcome:
    """Send `delivery` once on `channel`. As in a worker, a `TransportFault` becomes the returned outcome."""
    try:
        return await channel.send(delivery)
    except TransportFault as error:
        return error.outcome


@contextmanager
def reserve_closed_port() -> Iterator[int]:
    """Yield a loopback port that refuses connections. It stays bound, so that no other server can take it."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.mark.asyncio
class Conformance(ABC):
    """The suite for a provider of any protocol. A subclass defines a fixture `provider`: a fake with a `url`."""

    secrets: Sequence[str] = ()  # every secret in `settings`
    to: Sequence[str] = ()
    throttled = Kind.THROTTLED
    server_error = Kind.UNKNOWN  # RETRY only if the provider's errors prove that nothing was sent
    garbage = Kind.UNKNOWN  # SENT only if the status alone determines the provider's result
    reads_retry_after = True

    @abstractmethod
    def settings(self, url: str) -> dict[str, Any]:
        """Return the channel's settings for the fake at `url`."""

    @abstractmethod
    def behave(self, provider: Any, behaviour: Behaviour) -> None:
        """Make `provider` handle every send with `behaviour`."""

    @abstractmethod
    def sends(self, provider: Any) -> list[str]:
        """Return the text of each message that `provider` received, whatever its response was."""

    def config(self) -> dict[str, Any]:
        """Return additional top-level sections, such as `redis`."""
        return {}

    async def _send_sample(self, url: str, timeout: float = 5.0) -> Outcome:
        async with open_channel(self.settings(url) | {"timeout": timeout}, **self.config()) as channel:
            outcome = await asyncio.wait_for(attempt(channel, sample_delivery(to=list(self.to))), timeout + 3)
            visible_text = mask_secrets(json.dumps(asdict(outcome), allow_nan=False)) + repr(channel.settings)
        assert not any(secret in visible_text for secret in self.secrets), "a secret leaked"
        assert outcome.kind is Kind.SENT or outcome.code, "a failed outcome must have a `code`"
        return outcome

    async def _assert_outcome(self, provider: Any, behaviour: Behaviour, *expected_kinds: Kind) -> Outcome:
        self.behave(provider, behaviour)
        outcome = await self._send_sample(provider.url)
        assert len(self.sends(provider)) == 1, "one call to `send` must make one attempt"
        assert outcome.kind in expected_kinds, outcome
        return outcome

    async def test_accepted_message_is_sent_once_with_text(self, provider: Any) -> None:
        """`accept` results in `SENT`, and the provider receives `SAMPLE_TEXT`."""
        await self._assert_outcome(provider, "accept", Kind.SENT)
        assert SAMPLE_TEXT in self.sends(provider)[0]

    async def test_refusal_is_permanent_and_has_detail(self, provider: Any) -> None:
        """`refuse` results in `REFUSED`, with a `detail`."""
        outcome = await self._assert_outcome(provider, "refuse", Kind.REFUSED)
        assert outcome.detail, outcome

    async def test_exhausted_quota_is_throttled(self, provider: Any) -> None:
        """`throttle` results in `self.throttled`, with `retry_after` if `self.reads_retry_after`."""
        outcome = await self._assert_outcome(provider, "throttle", self.throttled)
        assert not self.reads_retry_after or outcome.retry_after == RETRY_AFTER_SECONDS, outcome

    async def test_unavailable_provider_is_retried(self, provider: Any) -> None:
        """`down` results in `RETRY`."""
        await self._assert_outcome(provider, "down", Kind.RETRY)

    async def test_server_error_is_neither_sent_nor_refused(self, provider: Any) -> None:
        """`error` results in `self.server_error`."""
        await self._assert_outcome(provider, "error", self.server_error)

    async def test_timeout_after_transmission_is_unknown(self, provider: Any) -> None:
        """`hang` results in `UNKNOWN`."""
        self.behave(provider, "hang")
        # On a busy machine, a short timeout can expire before the message is transmitted.
        for timeout in (0.2, 1.0, 5.0):
            outcome = await self._send_sample(provider.url, timeout)
            if self.sends(provider):
                break
        assert self.sends(provider) and outcome.kind is Kind.UNKNOWN, outcome

    async def test_connection_reset_after_transmission_is_unknown(self, provider: Any) -> None:
        """`reset` results in `UNKNOWN`."""
        await self._assert_outcome(provider, "reset", Kind.UNKNOWN)

    async def test_malformed_response_is_not_reported_as_unsent(self, provider: Any) -> None:
        """`garbage` results in `self.garbage`."""
        await self._assert_outcome(provider, "garbage", self.garbage)

    async def test_refused_connection_is_retried(self, provider: Any) -> None:
        """A closed port results in `RETRY`."""
        with reserve_closed_port() as port:
            outcome = await self._send_sample(f"{provider.url.rpartition(':')[0]}:{port}")
        assert outcome.kind is Kind.RETRY, outcome

    async def test_echoed_request_leaks_no_secret(self, provider: Any, caplog: pytest.LogCaptureFixture) -> None:
        """`echo` results in a failure, and none of `self.secrets` is in the outcome or the logs."""
        assert self.secrets, "`secrets` must list the secrets in `settings`"
        caplog.set_level(logging.DEBUG, logger="agent_reach")
        await self._assert_outcome(provider, "echo", *(kind for kind in Kind if kind is not Kind.SENT))
        assert not any(secret in caplog.text for secret in self.secrets), "a secret was logged"


@pytest.mark.asyncio
class LocalConformance(ABC):
    """The suite for a channel with no provider, which stores messages itself: by default, in `services.threads`."""

    to: Sequence[str] = ()
    when_broken = Kind.UNKNOWN  # RETRY only if the failure proves that nothing was stored

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return the channel's settings."""

    @abstractmethod
    def unfit(self) -> Delivery:
        """Return a delivery that this channel always refuses."""

    def config(self) -> dict[str, Any]:
        """Return additional top-level sections, such as `agents`."""
        return {}

    def kept(self, channel: Any) -> list[str]:
        """Return the text of each stored message that a reader of `channel` would get."""
        data_by_event_id = {event[:3]: event[4] for event in channel.services.threads.events}
        return [json.dumps(data) for data in data_by_event_id.values()]

    def break_store(self, channel: Any) -> None:
        """Make the storage of `channel` fail on every later write."""
        channel.services.threads.loses_responses = True

    async def _send_deliveries(self, *deliveries: Delivery) -> tuple[Channel[Any], list[Outcome]]:
        async with open_channel(self.settings(), **self.config()) as channel:
            return channel, [await attempt(channel, delivery) for delivery in deliveries]

    def _build_delivery(self, **fields: Any) -> Delivery:
        return sample_delivery(to=list(self.to), **fields)

    async def test_accepted_message_is_stored_once_with_text(self) -> None:
        """A valid delivery results in `SENT`, with an outcome that is serializable as JSON."""
        channel, [outcome] = await self._send_deliveries(self._build_delivery())
        assert outcome.kind is Kind.SENT and json.dumps(asdict(outcome), allow_nan=False), outcome
        assert [SAMPLE_TEXT in message for message in self.kept(channel)] == [True]

    async def test_refusal_has_detail_and_stores_nothing(self) -> None:
        """`unfit()` results in `REFUSED`, with a `code` and a `detail`."""
        channel, [outcome] = await self._send_deliveries(self.unfit())
        assert outcome.kind is Kind.REFUSED and outcome.code and outcome.detail, outcome
        assert not self.kept(channel)

    async def test_storage_failure_is_neither_sent_nor_refused(self) -> None:
        """After `break_store`, a send results in `self.when_broken`, which must be `UNKNOWN` if it was stored."""
        async with open_channel(self.settings(), **self.config()) as channel:
            self.break_store(channel)
            outcome = await attempt(channel, self._build_delivery())
        assert outcome.kind is self.when_broken and outcome.code, outcome
        assert outcome.kind is Kind.UNKNOWN or not self.kept(channel), "the message was stored, but reported as unsent"

    async def test_dedup_window_deduplicates_only_repeated_attempts(self) -> None:
        """Two attempts with one delivery ID store one message if the channel has a `dedup_window`."""
        channel, _ = await self._send_deliveries(*(self._build_delivery(key=key) for key in ("one", "one", "two")))
        assert len(self.kept(channel)) == (2 if channel.settings.dedup_window else 3)

    async def test_personal_link_is_stored_only_with_carries_links(self) -> None:
        """A prompt's link is in the stored message exactly if `carries_links`, and is never in the outcome."""
        link = "https://reach.test/a/a-personal-token"
        channel, [outcome] = await self._send_deliveries(self._build_delivery(prompt=Prompt("approval", link, "0")))
        assert (link in self.kept(channel)[0]) is channel.carries_links and link not in repr(outcome)


class HttpConformance(Conformance):
    """The suite for an HTTP provider. Override the methods that return an `Answer` to match its responses."""

    def accepted(self, call: RecordedCall) -> Answer:
        """Return the response with which the provider accepts `call`."""
        return Answer()

    def refused(self, call: RecordedCall) -> Answer:
        """Return the response with which the provider permanently rejects `call`."""
        return Answer(400, {"error": "no such recipient"})

    def over_quota(self, call: RecordedCall) -> Answer:
        """Return the response with which the provider throttles `call` for `RETRY_AFTER_SECONDS`."""
        return Answer(429, {"error": "slow down"}, {"Retry-After": str(RETRY_AFTER_SECONDS)})

    def preliminary(self, call: RecordedCall) -> Answer | None:
        """Return the response if `call` is not a send, such as a request for a token, and otherwise None."""
        return None

    @pytest.fixture
    def provider(self) -> Iterator[MockReceiver]:
        """Yield a new fake provider for each test."""
        with MockReceiver() as receiver:
            yield receiver

    def behave(self, provider: MockReceiver, behaviour: Behaviour) -> None:
        """Make `provider` respond to every call that is not `preliminary` with `behaviour`."""
        responders = {
            "accept": self.accepted,
            "refuse": self.refused,
            "throttle": self.over_quota,
            "down": lambda call: Answer(503, body=b"Service Unavailable"),
            "error": lambda call: Answer(500, body=b"Internal Server Error"),
            "hang": lambda call: Answer(hang=True),
            "reset": lambda call: Answer(reset=True),
            "garbage": lambda call: Answer(body=b"<html>\xff\xfe\x00{"),
            "echo": _echo_request,
        }
        provider.respond = lambda call: self.preliminary(call) or responders[behaviour](call)

    def sends(self, provider: MockReceiver) -> list[str]:
        """Return the query values and the body of each call to `provider` that is not `preliminary`."""
        return [_extract_text(call) for call in provider.calls if not self.preliminary(call)]


def _extract_text(call: RecordedCall) -> str:
    body = call.body.decode(errors="replace")
    return " ".join((*call.query.values(), body, unquote_plus(body)))


def _echo_request(call: RecordedCall) -> Answer:
    """Return a 400 that quotes `call`. The credentials come first, so that truncation does not remove them."""
    credentials = [value for name, value in call.headers.items() if name.startswith(("auth", "x-"))]
    logins = [base64.b64decode(value[6:]).decode() for value in credentials if value.startswith("Basic ")]
    tokens = [value.rpartition(" ")[2] for value in credentials]
    echoed_text = " ".join((call.path, *call.query.values(), *logins, *tokens, call.body.decode(errors="replace")))
    return Answer(400, {"error": echoed_text, "message": echoed_text})
