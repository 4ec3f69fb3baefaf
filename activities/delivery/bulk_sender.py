"""Runs a chunk's attempts on one channel concurrently, within the channel's shared limits."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ...channels.base import Channel
from ...core.attempts import SendInput
from ...core.delivery import Kind
from ...stores.redis.bulk_limiter import BulkLimiter
from ...stores.redis.connection import RedisConnection, RedisUnavailable

# On a channel with no rate, a task reuses its permit for this long, and then asks for a new one.
PERMIT_LEASE_SECONDS = 0.25
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.02, 0.25

# Makes one attempt on a channel, and returns the kind of its outcome, or None if it has none.
SendItem = Callable[[SendInput, Channel[Any]], Awaitable[Kind | None]]


class BulkSender:
    """Calls `send_item` for each attempt in its `queue`, holding a permit on `channel` meanwhile."""

    def __init__(self, redis: RedisConnection, channel: Channel[Any], send_item: SendItem) -> None:
        self._channel = channel
        self._send_item = send_item
        self._lease_seconds = 0.0 if channel.settings.rate or channel.settings.recipient_rate else PERMIT_LEASE_SECONDS
        self._throttled_at = 0.0
        self._limiter = BulkLimiter(redis, channel.name, channel.settings)
        self.queue: deque[SendInput] = deque()
        self.was_rejected = False  # the channel has too many chunks

    async def drain_queue(self, should_stop: Callable[[], bool]) -> None:
        """Send until the queue is empty, `should_stop()`, or the limiter rejects the chunk.

        Attempts in flight always finish. Raises `RedisUnavailable`.
        """
        limiter, poll_seconds = self._limiter, MIN_POLL_SECONDS
        tasks: dict[asyncio.Task[None], SendInput] = {}
        released: list[SendInput] = []
        limiter.set_rank(self.queue[0], len(self.queue))
        try:
            while tasks or (self.queue and not should_stop() and not limiter.is_rejected):
                # Asking for at least one permit keeps the chunk's rank, and returns its current share.
                request_count = max(limiter.permit_share - len(tasks), 1 if released or not tasks else 0)
                requested = [
                    self.queue.popleft() for _ in range(0 if should_stop() else min(request_count, len(self.queue)))
                ]
                granted_count = (
                    await limiter.exchange_permits(len(tasks), released, requested) if released or requested else 0
                )
                self.queue.extendleft(reversed(requested[granted_count:]))
                for send_input in requested[:granted_count]:
                    tasks[asyncio.create_task(self._send_during_lease(send_input))] = send_input
                poll_seconds = (
                    MIN_POLL_SECONDS if granted_count or released else min(poll_seconds * 2, MAX_POLL_SECONDS)
                )
                await (asyncio.wait(tasks, timeout=poll_seconds) if tasks else asyncio.sleep(poll_seconds))
                done_tasks = [task for task in tasks if task.done()]
                released = [tasks.pop(task) for task in done_tasks]
                for task in done_tasks:
                    task.result()
        finally:
            self.queue.clear()
            await asyncio.gather(*tasks)
            self.was_rejected = limiter.is_rejected
            with suppress(RedisUnavailable):
                await limiter.exchange_permits(0, [*released, *tasks.values()], [])

    async def _send_during_lease(self, send_input: SendInput) -> None:
        started_at = time.monotonic()
        while True:
            if await self._send_item(send_input, self._channel) is Kind.THROTTLED:
                self._throttled_at = time.monotonic()
            if (
                self._throttled_at >= started_at
                or time.monotonic() - started_at >= self._lease_seconds
                or not self.queue
            ):
                return
            send_input = self.queue.popleft()
