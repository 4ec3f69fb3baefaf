"""A SQL store behind caches in memory and in Redis. The caches only speed up duplicates; SQL is authoritative."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cachetools import TTLCache

from ..core.errors import ConfigError, ReachError
from ..core.observability.logs import log_warning
from .store import InboxRecord, InboxTransaction, compute_bloom_indexes, parse_duration_setting

if TYPE_CHECKING:
    from .redis import RedisStore
    from .sql import SqlStore

# After a failure Redis is bypassed for this long, so that an unresponsive server does not slow every message.
REDIS_BYPASS_SECONDS = 5.0
# Python's memory for one cache entry, in addition to the encoded record.
_ENTRY_OVERHEAD_BYTES = 600


class _BloomFilter:
    """The keys that this process has probably seen since the filter was last full."""

    def __init__(self, size_bytes: int) -> None:
        self._bitmap = bytearray(size_bytes)
        self._key_count = 0

    def add(self, key: str) -> None:
        # Clearing it at one key per byte keeps the false positive rate near 3%.
        if self._key_count >= len(self._bitmap):
            self._bitmap, self._key_count = bytearray(len(self._bitmap)), 0
        self._key_count += 1
        for bit in compute_bloom_indexes(key, len(self._bitmap) * 8):
            self._bitmap[bit // 8] |= 1 << bit % 8

    def __contains__(self, key: str) -> bool:
        return all(self._bitmap[bit // 8] >> bit % 8 & 1 for bit in compute_bloom_indexes(key, len(self._bitmap) * 8))


class LayeredStore:
    """Caches the records of `sql` in `redis`, and in memory for `window`, up to `memory_bytes`. Raises `ConfigError`.

    With `bloom_bytes`, a key that a Bloom filter of that size lacks is not looked up: SQL's primary key checks it.
    """

    def __init__(
        self,
        sql: "SqlStore",
        redis: "RedisStore | None" = None,
        *,
        window: str | float = "10m",
        memory_bytes: int = 16_000_000,
        bloom_bytes: int = 0,
    ) -> None:
        if min(memory_bytes, bloom_bytes) < 0:
            raise ConfigError("memory_bytes and bloom_bytes cannot be negative")
        self._sql, self._redis = sql, redis
        ttl_seconds = parse_duration_setting("window", window, minimum="1m")
        self._memory_cache: TTLCache[str, bytes] = TTLCache(memory_bytes, ttl_seconds, getsizeof=_estimate_entry_bytes)
        self._bloom_filter = _BloomFilter(bloom_bytes) if bloom_bytes else None
        self._lock = threading.Lock()
        self._redis_bypassed_until = 0.0

    def get_record(self, key: str) -> InboxRecord | None:
        """Return the record of `key` from the first layer that has it, and cache it in the layers before that."""
        with self._lock:
            if encoded := self._memory_cache.get(key):
                return InboxRecord.decode(encoded)
            if self._bloom_filter and key not in self._bloom_filter:
                return None
        with self._use_redis_if_available() as redis:
            if redis and (record := redis.get_record(key)):
                self._cache_in_memory(key, record)
                return record
        if record := self._sql.get_record(key):
            self._cache_records({key: record})
        return record

    @contextmanager
    def begin_transaction(self) -> Iterator[InboxTransaction]:
        """Yield a SQL transaction, then cache the records that it read or committed."""
        with self._sql.begin_transaction() as transaction:
            yield transaction
        self._cache_records(transaction.stored_records)

    def _cache_records(self, records: dict[str, InboxRecord]) -> None:
        for key, record in records.items():
            self._cache_in_memory(key, record)
        with self._use_redis_if_available() as redis:
            if redis and records:
                redis.save_records(records)

    def _cache_in_memory(self, key: str, record: InboxRecord) -> None:
        encoded = record.encode()
        with self._lock:
            if self._bloom_filter:
                self._bloom_filter.add(key)
            if _estimate_entry_bytes(encoded) <= self._memory_cache.maxsize:
                self._memory_cache[key] = encoded

    @contextmanager
    def _use_redis_if_available(self) -> Iterator["RedisStore | None"]:
        """Yield the Redis store, or None while it is bypassed. A failure in the block is logged and suppressed."""
        try:
            yield self._redis if time.monotonic() >= self._redis_bypassed_until else None
        except ReachError as error:
            self._redis_bypassed_until = time.monotonic() + REDIS_BYPASS_SECONDS
            log_warning("inbox_redis_bypassed", audit=True, code=error.code)


def _estimate_entry_bytes(encoded: bytes) -> int:
    return len(encoded) + _ENTRY_OVERHEAD_BYTES
