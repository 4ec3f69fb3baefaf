"""Passes a thread's send permit from one request to the next, while their first activities run.

This only saves round trips through Temporal. A request that gets no permit here waits for its thread's signal.
"""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress

from ...core.ids import compute_hash
from ...core.serialization import convert_to_type, encode_json
from ...core.threads import PermitOffer
from .clients import TIMEOUT_SECONDS
from .connection import LuaScript, RedisConnection, RedisUnavailable, build_redis_key

TTL_SECONDS = 600
# An offer is late only when Temporal is overloaded, and falling back to the thread's signal would add to the load.
OFFER_TIMEOUT_SECONDS, COMPLETION_TIMEOUT_SECONDS = 5.0, 3.0
MAX_BLOCKED_CONNECTIONS = 128
_DELIVERED = b"delivered"
_OFFER_SUFFIX, _COMPLETION_SUFFIX = "offer", "baton"  # of the keys for one run

_PUBLISH = LuaScript(f"redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], {TTL_SECONDS})")


def _build_in_use_key(agent_id: str, thread_id: str, channel: str) -> str:
    return build_redis_key(compute_hash([agent_id, thread_id, channel]), "in-use")


class PermitRelay:
    """No method raises if Redis is unavailable: a write is dropped, and a read returns False."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._connection_limit = asyncio.Semaphore(MAX_BLOCKED_CONNECTIONS)

    async def publish_offers(self, offers: Sequence[PermitOffer]) -> None:
        """Make each of a thread's `offers` available to `wait_for_permit` for its run."""
        calls = [(build_redis_key(offer.run_id, _OFFER_SUFFIX), (encode_json(offer),)) for offer in offers]
        with suppress(RedisUnavailable):
            await self._redis.run_script_per_key(_PUBLISH, calls)

    async def wait_for_permit(self, run_id: str, channel: str) -> bool:
        """Return whether, within the timeouts, no request is left ahead of the run `run_id` on `channel`."""
        if not (raw_offer := await self._wait_for_value(run_id, _OFFER_SUFFIX, OFFER_TIMEOUT_SECONDS)):
            return False
        offer = convert_to_type(json.loads(raw_offer), PermitOffer)
        if offer.blocked_channels is None or channel in offer.blocked_channels:
            return False
        return (
            not offer.predecessor_run_id
            or await self._wait_for_value(offer.predecessor_run_id, _COMPLETION_SUFFIX, COMPLETION_TIMEOUT_SECONDS)
            == _DELIVERED
        )

    async def publish_completion(self, run_id: str, delivered: bool) -> None:
        """Write the completion marker for `run_id`.

        If `delivered` is True, the next request may send. Otherwise it must wait for its thread's signal.
        """
        key = build_redis_key(run_id, _COMPLETION_SUFFIX)
        await self._redis.try_script(_PUBLISH, [key], _DELIVERED if delivered else b"no")

    async def _wait_for_value(self, run_id: str, suffix: str, timeout_seconds: float) -> bytes | None:
        key, deadline = build_redis_key(run_id, suffix), time.monotonic() + timeout_seconds
        with suppress(RedisUnavailable):
            async with self._connection_limit, self._redis.use_client() as client:
                while (remaining_seconds := deadline - time.monotonic()) > 0.01:
                    # The value is pushed back, because the thread may give a later request the same predecessor.
                    if value := await client.brpoplpush(key, key, min(remaining_seconds, TIMEOUT_SECONDS / 2)):
                        return bytes(value)
        return None

    async def mark_channel_in_use(self, agent_id: str, thread_id: str, channel: str) -> bool:
        """Let callbacks on `channel` find the thread until it has indexed that channel. Return whether this worked."""
        key = _build_in_use_key(agent_id, thread_id, channel)
        return bool(await self._redis.try_command("SET", key, 1, "EX", TTL_SECONDS))

    async def is_channel_in_use(self, agent_id: str, thread_id: str, channel: str) -> bool:
        """Return whether `mark_channel_in_use` was called for these arguments within `TTL_SECONDS`."""
        return bool(await self._redis.try_command("EXISTS", _build_in_use_key(agent_id, thread_id, channel)))
