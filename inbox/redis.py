"""Inbox records in Redis: a lease while the handler runs, then the encrypted response."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from redis import RedisError, ResponseError

from ..core.errors import ConfigError
from ..core.observability.logs import log_warning
from ..core.security.encryption import PayloadCipher
from ..stores.redis.clients import create_sync_client
from ..stores.redis.connection import RedisUnavailable, build_redis_key
from .store import DeliveryInProgress, InboxRecord, compute_bloom_indexes, parse_duration_setting, parse_secrets_setting

# A 1 MB Bloom filter of every key ever applied. It outlives the records, so that a step whose record has expired
# is not mistaken for one that never arrived when its compensation comes late.
_HISTORY_KEY, _HISTORY_BIT_COUNT = build_redis_key("inbox", "history"), 2**23

_POLICY_CHECK_INTERVAL_SECONDS = 60.0

# Sets the TTL of each lease in KEYS that still holds the owner token ARGV[1] to ARGV[2] ms. A TTL of 0 releases it.
_SET_LEASE_TTL_SCRIPT = """
for _, lease_key in ipairs(KEYS) do
  if redis.call('GET', lease_key) == ARGV[1] then redis.call('PEXPIRE', lease_key, ARGV[2]) end
end
"""


@contextmanager
def _translate_redis_errors() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise RedisUnavailable("the inbox's Redis is unavailable; retry") from error


class RedisStore:
    """Stores records for `window` in the Redis at `url`. The first of `keys` encrypts them, and all of `keys` decrypt.

    A running handler's lease is renewed, so `lease` only limits how long a killed process holds a key.
    Raises `ConfigError`.
    """

    def __init__(
        self, url: str, keys: str | Sequence[str], *, window: str | float = "72h", lease: str | float = "10s"
    ) -> None:
        self._cipher = PayloadCipher(parse_secrets_setting("keys", keys))
        self._window_ms = int(parse_duration_setting("window", window, minimum="1m") * 1000)
        self._lease_ms = int(parse_duration_setting("lease", lease, minimum="100ms") * 1000)
        try:
            self._client = create_sync_client(url)
        except ValueError:
            raise ConfigError("url: expected a URL such as redis://127.0.0.1:6379/0") from None
        self._set_lease_ttl_script = self._client.register_script(_SET_LEASE_TTL_SCRIPT)
        self._next_policy_check_at = 0.0

    def get_record(self, key: str) -> InboxRecord | None:
        """Return the record of `key`, or None if it has none or it has expired. Raises `RedisUnavailable`."""
        with _translate_redis_errors():
            ciphertext = self._client.get(build_redis_key("inbox", "record", key))
        return None if ciphertext is None else InboxRecord.decode(self._cipher.decrypt(ciphertext))

    def save_records(self, records: dict[str, InboxRecord]) -> None:
        """Write `records` atomically, and add the applied keys to the history. Raises `RedisUnavailable`."""
        with _translate_redis_errors(), self._client.pipeline() as pipeline:
            for key, record in records.items():
                ciphertext = self._cipher.encrypt(record.encode())
                pipeline.set(build_redis_key("inbox", "record", key), ciphertext, px=self._window_ms)
                for bit in compute_bloom_indexes(key, _HISTORY_BIT_COUNT) if record.reply else ():
                    pipeline.setbit(_HISTORY_KEY, bit, 1)
            pipeline.execute()

    @contextmanager
    def begin_transaction(self) -> Iterator["_RedisTransaction"]:
        """Yield a transaction whose leases are renewed until exit. Raises `RedisUnavailable` if Redis can evict."""
        self._validate_eviction_policy()
        transaction, finished = _RedisTransaction(self), threading.Event()

        def renew_leases() -> None:
            while not finished.wait(self._lease_ms / 1000 / 3):
                transaction.set_lease_ttl(self._lease_ms)

        threading.Thread(target=renew_leases, name="inbox-lease", daemon=True).start()
        try:
            yield transaction
        finally:
            finished.set()
            transaction.set_lease_ttl(0)

    def _validate_eviction_policy(self) -> None:
        """Hosted servers evict by default, and the handler of an evicted record would run again."""
        if time.monotonic() < self._next_policy_check_at:
            return
        memory_info = {}
        with _translate_redis_errors(), suppress(ResponseError):  # an ACL may deny INFO
            memory_info = self._client.info("memory")
        if memory_info.get("maxmemory") and (policy := memory_info["maxmemory_policy"]) != "noeviction":
            log_warning("inbox_redis_evicts", policy=policy)
            raise RedisUnavailable(
                "the inbox's Redis can evict records; set maxmemory-policy noeviction, or use a LayeredStore"
            )
        self._next_policy_check_at = time.monotonic() + _POLICY_CHECK_INTERVAL_SECONDS


class _RedisTransaction:
    """An `InboxTransaction` whose locks are leases."""

    session = None

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._owner_token = secrets.token_bytes(16)
        self._lease_keys: list[str] = []

    def lock_key(self, key: str) -> InboxRecord | None:
        lease_key, client = build_redis_key("inbox", "lease", key), self._store._client
        self._lease_keys.append(lease_key)
        with _translate_redis_errors():
            is_acquired = client.set(lease_key, self._owner_token, nx=True, px=self._store._lease_ms)
            # The client retries a command whose response was lost, and the retry finds this transaction's own lease.
            if not is_acquired and client.get(lease_key) != self._owner_token:
                raise DeliveryInProgress()
        return self._store.get_record(key)

    def set_lease_ttl(self, ttl_ms: int) -> None:
        with suppress(RedisError):
            self._store._set_lease_ttl_script(list(self._lease_keys), [self._owner_token, ttl_ms])

    def may_have_expired(self, key: str) -> bool:
        bits = compute_bloom_indexes(key, _HISTORY_BIT_COUNT)
        with _translate_redis_errors():
            return all(self._store._client.getbit(_HISTORY_KEY, bit) for bit in bits)

    def commit(self, records: dict[str, InboxRecord]) -> None:
        try:
            self._store.save_records(records)
        except RedisUnavailable:
            # An unsaved record does not block its step, so the sender must retry the compensation.
            if any(record.reply is None for record in records.values()):
                raise
            # The effect has happened and cannot be rolled back. An error response would only cause a duplicate.
            log_warning("inbox_mark_lost", audit=True, keys=list(records))
