"""Consumes requests from a Kafka topic, and runs transactional consume-process-produce loops."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import ConfigError, InvalidRequest, Unavailable
from ..core.observability.logs import log_event, log_warning
from .intake import PAGE_SIZE, QueueMessage, submit_page
from .sync_client import Reach

try:
    from confluent_kafka import KafkaException, TopicPartition

    from ..stores.kafka import create_consumer, create_producer, register_secret_options
except ModuleNotFoundError:
    raise ConfigError("confluent-kafka is missing; install agent-reach's [kafka] extra") from None

_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.2


@dataclass
class Record:
    """A message to produce to `topic`."""

    topic: str
    value: bytes | str | None
    key: bytes | str | None = None
    headers: Sequence[tuple[str, bytes | str | None]] = field(default_factory=list)


def _format_offset(message: Any) -> str:
    return f"{message.topic()}/{message.partition()}/{message.offset()}"


def _create_dead_letter(message: Any, error_text: str) -> Record:
    log_warning("intake_parked", place=_format_offset(message), parked_in=(topic := f"{message.topic()}.parked"))
    headers = [*(message.headers() or []), ("reach-error", error_text), ("reach-source", _format_offset(message))]
    return Record(topic, message.value(), message.key(), headers)


def _get_offsets(page: Sequence[Any], *, at_end: bool) -> list[Any]:
    """Return the first offset of `page` in each partition or, with `at_end`, the offset after its last."""
    messages = page if at_end else reversed(page)
    offsets = {(message.topic(), message.partition()): message.offset() + at_end for message in messages}
    return [TopicPartition(*partition, offset) for partition, offset in offsets.items()]


@contextmanager
def _open_consumer(brokers: str, group: str, options: Mapping[str, str]) -> Iterator[Any]:
    """Yield a consumer, and translate any `KafkaException` of the block into `Unavailable`."""
    register_secret_options(options)
    try:
        with closing(create_consumer(brokers, group, options)) as consumer:
            yield consumer
    except KafkaException as error:
        raise Unavailable(f"Kafka failed: {error.args[0].str()}; it is safe to restart") from None


def _poll_pages(consumer: Any, topic: str, stop: threading.Event) -> Iterator[list[Any]]:
    consumer.subscribe([topic])
    log_event("intake_ready", topic=topic)
    while not stop.is_set():
        messages = consumer.consume(PAGE_SIZE, _POLL_SECONDS)
        for error in [message.error() for message in messages if message.error()]:
            if error.fatal():
                raise KafkaException(error)
            log_warning("intake_queue_error", topic=topic, error=error.name())
        if page := [message for message in messages if not message.error()]:
            yield page


def _produce_records(producer: Any, records: Iterable[Record], **options: Any) -> None:
    for record in records:
        producer.produce(record.topic, record.value, record.key, headers=list(record.headers), **options)


def _produce_dead_letters(producer: Any, records: list[Record]) -> None:
    errors: list[Any] = []
    _produce_records(producer, records, on_delivery=lambda error, _: errors.append(error))
    if producer.flush(_TIMEOUT_SECONDS) or any(errors):
        cause = next((error.name() for error in errors if error), "timeout")
        raise Unavailable(f"cannot write to the dead-letter topic {records[0].topic} ({cause}); create it, and restart")


def consume_topic(
    reach: Reach,
    brokers: str,
    topic: str,
    *,
    group: str = "agent-reach",
    options: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Submit the messages of `topic` on `brokers` to `reach`, as the consumer `group`, until `stop` is set.

    `options` are librdkafka settings. A rejected message goes to the dead-letter topic `TOPIC.parked`. Raises
    `ConfigError` for invalid `options`, `Unavailable` if Kafka fails, and `Unauthorized` or `Forbidden` if the API key
    is not an agent's.
    """
    stop, options, producer = stop or threading.Event(), options or {}, None
    with _open_consumer(brokers, group, options) as consumer:
        for page in _poll_pages(consumer, topic, stop):
            # The timestamp distinguishes two messages at the same offset of a topic that was recreated.
            messages = [
                QueueMessage(f"{group}/{_format_offset(source)}@{source.timestamp()[1]}", source.value() or b"")
                for source in page
            ]
            submit_page(reach, messages, stop)
            if not all(message.is_processed for message in messages):
                return
            errors = zip(page, (message.permanent_error for message in messages), strict=True)
            if dead_letters := [_create_dead_letter(source, error_text) for source, error_text in errors if error_text]:
                producer = create_producer(brokers, options) if producer is None else producer
                _produce_dead_letters(producer, dead_letters)
            try:
                consumer.commit(offsets=_get_offsets(page, at_end=True), asynchronous=False)
            except KafkaException as error:
                # The partition's next owner submits these messages again, and their keys deduplicate them.
                log_warning("intake_not_committed", topic=topic, error=error.args[0].name())


def transform(
    brokers: str,
    topic: str,
    process: Callable[[Any], Iterable[Record]],
    *,
    group: str,
    transactional_id: str,
    options: Mapping[str, str] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Produce `process(message)` for each message of `topic`, and commit the offsets in the same transaction.

    If `process` raises `InvalidRequest`, the message goes to `TOPIC.parked`. Any other exception propagates, with
    nothing of that page committed. Each running instance needs its own `transactional_id`, stable across restarts.
    `brokers`, `group`, `options` and `stop` are as in `consume_topic`. Raises `Unavailable` if Kafka fails.
    """
    stop, options = stop or threading.Event(), options or {}

    def process_message(message: Any) -> list[Record]:
        try:
            return list(process(message))
        except InvalidRequest as error:
            return [_create_dead_letter(message, str(error))]

    with _open_consumer(brokers, group, options) as consumer:
        producer = create_producer(brokers, options, transactional_id)
        producer.init_transactions(_TIMEOUT_SECONDS)
        for page in _poll_pages(consumer, topic, stop):
            records = [record for message in page for record in process_message(message)]
            producer.begin_transaction()
            try:
                _produce_records(producer, records)
                offsets = _get_offsets(page, at_end=True)
                producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata(), _TIMEOUT_SECONDS)
                producer.commit_transaction()
            except KafkaException as error:
                if not error.args[0].txn_requires_abort():
                    raise
                log_warning("transaction_aborted", topic=topic, error=error.args[0].name())
                producer.abort_transaction(_TIMEOUT_SECONDS)
                assigned = {(partition.topic, partition.partition) for partition in consumer.assignment()}
                for start_offset in _get_offsets(page, at_end=False):
                    if (start_offset.topic, start_offset.partition) in assigned:
                        consumer.seek(start_offset)
                stop.wait(_POLL_SECONDS)
