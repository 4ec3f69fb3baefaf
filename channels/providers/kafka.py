"""The `kafka` channel. Each message is one transaction, so `read_committed` consumers see no failed attempt."""

import asyncio
import time
import uuid
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from pydantic import Field, validator

from ...core.channel_settings import ChannelSettings
from ...core.delivery import Delivery, Kind, Outcome
from ...core.errors import ConfigError
from ...core.fields import StringList
from ...core.validation import DAY_SECONDS
from ...stores.kafka import create_producer, register_secret_options
from ..base import Channel, ChannelServices
from ..classify import create_excerpt
from .webhook import encode_webhook_body

_PERMANENT_ERROR_CODES = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.TOPIC_EXCEPTION, KafkaError.INVALID_RECORD)
_MAX_IDLE_SECONDS = DAY_SECONDS  # brokers expire an unused transactional ID after a week


class KafkaSettings(ChannelSettings):
    """The common settings, the brokers and the topic."""

    brokers: StringList
    topic: str = Field(regex=r"^[A-Za-z0-9._-]{1,249}$")
    options: dict[str, str] = Field({}, repr=False)  # for librdkafka, such as security.protocol
    read_committed: bool = False  # every consumer uses this isolation level; Java's does not by default
    concurrency: int = Field(4, ge=1)  # each send in flight needs its own producer

    @validator("options")
    def _register_secrets(cls, options: dict[str, str]) -> dict[str, str]:
        register_secret_options(options)
        return options


class KafkaChannel(Channel[KafkaSettings]):
    """Produces the webhook body to a topic, keyed by thread, from a pool of transactional producers."""

    Settings = KafkaSettings
    for_people = False
    carries_links = False

    def __init__(self, name: str, settings: KafkaSettings, services: ChannelServices) -> None:
        super().__init__(name, settings, services)
        self._idle_producers: list[tuple[Any, float]] = []  # each with the time of its release

    async def send(self, delivery: Delivery) -> Outcome:
        """Produce and commit `delivery`. The receipt is `topic/partition/offset`."""
        return await asyncio.to_thread(self._run_transaction, delivery)

    async def available(self) -> str | None:
        """Connect a producer and look up the topic. Return the error message, or None on success."""
        try:
            deadline = time.monotonic() + self.settings.timeout
            self._release_producer(await asyncio.to_thread(self._connect_producer, deadline))
        except (KafkaException, ConfigError) as error:
            return _create_error_outcome(Kind.RETRY, error).detail
        return None

    async def close(self) -> None:
        """Discard the idle producers."""
        self._idle_producers.clear()

    def _connect_producer(self, deadline: float) -> Any:
        settings = self.settings
        # A transaction that a crash leaves open blocks the topic's consumers for this long.
        options = {"transaction.timeout.ms": int(settings.timeout * 1000) + 5000, **settings.options}
        producer = create_producer(",".join(settings.brokers), options, f"agent-reach-{self.name}-{uuid.uuid4()}")
        if error := producer.list_topics(settings.topic, _get_timeout(deadline)).topics[settings.topic].error:
            raise KafkaException(error)
        producer.init_transactions(_get_timeout(deadline))
        return producer

    def _acquire_producer(self, deadline: float) -> Any:
        with suppress(IndexError):
            producer, released_at = self._idle_producers.pop()
            if time.time() - released_at < _MAX_IDLE_SECONDS:
                return producer
        return self._connect_producer(deadline)

    def _release_producer(self, producer: Any) -> None:
        self._idle_producers.append((producer, time.time()))

    def _run_transaction(self, delivery: Delivery) -> Outcome:
        deadline = time.monotonic() + self.settings.timeout
        try:
            producer = self._acquire_producer(deadline)
        except (KafkaException, ConfigError) as error:
            return _create_error_outcome(Kind.RETRY, error)
        is_write_started = is_commit_started = False
        try:
            producer.begin_transaction()
            is_write_started = True
            record = self._produce_record(producer, delivery, deadline)
            is_commit_started = True
            producer.commit_transaction(_get_timeout(deadline))
        except KafkaException as error:
            cause = error.args[0]
            is_aborted = (not is_commit_started or cause.txn_requires_abort()) and _try_abort(producer, deadline)
            if not is_commit_started and cause.code() in _PERMANENT_ERROR_CODES:
                return _create_error_outcome(Kind.REFUSED, error)
            # A commit that succeeded but lost its response can fail when retried. The abort then fails too.
            is_invisible = self.settings.read_committed and (is_aborted or not is_commit_started)
            return _create_error_outcome(Kind.RETRY if is_invisible or not is_write_started else Kind.UNKNOWN, error)
        self._release_producer(producer)
        position = {"topic": record.topic(), "partition": record.partition(), "offset": record.offset()}
        return Outcome(Kind.SENT, response=position, receipt="/".join(map(str, position.values())))

    def _produce_record(self, producer: Any, delivery: Delivery, deadline: float) -> Any:
        reports: list[tuple[Any, Any]] = []
        producer.produce(
            self.settings.topic,
            encode_webhook_body(delivery, next(iter(delivery.to or self.settings.to), None)),
            delivery.envelope.event_thread_id,
            headers={**delivery.trace_headers, "idempotency-key": delivery.id},
            on_delivery=lambda *report: reports.append(report),
        )
        producer.flush(_get_timeout(deadline))
        error, record = reports[0] if reports else (KafkaError(KafkaError._TIMED_OUT), None)
        if error:
            raise KafkaException(error)
        return record


def _get_timeout(deadline: float) -> float:
    """Return the seconds until the monotonic time `deadline`, and at least 10 ms."""
    return max(deadline - time.monotonic(), 0.01)


def _try_abort(producer: Any, deadline: float) -> bool:
    with suppress(KafkaException):
        producer.abort_transaction(_get_timeout(deadline))
        return True
    return False


def _create_error_outcome(kind: Kind, error: Exception) -> Outcome:
    if isinstance(cause := error.args[0], KafkaError):
        return Outcome(kind, f"kafka_{cause.name().strip('_').lower()}", create_excerpt(cause.str()))
    return Outcome(kind, "kafka_bad_options", create_excerpt(str(error)))
