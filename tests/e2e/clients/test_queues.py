"""Kafka is librdkafka's mock cluster, unless REACH_TEST_KAFKA names real brokers."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import redis
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, TopicPartition

from agent_reach import InvalidRequest, Reach, Unauthorized, Unavailable
from agent_reach.channels.providers import kafka as channel_module
from agent_reach.core.delivery import Delivery, Envelope, Kind
from agent_reach.starter import kafka
from agent_reach.starter.redis_stream import consume_stream
from agent_reach.stores.kafka import create_consumer, create_producer
from agent_reach.testing.waiting import wait_until


def encode_request(thread_id, text):
    return json.dumps({"thread_id": thread_id, "payload": {"text": text}})


def extract_texts(messages):
    return [body["payload"]["text"] for body in messages]


@contextmanager
def run_consumer(consume, *args, **options):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(consume, *args, stop=stop, **options)
        try:
            yield
        finally:
            stop.set()
            future.result(60)


class UnavailableReach:
    """A client whose gateway is unavailable."""

    attempt_count = 0

    def submit(self, request):
        self.attempt_count += 1
        raise Unavailable("unavailable")


@pytest.fixture
def redis_client(stack):
    with redis.Redis.from_url(stack.redis.url) as client:
        yield client


def test_two_stream_consumers_keep_order_and_dead_letter_once(
    stack, reach, redis_client, spawn_python, wait_for_messages, unique_id
):
    expected_texts = [str(number) for number in range(8)]
    with spawn_python("-m", "agent_reach", "consume", "--redis", stack.redis.url, "--stream", unique_id) as process:
        wait_until(lambda: redis_client.exists(unique_id), 60)
        with run_consumer(consume_stream, reach, stack.redis.url, unique_id):
            for fields in ({"request": "{broken"}, {"text": "Hi"}, {"request": '{"priority": "now"}'}):
                redis_client.xadd(unique_id, fields)
            for text in expected_texts:
                redis_client.xadd(unique_id, {"request": encode_request(unique_id, text)})
            assert extract_texts(wait_for_messages(unique_id, len(expected_texts))) == expected_texts
            wait_until(lambda: redis_client.xpending(unique_id, "agent-reach")["pending"] == 0)
        process.terminate()
        assert process.wait(30) == 0
    dead_letters = [fields for _, fields in redis_client.xrange(f"{unique_id}:parked")]
    assert dead_letters[0][b"request"] == b"{broken"
    expected_errors = [b"not valid JSON", b"no field `request`", b"must be P0"]
    for fields, expected_error in zip(dead_letters, expected_errors, strict=True):
        assert expected_error in fields[b"reach-error"]
    assert len(wait_for_messages(unique_id)) == len(expected_texts)


def test_stream_entry_stays_pending_until_workflow_starts(stack, reach, redis_client, wait_for_messages, unique_id):
    redis_client.xadd(unique_id, {"request": encode_request(unique_id, "Hi")})
    with run_consumer(consume_stream, unavailable_reach := UnavailableReach(), stack.redis.url, unique_id):
        wait_until(lambda: unavailable_reach.attempt_count)
    with Reach(stack.url, api_key="wrong") as unauthorized_reach, pytest.raises(Unauthorized):
        consume_stream(unauthorized_reach, stack.redis.url, unique_id)
    assert redis_client.xpending(unique_id, "agent-reach")["pending"] == 1
    assert not redis_client.exists(f"{unique_id}:parked")
    with run_consumer(consume_stream, reach, stack.redis.url, unique_id):
        assert extract_texts(wait_for_messages(unique_id)) == ["Hi"]


def produce_values(brokers, topic, *values):
    producer = create_producer(brokers, {})
    producer.list_topics(topic, 30)
    for value in values:
        producer.produce(topic, value, "key")
    assert producer.flush(30) == 0


def list_partitions(consumer, topic):
    partition_ids = wait_until(lambda: consumer.list_topics(topic, 30).topics[topic].partitions)
    return [TopicPartition(topic, number, OFFSET_BEGINNING) for number in partition_ids]


def read_records(brokers, topic, count):
    create_producer(brokers, {}).list_topics(topic, 30)  # creates the topic
    with closing(create_consumer(brokers, "reader", {})) as consumer:
        consumer.assign(list_partitions(consumer, topic))
        return consumer.consume(count, 60)


def count_committed(brokers, topic, group):
    with closing(create_consumer(brokers, group, {})) as consumer:
        return sum(max(partition.offset, 0) for partition in consumer.committed(list_partitions(consumer, topic), 30))


def test_topic_consumer_keeps_order_dead_letters_and_commits_only_processed_offsets(
    brokers, reach, wait_for_messages, unique_id
):
    first_request, second_request = encode_request(unique_id, "1"), encode_request(unique_id, "2")
    produce_values(brokers, unique_id, first_request, b"\xff", second_request, second_request)
    unavailable_reach = UnavailableReach()
    with run_consumer(kafka.consume_topic, unavailable_reach, brokers, unique_id, group=f"down-{unique_id}"):
        with run_consumer(kafka.consume_topic, reach, brokers, unique_id, group=unique_id):
            assert extract_texts(wait_for_messages(unique_id, 3)) == ["1", "2", "2"]
            [dead_letter] = read_records(brokers, f"{unique_id}.parked", 1)
            wait_until(lambda: count_committed(brokers, unique_id, unique_id) == 4, 60)
        wait_until(lambda: unavailable_reach.attempt_count, 60)
    assert count_committed(brokers, unique_id, f"down-{unique_id}") == 0
    assert dead_letter.value() == b"\xff"
    assert b"not valid JSON" in dict(dead_letter.headers())["reach-error"]


class ProducerSpy:
    """Records a real producer's calls and fails its first commit, since the mock cluster tracks no transactions."""

    def __init__(self, producer, calls, failure):
        self.producer, self.calls, self.failure = producer, calls, failure

    def __getattr__(self, method):
        def record_call(*args, **options):
            self.calls.append((method, args))
            if method == "commit_transaction" and (failure := self.failure):
                self.failure = None
                self.producer.flush()
                raise KafkaException(failure)
            return getattr(self.producer, method)(*args, **options)

        return record_call


ABORT_ERROR = KafkaError(KafkaError._FAIL, "aborted", txn_requires_abort=True)


def test_transform_commits_offsets_with_output_and_reprocesses_aborted_page(brokers, monkeypatch, unique_id):
    def uppercase_message(message):
        if message.value() == b"bad":
            raise InvalidRequest("unreadable")
        yield kafka.Record(f"{unique_id}-out", message.value().upper(), "key")

    calls = []
    produce_values(brokers, unique_id, "a", "bad", "b")
    monkeypatch.setattr(kafka, "create_producer", lambda *args: ProducerSpy(create_producer(*args), calls, ABORT_ERROR))

    def list_sent_offsets():
        return [args[0][0].offset for method, args in calls if method == "send_offsets_to_transaction"]

    with run_consumer(
        kafka.transform, brokers, unique_id, uppercase_message, group=unique_id, transactional_id=unique_id
    ):
        wait_until(lambda: list_sent_offsets()[1:][-1:] == [3], 60)
    methods = [method for method, _ in calls]
    after_abort = calls[methods.index("abort_transaction") :]
    assert [args[:2] for method, args in after_abort if method == "produce"] == [
        (f"{unique_id}-out", b"A"),
        (f"{unique_id}.parked", b"bad"),
        (f"{unique_id}-out", b"B"),
    ]
    assert methods[-3:] == ["produce", "send_offsets_to_transaction", "commit_transaction"]
    assert read_records(brokers, f"{unique_id}-out", 1)[0].value() == b"A"
    if os.environ.get("REACH_TEST_KAFKA"):
        assert [output.value() for output in read_records(brokers, f"{unique_id}-out", 2)] == [b"A", b"B"]
        assert count_committed(brokers, unique_id, unique_id) == 3


def test_kafka_channel_writes_thread_to_one_partition(stack, brokers, reach, unique_id):
    sent = [reach.send(text, channel="bus", thread_id=unique_id) for text in "12"]
    views = [request.wait(60) for request in sent]
    records = read_records(brokers, stack.config["channels"]["bus"]["topic"], 2)
    assert extract_texts(json.loads(record.value()) for record in records) == ["1", "2"]
    for view, record in zip(views, records, strict=True):
        assert (view.status, view.response["offset"]) == ("delivered", record.offset())
        assert record.key() == unique_id.encode()
        assert dict(record.headers())["idempotency-key"].decode() == view.deliveries[0].delivery_id


class AbortFailingProducerSpy(ProducerSpy):
    def abort_transaction(self, timeout):
        raise KafkaException(KafkaError(KafkaError.INVALID_TXN_STATE, fatal=True))


@pytest.mark.parametrize(
    ("overrides", "spy_class", "failure", "expected_kind"),
    [
        ({}, ProducerSpy, ABORT_ERROR, Kind.UNKNOWN),
        ({"read_committed": True}, ProducerSpy, ABORT_ERROR, Kind.RETRY),
        ({"read_committed": True}, AbortFailingProducerSpy, ABORT_ERROR, Kind.UNKNOWN),
        ({"read_committed": True}, ProducerSpy, KafkaError(KafkaError._TIMED_OUT, retriable=True), Kind.UNKNOWN),
        ({"options": {"message.max.bytes": 1000}}, ProducerSpy, None, Kind.REFUSED),
        ({"options": {"no.such.option": 1}}, ProducerSpy, None, Kind.RETRY),
    ],
)
async def test_failed_write_is_unknown_if_consumer_may_see_it(
    brokers, monkeypatch, unique_id, overrides, spy_class, failure, expected_kind
):
    monkeypatch.setattr(channel_module, "create_producer", lambda *args: spy_class(create_producer(*args), [], failure))
    settings = channel_module.KafkaSettings(type="kafka", brokers=brokers, topic=unique_id, **overrides)
    channel = channel_module.KafkaChannel("bus", settings, services=None)
    assert (await channel.send(Delivery("id", Envelope("key", "bot"), {"text": "x" * 2000}))).kind is expected_kind


async def test_producer_is_replaced_after_idle_timeout(brokers, monkeypatch, unique_id):
    producer_calls = []
    monkeypatch.setattr(
        channel_module, "create_producer", lambda *args: producer_calls.append(args) or create_producer(*args)
    )
    settings = channel_module.KafkaSettings(type="kafka", brokers=brokers, topic=unique_id)
    channel = channel_module.KafkaChannel("bus", settings, services=None)
    for max_idle_seconds, producer_count in ((60, 1), (60, 1), (0, 2)):
        monkeypatch.setattr(channel_module, "_MAX_IDLE_SECONDS", max_idle_seconds)
        outcome = await channel.send(Delivery("id", Envelope("key", "bot"), {}))
        assert (outcome.kind, len(producer_calls)) == (Kind.SENT, producer_count)
