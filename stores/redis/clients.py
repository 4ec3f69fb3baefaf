"""Creates redis-py clients, and overrides the defaults of version 4.6 that are unsafe here."""

from typing import Any

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError, ReadOnlyError, ResponseError

TIMEOUT_SECONDS = 2.0
# These are retried once, on a new connection: a restart breaks the pooled ones, and after a failover they lead to a
# replica. The first try may have run, so every command and script must be idempotent.
_RECONNECT_ERRORS = (ConnectionError, ReadOnlyError)


def _build_options(url: str, timeout: float) -> dict[str, Any]:
    options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry_on_error": [*_RECONNECT_ERRORS]}
    if url.startswith("rediss://"):
        # Otherwise a certificate for any host would be accepted, if a public CA has signed it.
        options["ssl_check_hostname"] = True
    return options


def create_sync_client(url: str, timeout: float = TIMEOUT_SECONDS) -> Any:
    """Return a blocking client for `url`, whose socket operations time out after `timeout` seconds."""
    retry = redis.retry.Retry(NoBackoff(), 1, _RECONNECT_ERRORS)
    return redis.Redis.from_url(url, retry=retry, **_build_options(url, timeout))


class _FailoverAwareRedis(redis.asyncio.Redis):  # type: ignore[type-arg]
    async def parse_response(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().parse_response(*args, **options)
        except ResponseError as error:
            # Redis 6 wraps a script's errors in one of its own.
            if "-READONLY" in str(error):
                raise ReadOnlyError(str(error)) from None
            raise


class _PersistentNodes(dict[str, Any]):
    """redis-py drops each startup node that fails, and once all have failed, never finds the cluster again."""

    def pop(self, name: str, default: Any = None) -> Any:
        """Move the node to the end instead of removing it."""
        if node := super().pop(name, default):
            self[name] = node
        return node

    def values(self) -> Any:
        # A copy, because a node can fail while another task iterates.
        return list(super().values())


def create_async_client(url: str, cluster: bool) -> Any:
    """Return an asyncio client for the server at `url`, or with `cluster`, for the cluster that it belongs to."""
    options = _build_options(url, TIMEOUT_SECONDS)
    if not cluster:
        retry = redis.asyncio.retry.Retry(NoBackoff(), 1, _RECONNECT_ERRORS)
        return _FailoverAwareRedis.from_url(url, retry=retry, **options)
    client: Any = redis.asyncio.RedisCluster.from_url(url, cluster_error_retry_attempts=1, **options)
    client.nodes_manager.startup_nodes = _PersistentNodes(client.nodes_manager.startup_nodes)
    return client
