"""The activities of batches. They read the items from the batch's history, so that no input repeats them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from temporalio import activity

from ..core import names
from ..core.batch import BatchItems, Chunk, ChunkResult, FollowItemsInput, ItemGroup, group_items
from ..core.concurrency import run_concurrently
from ..core.errors import NotFound
from ..core.status import Status
from ..services.live_config import LiveConfig
from ..services.request_services import RequestServices
from ..stores.redis.bulk_limiter import BulkLimiter
from ..stores.redis.connection import RedisConnection, RedisUnavailable
from ..stores.redis.ledger import Ledger
from ..stores.temporal.calls import signal_request
from .delivery.batch_chunk import ChunkRun

T = TypeVar("T")

# Each heartbeat is a write to Temporal's database. It is also how an activity learns of its cancellation.
HEARTBEAT_INTERVAL_SECONDS = 1.0
# Up to this many items that the visibility index does not show yet are described individually.
MAX_INDIVIDUAL_LOOKUPS = 50


async def run_with_heartbeat(awaitable: Awaitable[T]) -> T:
    """Return the result of `awaitable`, and heartbeat meanwhile.

    A cancellation does not interrupt it, which would leave attempts unknown. It must poll `activity.is_cancelled`.
    """
    task = asyncio.ensure_future(awaitable)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task], timeout=HEARTBEAT_INTERVAL_SECONDS)
        if not task.done():
            activity.heartbeat()
    return task.result()


@dataclass
class BatchActivities:
    """The activities `send_chunk` and `follow_items`."""

    live_config: LiveConfig
    redis: RedisConnection
    ledger: Ledger
    requests: RequestServices
    create_chunk_run: Callable[[Chunk, BatchItems], ChunkRun]

    @activity.defn(name=names.SEND_CHUNK)
    async def send_chunk(self, chunk: Chunk) -> ChunkResult:
        """Send the items of `chunk`. With none, return the ledger's epoch and whether the channel is saturated."""
        if not chunk.items:
            return await self._read_epoch_and_saturation(chunk.saturated_channel)
        items = await run_with_heartbeat(self.requests.items.get_batch_items(activity.info().workflow_id))
        return await run_with_heartbeat(self.create_chunk_run(chunk, items).run())

    @activity.defn(name=names.FOLLOW_ITEMS)
    async def follow_items(self, follow_input: FollowItemsInput) -> list[ItemGroup]:
        """Return the states of the items that have their own workflows, after cancelling them if asked to."""
        return await run_with_heartbeat(self._collect_item_states(follow_input))

    async def _read_epoch_and_saturation(self, channel_name: str | None) -> ChunkResult:
        channel = self.live_config.channels.get(channel_name or "")
        with suppress(RedisUnavailable):
            is_saturated = channel and await BulkLimiter(self.redis, channel.name, channel.settings).is_saturated()
            return ChunkResult(
                epoch=await self.ledger.get_epoch(), saturated_channel=channel_name if is_saturated else None
            )
        return ChunkResult()

    async def _collect_item_states(self, follow_input: FollowItemsInput) -> list[ItemGroup]:
        requests, batch_key = self.requests, activity.info().workflow_id
        items = await requests.items.get_batch_items(batch_key)
        agent_id = items.batch.request["agent_id"]
        indexes_by_key = {items.get_key(index): index for index in follow_input.items}

        async def cancel_item(key: str) -> None:
            with suppress(NotFound):
                await signal_request(requests.client, key, names.CANCEL, f"the batch {batch_key}")

        await run_concurrently(indexes_by_key if follow_input.cancel else (), cancel_item)
        summaries = await requests.batches.find_item_workflows(agent_id, list(indexes_by_key))
        item_states = {}
        for key in [key for key in indexes_by_key if key not in summaries][:MAX_INDIVIDUAL_LOOKUPS]:
            try:
                summaries[key] = (await requests.queries.get_workflow_record(key, agent_id)).summary
            except NotFound:
                item_states[indexes_by_key[key]] = ItemGroup(Status.DROPPED, [], detail="its workflow was deleted")
        for key, summary in summaries.items():
            state = ItemGroup(summary.status, [], summary.channel, has_workflow=True, closed=summary.closed)
            item_states[indexes_by_key[key]] = state
        return group_items(item_states)
