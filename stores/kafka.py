"""Kafka clients, with the settings that the delivery guarantees depend on."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer

from ..core.errors import ConfigError
from ..core.security.redaction import register_secrets

_SECRET_OPTION_PATTERN = re.compile(r"password|secret|\.pem$|oauthbearer\.config")
_logger = logging.getLogger("agent_reach.kafka")


def register_secret_options(options: Mapping[str, str]) -> None:
    """Register the values of the secret `options`, such as passwords, for redaction."""
    register_secrets([value for name, value in options.items() if _SECRET_OPTION_PATTERN.search(name)])


def _create_client(client_class: Any, brokers: str, options: Mapping[str, Any]) -> Any:
    try:
        return client_class({**options, "bootstrap.servers": brokers}, logger=_logger)
    except KafkaException as error:
        raise ConfigError(f"Kafka options: {error.args[0].str()}") from None


def create_consumer(brokers: str, group: str, options: Mapping[str, str]) -> Any:
    """Return a consumer in `group` that skips aborted transactions and never auto-commits. Raises `ConfigError`."""
    required = {"group.id": group, "isolation.level": "read_committed", "enable.auto.commit": False}
    return _create_client(Consumer, brokers, {"auto.offset.reset": "earliest", **options, **required})


def create_producer(brokers: str, options: Mapping[str, Any], transactional_id: str | None = None) -> Any:
    """Return an idempotent producer, which is transactional if it has a `transactional_id`. Raises `ConfigError`."""
    # Java's partitioner assigns a key the same partition as other producers do. The broker enforces the size limit.
    defaults = {"linger.ms": 0, "partitioner": "murmur2_random", "message.max.bytes": 10_000_000}
    transactional = {"transactional.id": transactional_id} if transactional_id else {}
    return _create_client(Producer, brokers, {**defaults, **options, "enable.idempotence": True, **transactional})
