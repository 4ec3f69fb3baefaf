"""After Redis has lost data, restores the ledger's records of the items that an agent's batches have sent.

Temporal has each batch's items and their states. Without their records, a rerun of a batch would send them again.
"""

import asyncio
import random
import time

from ..core.batch import ItemGroup, can_send_without_workflow
from ..core.errors import NotFound, ReachError
from ..core.ids import derive_delivery_id
from ..core.observability.logs import log_event, log_exception, log_warning
from ..core.security.encryption import UnreadableRecord
from ..core.status import Status
from ..core.validation import MINUTE_SECONDS
from ..stores.redis.connection import LuaScript, RedisConnection, build_redis_key
from ..stores.redis.ledger import RETENTION_SECONDS, Ledger
from .live_config import LiveConfig
from .request_services import RequestServices

POLL_INTERVAL_SECONDS = 2.0
# A Redis that keeps evicting has a new epoch at every poll, so rebuilding gets only a share of the time.
COOLDOWN_FACTOR = 4
MAX_CLOCK_SKEW_SECONDS = 60.0
ITEMS_PER_CALL = 500
_ALL_BATCHES_FIELD = "all"

# One hash for each agent records which batches are restored. It is reset when the epoch, ARGV[1], changes.
# Returns when the epoch was first seen, and whether the field ARGV[3] is marked as done.
_GET_PROGRESS = LuaScript(
    """
if redis.call('HGET', KEYS[1], 'epoch') ~= ARGV[1] then
  redis.call('DEL', KEYS[1])
  redis.call('HSET', KEYS[1], 'epoch', ARGV[1], 'since', ARGV[2])
end
return redis.call('HMGET', KEYS[1], 'since', ARGV[3])
"""
)
_MARK_DONE = LuaScript(
    "if redis.call('HGET', KEYS[1], 'epoch') == ARGV[1] then redis.call('HSET', KEYS[1], ARGV[2], 1) end"
)


class LedgerRebuilder:
    """Create one for each process, so that its locks keep concurrent callers from repeating the work."""

    def __init__(self, redis: RedisConnection, ledger: Ledger, requests: RequestServices) -> None:
        self._redis = redis
        self._ledger = ledger
        self._requests = requests
        self._locks: dict[str, asyncio.Lock] = {}  # by agent ID

    async def watch_epoch(self, live_config: LiveConfig) -> None:
        """Until cancelled, rebuild the ledger for every agent whenever its epoch changes.

        Reading the epoch also starts a new one, and the sooner that happens, the sooner the ledger gives proof again.
        """
        rebuilt_epoch = ""
        while True:
            cooldown_seconds = 0.0
            try:
                if (epoch := await self._ledger.get_epoch()) != rebuilt_epoch:
                    started_at = time.monotonic()
                    for agent_id in [*live_config.config.agents]:
                        await self.ensure_rebuilt(agent_id, epoch)
                    rebuilt_epoch, cooldown_seconds = epoch, COOLDOWN_FACTOR * (time.monotonic() - started_at)
            except ReachError:
                pass  # a server is unavailable
            except Exception:
                log_exception("ledger_rebuild_failed")
                cooldown_seconds = MINUTE_SECONDS
            await asyncio.sleep(POLL_INTERVAL_SECONDS + cooldown_seconds)

    async def ensure_rebuilt(self, agent_id: str, epoch: str, calling_batch_key: str | None = None) -> None:
        """Restore the recent batches of `agent_id`, except `calling_batch_key`, for `epoch`. Raises `Unavailable`.

        Once all are restored, this is a single call to Redis.
        """
        redis_keys = [build_redis_key(f"rebuild:{agent_id}")]

        async def get_progress(field: str) -> tuple[float, bool]:
            since, is_done = await self._redis.run_script(_GET_PROGRESS, redis_keys, epoch, time.time(), field)
            return float(since), bool(is_done)

        async with self._locks.setdefault(agent_id, asyncio.Lock()):
            since, is_done = await get_progress(_ALL_BATCHES_FIELD)
            if is_done:
                return
            started_before = since + MAX_CLOCK_SKEW_SECONDS
            batch_keys = await self._requests.batches.list_recent_keys(agent_id, RETENTION_SECONDS, started_before)
            random.shuffle(batch_keys)  # so that several workers share the work
            remaining_keys = set(batch_keys)
            for key in (key for key in batch_keys if key != calling_batch_key):
                if (await get_progress(f"batch {key}"))[1] or await self._restore_batch(agent_id, key):
                    await self._redis.run_script(_MARK_DONE, redis_keys, epoch, f"batch {key}")
                    remaining_keys.remove(key)
            if not remaining_keys:
                await self._redis.run_script(_MARK_DONE, redis_keys, epoch, _ALL_BATCHES_FIELD)

    async def _restore_batch(self, agent_id: str, key: str) -> bool:
        """Restore the records of the batch `key`. Return False if it may have sent items that it cannot report yet."""
        try:
            record = await self._requests.queries.get_workflow_record(key, agent_id)
            items = await self._requests.items.get_batch_items(key)
            groups = await self._requests.batches.get_item_groups(record)
        except NotFound:
            return True
        except UnreadableRecord as error:
            log_warning("ledger_rebuild_skipped", key=key, error=error.code)
            return True
        if groups is None:  # it was terminated, so any item that qualifies for bulk sending may have been sent
            indexes = [index for index in range(len(items.batch.messages)) if can_send_without_workflow(items[index])]
            workflows = await self._requests.batches.find_item_workflows(agent_id, [*map(items.get_key, indexes)])
            groups = [ItemGroup(Status.UNKNOWN, [index for index in indexes if items.get_key(index) not in workflows])]
        at, count = record.closed_at or time.time(), 0
        for group in groups:
            if group.has_workflow or group.status not in (Status.DELIVERED, Status.UNKNOWN):
                continue
            for start in range(0, len(group.items), ITEMS_PER_CALL):
                chunk = group.items[start : start + ITEMS_PER_CALL]
                refs = {derive_delivery_id(agent_id, items.get_key(index)): f"{index} {key}" for index in chunk}
                count += await self._ledger.restore_items(refs, group.channel, group.status is Status.DELIVERED, at)
        if count:
            log_event("ledger_rebuilt", key=key, agent=agent_id, items=count)
        return all(group.has_workflow or group.closed for group in groups)
