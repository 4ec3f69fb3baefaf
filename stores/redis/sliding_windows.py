"""Sliding-window rate limits, shared through Redis. While that is unavailable, each process counts locally."""

import uuid
from collections.abc import Sequence

from cachetools import LRUCache

from ...core.fields import Rate
from ...core.ids import compute_hash
from ...core.validation import MINUTE_SECONDS
from .connection import LuaScript, RedisConnection, RedisUnavailable, build_redis_key

# Entries are kept this much longer than their window, for requests that a worker starts late.
MAX_BACKLOG_SECONDS = 10 * MINUTE_SECONDS
_MAX_SEEN_NAMES = 100_000

# Entries arrive out of order, so every window that contains the new one must have capacity, not only the latest.
# ARGV[5] onwards: the count and the period of each rate. Times are in milliseconds.
# Returns the number, from 1, of the rate that is exhausted, or 0.
_CONSUME = LuaScript(
    """
local key, member, at, cost, ttl = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
if redis.call('ZSCORE', key, member .. 1) then return 0 end
redis.call('ZREMRANGEBYSCORE', key, 0, at - ttl)
for index = 5, #ARGV, 2 do
  local max_count, period = ARGV[index] - cost, tonumber(ARGV[index + 1])
  local function is_full(end_at) return redis.call('ZCOUNT', key, end_at - period + 1, end_at) > max_count end
  if is_full(at) then return (index - 3) / 2 end
  if redis.call('ZCOUNT', key, at - period + 1, at + period - 1) > max_count then
    local later_entries = redis.call('ZRANGEBYSCORE', key, at + 1, at + period - 1, 'WITHSCORES')
    for score_index = 2, #later_entries, 2 do
      if is_full(tonumber(later_entries[score_index])) then return (index - 3) / 2 end
    end
  end
end
for unit = 1, cost do redis.call('ZADD', key, at, member .. unit) end
redis.call('PEXPIRE', key, ttl)
return 0
"""
)


class SlidingWindows:
    """Named windows. Each method returns the rate that rejects the entry, or None if the entry is counted."""

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        # By window name and member: the time and the cost.
        self._local_windows: LRUCache[str, dict[str, tuple[float, int]]] = LRUCache(10_000)
        self._seen_name_hashes: dict[int, None] = {}

    async def consume(self, name: str, rates: Sequence[Rate], member: str, at: float, cost: int = 1) -> Rate | None:
        """Count `cost` against `rates` in the window `name` at the time `at`, once for each `member`."""
        ttl_ms = int(1000 * (max(rate.period_seconds for rate in rates) + MAX_BACKLOG_SECONDS))
        limits = [number for rate in rates for number in (rate.count, int(rate.period_seconds * 1000))]
        key = build_redis_key(f"window:{compute_hash(name)}")
        args = compute_hash(member, 20), int(at * 1000), cost, ttl_ms
        try:
            rate_number = await self._redis.run_script(_CONSUME, [key], *args, *limits)
        except RedisUnavailable:
            return self._consume_locally(name, rates, member, at, cost)
        return rates[rate_number - 1] if rate_number else None

    async def consume_repeat(self, name: str, rates: Sequence[Rate], at: float) -> Rate | None:
        """Count one use of `name` against `rates`. Its first use in this process is not counted, and does no I/O."""
        if rates and hash(name) in self._seen_name_hashes:
            return await self.consume(name, rates, uuid.uuid4().hex, at)
        if len(self._seen_name_hashes) >= _MAX_SEEN_NAMES:
            self._seen_name_hashes.clear()
        self._seen_name_hashes[hash(name)] = None
        return None

    def _consume_locally(self, name: str, rates: Sequence[Rate], member: str, at: float, cost: int) -> Rate | None:
        since = at - max(rate.period_seconds for rate in rates)
        entries = {key: entry for key, entry in self._local_windows.get(name, {}).items() if entry[0] > since}
        self._local_windows[name] = entries
        if member not in entries:
            for rate in rates:
                if (
                    cost + sum(units for when, units in entries.values() if abs(when - at) < rate.period_seconds)
                    > rate.count
                ):
                    return rate
            entries[member] = at, cost
        return None
