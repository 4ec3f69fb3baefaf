"""Acquires and releases a channel's permits for a batch, several in one call. A batch never joins the wait queue.

Chunks have their own queue. The first few share the permits evenly, and the next few wait. Further chunks are
rejected, because a waiting activity costs memory and heartbeats, while a waiting workflow costs nothing.
"""

import time
import uuid
from collections.abc import Sequence

from ...core.attempts import DeliveryRef
from ...core.channel_settings import ChannelSettings
from ...core.validation import MINUTE_SECONDS
from .connection import LuaScript, RedisConnection, build_redis_key
from .limiter import LimitScope, build_permit_id, compute_rank
from .limiter_scripts import LUA_PRELUDE

# A small chunk ranks as if it had arrived earlier, so that a small batch does not wait for a long stream.
SMALL_CHUNK_ITEM_COUNT, SMALL_CHUNK_BONUS_SECONDS = 100, MINUTE_SECONDS

# KEYS: the scope's four; the chunks by rank; and the chunks by the time of their last call. ARGV[1]: the limits.
# An eighth of the permits stays free, so that a single request need not wait for a batch.
_LUA_CHUNKS = f"""{LUA_PRELUDE}
local scope, chunks_by_rank, chunks_by_time, CHUNK_TTL_MS = load_scope(1, ARGV[1]), KEYS[5], KEYS[6], 2000
scope.cap = scope.cap - math.floor(scope.cap / 8)
local max_active_chunks = math.max(8, math.floor(scope.cap / 8))
local function remove_chunk(chunk_id)
  redis.call('ZREM', chunks_by_rank, chunk_id)
  redis.call('ZREM', chunks_by_time, chunk_id)
end
for _, chunk_id in ipairs(redis.call('ZRANGEBYSCORE', chunks_by_time, 0, now - CHUNK_TTL_MS)) do
  remove_chunk(chunk_id)
end
"""

_IS_SATURATED = LuaScript(_LUA_CHUNKS + "return redis.call('ZCARD', chunks_by_rank) >= 1.5 * max_active_chunks")

# ARGV[2] onwards: the permits' rank, the chunk's ID and rank, the number of permits that it keeps and that it releases,
# the IDs of the released ones, and those of the requested ones.
# Returns how many are granted, and the chunk's share of the permits, or -1 if the chunk is rejected.
_EXCHANGE_PERMITS = LuaScript(
    _LUA_CHUNKS
    + """
local rank, chunk_id, held_count, first_requested = tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[5]), 7 + ARGV[6]
for i = 7, first_requested - 1 do
  redis.call('ZREM', scope.active, ARGV[i])
  redis.call('ZREM', scope.awaiting_token, ARGV[i])
end
if first_requested > #ARGV then
  remove_chunk(chunk_id)
  return {0, 0}
end
for key, score in pairs({[chunks_by_rank] = ARGV[4], [chunks_by_time] = now}) do
  redis.call('ZADD', key, score, chunk_id)
  redis.call('PEXPIRE', key, CHUNK_TTL_MS)
end
local ahead_count = redis.call('ZRANK', chunks_by_rank, chunk_id)
if ahead_count >= max_active_chunks then return {0, ahead_count >= 3 * max_active_chunks and -1 or 0} end
local share = math.ceil(scope.cap / math.min(redis.call('ZCARD', chunks_by_rank), max_active_chunks))
local head = redis.call('ZRANGE', scope.queue, 0, 0, 'WITHSCORES')
if head[1] and tonumber(head[2]) <= rank then return {0, share} end
for i = first_requested, #ARGV do
  if held_count + i - first_requested >= share or not has_capacity(scope) then return {i - first_requested, share} end
  grant_permit(scope, ARGV[i], scope.lease)
end
return {#ARGV - first_requested + 1, share}
"""
)


class BulkLimiter:
    """The permits of one chunk on `channel`. Every coroutine raises `RedisUnavailable`."""

    def __init__(self, redis: RedisConnection, channel: str, settings: ChannelSettings) -> None:
        self._redis = redis
        chunk_keys = [build_redis_key(f"channel:{channel}", "chunks", suffix) for suffix in ("rank", "time")]
        self._keys, self._limits = [*LimitScope(channel).keys, *chunk_keys], LimitScope(channel).encode_limits(settings)
        self._chunk_id, self._chunk_rank = uuid.uuid4().hex, 0.0
        self._waiting_since = time.time()
        self.permit_share = settings.concurrency  # how many permits the chunk may hold, as of the last exchange

    @property
    def is_rejected(self) -> bool:
        """Whether the last exchange found too many chunks ahead of this one."""
        return self.permit_share < 0

    async def is_saturated(self) -> bool:
        """Return whether the channel still has so many chunks that a rejected one should not retry yet."""
        return bool(await self._redis.run_script(_IS_SATURATED, self._keys, self._limits))

    def set_rank(self, first_item: DeliveryRef, item_count: int) -> None:
        """Rank the chunk by the priority of its `first_item`, its waiting time and its `item_count`."""
        bonus_seconds = SMALL_CHUNK_BONUS_SECONDS if item_count <= SMALL_CHUNK_ITEM_COUNT else 0
        self._chunk_rank = compute_rank(first_item, self._waiting_since - bonus_seconds)

    async def exchange_permits(
        self, held_count: int, released: Sequence[DeliveryRef], requested: Sequence[DeliveryRef]
    ) -> int:
        """Release the permits of `released`, keep `held_count`, and return how many of `requested` get one, in order.

        If `requested` is empty, the chunk leaves the chunks' queue.
        """
        rank = compute_rank(requested[0], self._waiting_since) if requested else 0
        args = self._limits, rank, self._chunk_id, self._chunk_rank, held_count, len(released)
        ids = map(build_permit_id, (*released, *requested))
        granted_count, self.permit_share = await self._redis.run_script(_EXCHANGE_PERMITS, self._keys, *args, *ids)
        if granted_count:
            self._waiting_since = time.time()
        return int(granted_count)
