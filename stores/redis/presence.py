"""Which users have a browser connected. Each connection has a lease, which expires if its gateway dies."""

from dataclasses import dataclass

from ...core.ids import compute_hash
from .connection import LuaScript, RedisConnection, build_redis_key

# A sorted set holds a user's connection IDs, scored by expiry in milliseconds on Redis's clock.
_LUA_NOW = "local time = redis.call('TIME') local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"
_RENEW_LEASE = LuaScript(
    f"""{_LUA_NOW}
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""
)
_COUNT_LEASES = LuaScript(_LUA_NOW + "return redis.call('ZCOUNT', KEYS[1], now + 1, '+inf')")


def _build_key(user: str, agent_id: str | None) -> str:
    return build_redis_key(f"presence:{compute_hash(user)}", compute_hash(agent_id, 16))


@dataclass
class Presence:
    """While Redis is unavailable, no user is online, and no method raises."""

    redis: RedisConnection
    lease_seconds: float = 45.0

    async def is_online(self, user: str, agent_id: str | None = None) -> bool:
        """Return whether `user` has a connection. With `agent_id`, only that agent's threads count."""
        return bool(await self.redis.try_script(_COUNT_LEASES, [_build_key(user, agent_id)]))

    async def renew_lease(self, user: str, agent_id: str, connection_id: str) -> None:
        """Count the connection of `user` to a thread of `agent_id` as open for another `lease_seconds`."""
        for scope in (agent_id, None):
            await self.redis.try_script(
                _RENEW_LEASE, [_build_key(user, scope)], connection_id, int(self.lease_seconds * 1000)
            )

    async def release_lease(self, user: str, agent_id: str, connection_id: str) -> None:
        """Count the connection `connection_id` as closed."""
        for scope in (agent_id, None):
            await self.redis.try_command("ZREM", _build_key(user, scope), connection_id)
