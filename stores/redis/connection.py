"""The Redis connection. Redis can lose everything that it stores, so every caller handles `RedisUnavailable`."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import Any

from redis.connection import HiredisRespSerializer  # type: ignore[attr-defined]
from redis.exceptions import NoScriptError, RedisClusterException, RedisError

from ...core.config.models import RedisConfig
from ...core.errors import Unavailable
from ...core.observability.logs import log_warning
from ...core.security.encryption import PayloadCipher
from .clients import create_async_client

# After a failure, calls fail immediately for this long, so that an unresponsive Redis does not slow every send.
FAIL_FAST_SECONDS = 1.0
MAX_BATCH_SIZE = 200

# `get_boot_id` changes with every restart and failover, either of which can lose the latest writes.
# `run_id` alone would miss a server that was temporarily a replica, and is the primary again.
LUA_BOOT_ID = """
local function read_info(section, field)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and string.match(text, '\\n' .. field .. ':(%x+)') or ''
end
local function get_boot_id() return read_info('server', 'run_id') .. read_info('replication', 'master_replid') end
"""

_LUA_FOR_EACH_KEY = """
local results, arg_count = {}, #ARGV / #KEYS
for i, key in ipairs(KEYS) do
  results[i] = run_for_key({key}, {unpack(ARGV, (i - 1) * arg_count + 1, i * arg_count)}) or false
end
return results
"""

RedisArg = str | bytes | float
ScriptCall = tuple[str, tuple[RedisArg, ...]]  # the key and the arguments for a single-key script


class RedisUnavailable(Unavailable):
    """A call to Redis failed. The command may or may not have run."""


class LuaScript:
    """The Lua `source` of a script, and the SHA-1 under which Redis caches it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode()).hexdigest()

    @cached_property
    def multi_key_script(self) -> "LuaScript":
        """A script that runs this single-key script for each of its keys, with an equal slice of the arguments."""
        return LuaScript(f"local function run_for_key(KEYS, ARGV)\n{self.source}\nend\n{_LUA_FOR_EACH_KEY}")


def build_redis_key(hash_tag: str, *parts: str) -> str:
    """Return the key for `parts`. Keys with one `hash_tag` share a Redis Cluster node. `v1` is the data format."""
    return ":".join((f"reach:v1:{{{hash_tag}}}", *parts))


class _HiredisPackerMixin:
    """redis-py's asyncio client serializes commands in Python, which is slow for the many arguments of a batch."""

    pack_command = HiredisRespSerializer().pack


class RedisConnection:
    """A client for the server or cluster in `config`. `cipher` encrypts the values that are confidential."""

    def __init__(self, config: RedisConfig, cipher: PayloadCipher) -> None:
        self._client = create_async_client(config.url.get_secret_value(), config.cluster)
        if not config.cluster:
            pool = self._client.connection_pool
            pool.connection_class = type("Connection", (_HiredisPackerMixin, pool.connection_class), {})
        self.cipher = cipher
        self._fail_fast_until = 0.0
        self.is_cluster = config.cluster

    @asynccontextmanager
    async def use_client(self) -> AsyncIterator[Any]:
        """Yield the redis-py client, and raise any Redis or network error in the block as `RedisUnavailable`."""
        if time.monotonic() < self._fail_fast_until:
            raise RedisUnavailable("Redis is unavailable")
        try:
            yield self._client
        except (RedisError, RedisClusterException, OSError) as error:
            if time.monotonic() >= self._fail_fast_until:
                log_warning("redis_down", error=str(error))
            self._fail_fast_until = time.monotonic() + FAIL_FAST_SECONDS
            raise RedisUnavailable("Redis is unavailable") from error

    async def run_command(self, name: str, *args: RedisArg) -> Any:
        """Return the result of the command `name` with `args`. Raises `RedisUnavailable`."""
        async with self.use_client() as client:
            return await client.execute_command(name, *args)

    async def try_command(self, name: str, *args: RedisArg) -> Any:
        """Like `run_command`, but return None if Redis is unavailable."""
        with suppress(RedisUnavailable):
            return await self.run_command(name, *args)

    async def run_script(self, script: LuaScript, keys: Sequence[str], *args: RedisArg) -> Any:
        """Return the result of `script` for `keys` and `args`. Raises `RedisUnavailable`."""
        async with self.use_client() as client:
            try:
                return await client.evalsha(script.sha, len(keys), *keys, *args)
            except NoScriptError:
                return await client.eval(script.source, len(keys), *keys, *args)

    async def try_script(self, script: LuaScript, keys: Sequence[str], *args: RedisArg) -> Any:
        """Like `run_script`, but return None if Redis is unavailable."""
        with suppress(RedisUnavailable):
            return await self.run_script(script, keys, *args)

    async def run_script_per_key(self, script: LuaScript, calls: Sequence[ScriptCall]) -> list[Any]:
        """Return the single-key `script`'s result for each of `calls`. Outside a cluster, this is one round trip."""
        if self.is_cluster or len(calls) < 2:
            return list(await asyncio.gather(*(self.run_script(script, [key], *args) for key, args in calls)))
        all_args = [arg for _, args in calls for arg in args]
        return list(await self.run_script(script.multi_key_script, [key for key, _ in calls], *all_args))

    def encrypt_json(self, value: Any) -> bytes:
        """Return `value` as encrypted JSON. Store anything that contains a payload, an address or a token this way."""
        return self.cipher.encrypt(json.dumps(value, ensure_ascii=False).encode())

    def decrypt_json(self, record: bytes) -> Any:
        """Return the value in a `record` from `encrypt_json`. Raises `UnreadableRecord`."""
        return json.loads(self.cipher.decrypt(record))

    async def close(self) -> None:
        """Close the client's connections."""
        await self._client.close()


class ScriptBatcher:
    """Runs calls of the single-key `script` in order. The calls made during one round trip share the next one."""

    def __init__(self, redis: RedisConnection, script: LuaScript) -> None:
        self._redis = redis
        self._script = script
        self._calls: list[ScriptCall] = []
        self._waiters: list[tuple[int, asyncio.Future[Any]]] = []  # each with the index of its result
        self._flush_task: asyncio.Task[None] | None = None

    def enqueue_call(self, key: str, *args: RedisArg) -> None:
        """Queue a call for `key` with `args`, and discard its result or error."""
        self._calls.append((key, args))
        self._flush_task = self._flush_task or asyncio.create_task(self._flush_batches())

    def submit_call(self, key: str, *args: RedisArg) -> asyncio.Future[Any]:
        """Queue a call for `key` with `args`, and return a future for its result or `RedisUnavailable`."""
        self.enqueue_call(key, *args)
        return self._add_waiter(len(self._calls) - 1)

    async def flush(self) -> None:
        """Wait until every queued call has succeeded or failed."""
        if self._flush_task:
            with suppress(RedisUnavailable):
                await self._add_waiter(-1)  # the extra result at the end of the next batch

    def _add_waiter(self, index: int) -> asyncio.Future[Any]:
        self._waiters.append((index, future := asyncio.get_running_loop().create_future()))
        return future

    async def _flush_batches(self) -> None:
        while self._calls or self._waiters:
            # One round trip costs about 10 script calls. Yield to the event loop until no call is added, or the
            # batch reaches MAX_BATCH_SIZE.
            batch_size = 0
            while batch_size < len(self._calls) < MAX_BATCH_SIZE:
                batch_size = len(self._calls)
                await asyncio.sleep(0)
            calls, waiters, self._calls, self._waiters = self._calls, self._waiters, [], []
            try:
                results = [*await self._redis.run_script_per_key(self._script, calls), None]
            except Exception as error:
                results = [error] * (len(calls) + 1)
            for index, future in waiters:
                if not future.done():
                    result = results[index]
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
        self._flush_task = None
