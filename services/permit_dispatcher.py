"""Signals the requests in the channels' wait queues as permits become free. Every worker runs one dispatcher."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import Client
from tenacity import retry, retry_if_exception_type

from ..core import names, search_attributes
from ..core.errors import NotFound, ReachError
from ..core.observability.logs import log_event
from ..core.status import Status
from ..stores.redis.limiter import ChannelLimiter, LimitScope
from ..stores.temporal.calls import signal_request
from ..stores.temporal.visibility import RequestIndex
from .channel_health import HealthTracker
from .live_config import LiveConfig

BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 0.05, 0.5
LOSS_CHECK_INTERVAL_SECONDS = 2.0
INDEX_LAG_SECONDS = 1.0
_QUEUEABLE_STATUSES = (Status.PENDING, Status.RETRYING, Status.STUCK, Status.COMPENSATING, Status.SENDING)


@dataclass
class RequestWaker:
    """Finds waiting requests through the visibility index."""

    client: Client
    index: RequestIndex

    async def wake_requests(self, statuses: Sequence[Status], *conditions: str) -> int:
        """Make the open requests in `statuses` that meet `conditions` ask for admission again, oldest first.

        Returns their number. Raises `Unavailable`.
        """
        status_list = ", ".join(f"'{status}'" for status in statuses)
        query = " AND ".join(
            ["ExecutionStatus = 'Running'", f"{search_attributes.STATUS} IN ({status_list})", *conditions]
        )
        keys = [summary.envelope_id async for summary in self.index.iterate_requests(query)]
        for key in reversed(keys):
            with suppress(NotFound):
                await signal_request(self.client, key, names.CHANNEL_PERMIT, "")
        return len(keys)


@dataclass
class PermitDispatcher:
    """Also wakes requests when their channel recovers from an outage, and when Redis has lost the wait queues."""

    live_config: LiveConfig
    limiter: ChannelLimiter
    health: HealthTracker
    waker: RequestWaker

    async def run(self) -> None:
        """Dispatch until cancelled."""
        await asyncio.gather(self._serve_wait_queues(), self._recover_wait_queues(), self._wake_after_outages())

    async def _serve_wait_queues(self) -> None:
        granted_at = 0.0
        while True:
            self.limiter.queue_changed.clear()
            with suppress(ReachError):
                if any(await asyncio.gather(*map(self._grant_permits, await self.limiter.list_wait_queues()))):
                    granted_at = time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    BUSY_POLL_SECONDS if time.monotonic() - granted_at < 2 else IDLE_POLL_SECONDS
                ):
                    await self.limiter.queue_changed.wait()

    async def _grant_permits(self, scope: LimitScope) -> bool:
        channel = self.live_config.channels.get(scope.channel)
        permit_ids = await self.limiter.grant_next_permits(scope, channel.settings if channel else None)
        await asyncio.gather(*(self._signal_permit(scope, permit_id) for permit_id in permit_ids))
        return bool(permit_ids)

    async def _signal_permit(self, scope: LimitScope, permit_id: str) -> None:
        delivery_id, _, key = permit_id.partition(" ")
        try:
            await signal_request(self.waker.client, key, names.CHANNEL_PERMIT, delivery_id)
        except NotFound:
            await self.limiter.release_permit([scope], permit_id)
        await self.limiter.confirm_grant(scope, permit_id)

    async def _wake_after_outages(self) -> None:
        while True:
            recovered_channels = [
                channel for channel in self.health.failing_channels if self.health.get_health(channel).streak > 0
            ]
            self.health.failing_channels.difference_update(recovered_channels)
            await asyncio.sleep(INDEX_LAG_SECONDS)
            for channel in recovered_channels:
                try:
                    condition = f"{search_attributes.CHANNEL} = {search_attributes.quote_search_value(channel)}"
                    await self.waker.wake_requests(_QUEUEABLE_STATUSES, condition)
                except ReachError:
                    self.health.failing_channels.add(channel)

    async def _recover_wait_queues(self) -> None:
        """The wait queues exist only in Redis. When it loses them, every request that may have been in one rejoins."""
        while True:
            if await self.limiter.claim_queue_rebuild():
                async with asyncio.TaskGroup() as task_group:
                    rebuild_task = task_group.create_task(self._rebuild_wait_queues())
                    while not rebuild_task.done():
                        await asyncio.wait([rebuild_task], timeout=LOSS_CHECK_INTERVAL_SECONDS)
                        await self.limiter.report_rebuild(is_done=False)
                await self.limiter.report_rebuild(is_done=True)
            await asyncio.sleep(LOSS_CHECK_INTERVAL_SECONDS)

    @retry(retry=retry_if_exception_type(ReachError))
    async def _rebuild_wait_queues(self) -> None:
        await asyncio.sleep(INDEX_LAG_SECONDS)
        if request_count := await self.waker.wake_requests(_QUEUEABLE_STATUSES):
            log_event("lines_rebuilt", requests=request_count)
