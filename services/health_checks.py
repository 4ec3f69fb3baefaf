"""Checks of the servers and the workers, for `/healthz`, the console and `agent-reach doctor`."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from cachetools import TTLCache
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.exceptions import WorkflowAlreadyStartedError

from ..core import names, search_attributes
from ..core.errors import NotFound, Unavailable
from ..core.ids import PROBE_WORKFLOW_ID
from ..stores.redis.connection import RedisConnection, RedisUnavailable
from ..stores.temporal.calls import SearchAttributesMissing, guard_temporal_call
from ..stores.temporal.namespace import count_workflows, get_retention_seconds, list_pollers
from ..stores.temporal.workarounds import query_with_retry

PROBE_TIMEOUT_SECONDS = 2.0
TEMPORAL, ATTRIBUTES, REDIS, WORKERS = "temporal", "search_attributes", "redis", "workers"
# Temporal rate-limits visibility calls, and health checks must not exhaust that limit.
_has_attributes: TTLCache[Client, bool] = TTLCache(8, 30)


@dataclass
class CheckResult:
    """The `status` of one `part` of the system, and the `fix` if it is not ok. `doctor --json` prints these fields."""

    part: str
    status: Literal["ok", "warning", "down"]
    detail: str
    fix: str = ""


async def _check_temporal(client: Client) -> CheckResult:
    try:
        await get_retention_seconds(client)
    except Unavailable as error:
        fix = "start Temporal, or correct temporal.address, temporal.namespace and temporal.tls"
        return CheckResult(TEMPORAL, "down", f"{error}; no request can be accepted", fix)
    return CheckResult(TEMPORAL, "ok", "reachable")


async def _check_attributes(client: Client) -> CheckResult:
    # Unlike listing the attributes, a query that names them needs no admin permissions on the namespace.
    conditions = [f"{name} = '{PROBE_WORKFLOW_ID}'" for name in ("WorkflowId", *search_attributes.TYPES)]
    try:
        if client not in _has_attributes:
            await count_workflows(client, " AND ".join(conditions))
            _has_attributes[client] = True
    except SearchAttributesMissing:
        fix = f"start a worker once, or add these to the namespace: {', '.join(search_attributes.TYPES)}"
        return CheckResult(ATTRIBUTES, "down", "some are missing, so no request can be accepted", fix)
    except Unavailable as error:
        return CheckResult(ATTRIBUTES, "warning", f"listing fails: {error}", "check Temporal's visibility store")
    return CheckResult(ATTRIBUTES, "ok", "registered")


async def _check_redis(redis: RedisConnection) -> CheckResult:
    try:
        async with redis.use_client() as client, asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            await client.ping()
    except RedisUnavailable:
        detail = "Redis is unavailable; requests are still accepted, but some sends wait for it"
        return CheckResult(REDIS, "down", detail, "start Redis, or correct redis.url")
    return CheckResult(REDIS, "ok", "reachable")


async def _probe_workers(client: Client, task_queue: str) -> bool:
    if not await list_pollers(client, task_queue):
        return False
    # Temporal lists a dead worker for several minutes, so require a response from one.
    probe = client.get_workflow_handle(f"{PROBE_WORKFLOW_ID}:{task_queue}")
    with suppress(NotFound):
        async with guard_temporal_call("probe"):
            return bool(await query_with_retry(probe, names.STATUS_QUERY))
    with suppress(WorkflowAlreadyStartedError):
        await client.start_workflow(names.PROBE_WORKFLOW, id=probe.id, task_queue=task_queue)
    await probe.result()
    return True


async def _check_workers(client: Client, task_queue: str) -> CheckResult:
    with suppress(Unavailable, NotFound, WorkflowQueryFailedError):
        async with guard_temporal_call("task queue", PROBE_TIMEOUT_SECONDS):
            if await _probe_workers(client, task_queue):
                return CheckResult(WORKERS, "ok", "a worker responds")
    fix = "run `agent-reach worker` with this configuration, or read its log"
    return CheckResult(WORKERS, "down", "no worker responds; accepted requests wait until one does", fix)


async def run_health_checks(client: Client, task_queue: str, redis: RedisConnection) -> list[CheckResult]:
    """Check Temporal and Redis, and if Temporal is available, the search attributes and the workers of `task_queue`."""
    temporal_result, redis_result, *dependent_results = await asyncio.gather(
        _check_temporal(client), _check_redis(redis), _check_attributes(client), _check_workers(client, task_queue)
    )
    return [temporal_result, redis_result, *(dependent_results if temporal_result.status == "ok" else [])]


def can_accept_requests(results: list[CheckResult]) -> bool:
    """Return whether the health check `results` allow accepting a request. That needs only Temporal."""
    return not any(result.status == "down" and result.part in (TEMPORAL, ATTRIBUTES) for result in results)
