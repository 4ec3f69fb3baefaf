"""The checks of `agent-reach doctor`, in addition to those in `health_checks`."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from io import BytesIO
from typing import Any

from temporalio.client import Client

from ..channels.base import Channel
from ..core import names
from ..core.config.models import MIN_KEY_LENGTH, Config
from ..core.errors import NotFound, ReachError
from ..core.ids import ARCHIVE_SCHEDULE_ID
from ..core.security.redaction import redact
from ..core.validation import HOUR_SECONDS
from ..routing.policy import Policy
from ..routing.targets import build_approver_target
from ..stores.archive.records import Archive
from ..stores.redis.connection import RedisConnection, RedisUnavailable, build_redis_key
from ..stores.temporal.calls import guard_temporal_call
from ..stores.temporal.namespace import RetentionTooShort, count_workflows, validate_retention
from .health_checks import REDIS, CheckResult, can_accept_requests, run_health_checks


async def _check_retention(client: Client) -> CheckResult:
    try:
        return CheckResult("retention", "ok", f"{await validate_retention(client) / HOUR_SECONDS:g} h")
    except RetentionTooShort as error:
        return CheckResult("retention", "down", error.problem, error.fix)


async def _check_redis_settings(redis: RedisConnection) -> list[CheckResult]:
    """Read the settings from INFO, because hosted servers often reject CONFIG."""
    try:
        async with redis.use_client() as client:
            options = {"target_nodes": client.RANDOM} if redis.is_cluster else {}
            info = await client.info(**options)
            await client.set(build_redis_key("doctor"), 1, ex=1)
    except RedisUnavailable:
        fix = "point redis.url at a primary with free memory, whose user may run INFO"
        return [CheckResult("redis_settings", "down", "Redis refuses INFO or a write", fix)]
    persistence = CheckResult("redis_persistence", "ok", "the append-only file is on")
    if not info.get("aof_enabled"):
        detail = "the append-only file is off, so a restart loses the send ledger"
        persistence = CheckResult(persistence.part, "warning", detail, "set `appendonly yes` in Redis")
    eviction = CheckResult("redis_eviction", "ok", "nothing is evicted")
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        detail = f"the policy {policy} can drop entries of the send ledger"
        eviction = CheckResult(eviction.part, "warning", detail, "set `maxmemory-policy noeviction` in Redis")
    return [persistence, eviction]


async def _check_channel(name: str, channel: Channel[Any]) -> CheckResult:
    part = f"channel {name}"
    if not channel.can("available"):
        return CheckResult(part, "ok", "not checked: this type cannot be checked without sending")
    try:
        async with asyncio.timeout(channel.settings.timeout + 1):
            detail = await channel.available()
    except (TimeoutError, ReachError) as error:
        detail = str(error) or "the check timed out"
    if detail:
        return CheckResult(part, "down", redact(detail), f"check the address and credentials under channels.{name}")
    return CheckResult(part, "ok", "reachable")


def _check_people(policy: Policy) -> Iterator[CheckResult]:
    config = policy.config
    if config.escalation.channel:
        yield CheckResult("escalation", "ok", f"operators are notified on {config.escalation.channel}")
    else:
        detail = "no operator is notified when a request is dead, unknown or stuck"
        yield CheckResult("escalation", "warning", detail, "set escalation.channel")
    if not config.operators:
        detail = "there is none, so nobody can replay a request or sign in"
        yield CheckResult("operators", "warning", detail, "give a person an operator_key")
    for name, person in config.people.items():
        if person.operator_key and len(person.operator_key) < MIN_KEY_LENGTH:
            fix = f"set people.{name}.operator_key to the output of `openssl rand -base64 32`"
            yield CheckResult(f"operator {name}", "warning", "the key is short enough to guess", fix)
    for name in dict.fromkeys(person for agent in config.agents for person in config.get_approvers(agent)):
        target = build_approver_target(policy, name, config.default_channel, "")
        if target.error:
            fix = f"add one under people.{name}.addresses"
            yield CheckResult(f"approver {name}", "warning", f"{name} has no private address for a link", fix)
        else:
            yield CheckResult(f"approver {name}", "ok", f"can be asked on {target.channel}")


async def _check_archive(client: Client, config: Config) -> CheckResult:
    if not (settings := config.archive):
        detail = "there is none, so requests and their keys are forgotten when retention ends"
        return CheckResult("archive", "warning", detail, "add `archive: {folder: PATH}`")
    try:
        await asyncio.to_thread(Archive(config).storage.write, "checked/doctor", BytesIO())
    except ReachError as error:
        return CheckResult("archive", "down", str(error), "correct the destination or its permissions under archive")
    schedule = None
    with suppress(NotFound):
        async with guard_temporal_call("schedule"):
            schedule = await client.get_schedule_handle(ARCHIVE_SCHEDULE_ID).describe()
    if not schedule:
        return CheckResult("archive", "down", "it has no schedule", "restart a worker with this configuration")
    if schedule.schedule.state.paused:
        return CheckResult("archive", "down", "its schedule is paused", f"unpause {schedule.id} in the Temporal UI")
    since = datetime.fromtimestamp(time.time() - max(2 * settings.every, HOUR_SECONDS), UTC)
    runs_query = f"WorkflowType = '{names.ARCHIVE_WORKFLOW}' AND CloseTime > '{since.isoformat()}'"
    if await count_workflows(client, f"{runs_query} AND ExecutionStatus = 'Completed'"):
        return CheckResult("archive", "ok", "is writable, and ran recently")
    if schedule.info.created_at > since and not await count_workflows(client, runs_query):
        return CheckResult("archive", "ok", "is writable; its first run has not ended yet")
    fix = "look for archive_failed in the workers' logs, or try `agent-reach archive run`"
    return CheckResult("archive", "down", f"no run has succeeded since {since:%Y-%m-%d %H:%M} UTC", fix)


async def run_diagnostics(policy: Policy, client: Client, redis: RedisConnection) -> list[CheckResult]:
    """Check the servers, the archive, and the channels and people of `policy`. No message is sent."""
    results = await run_health_checks(client, policy.config.temporal.task_queue, redis)
    if any(result.part == REDIS and result.status == "ok" for result in results):
        results += await _check_redis_settings(redis)
    if can_accept_requests(results):
        results += [await _check_retention(client), await _check_archive(client, policy.config)]
    results += await asyncio.gather(*(_check_channel(name, channel) for name, channel in policy.channels.items()))
    return [*results, *_check_people(policy)]
