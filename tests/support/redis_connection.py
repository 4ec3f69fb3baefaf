"""A `RedisConnection` to a test's Redis server."""

import asyncio
from contextlib import asynccontextmanager

from agent_reach.core.config.models import RedisConfig
from agent_reach.core.security.encryption import PayloadCipher
from agent_reach.stores.redis.connection import RedisConnection


@asynccontextmanager
async def open_redis(url, cluster=False):
    connection = RedisConnection(RedisConfig(url=url, cluster=cluster), PayloadCipher(["a key for tests only"]))
    try:
        yield connection
    finally:
        await connection.close()


def run_with_redis(redis_server, operation):
    """Return `await operation(connection)`, with a new connection to `redis_server`."""

    async def run_operation():
        async with open_redis(redis_server.url) as connection:
            return await operation(connection)

    return asyncio.run(run_operation())
