"""Enforces rate limits while Redis is unavailable. Workers cannot coordinate then, so they use wall-clock slots."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from temporalio.client import Client

from ...core.errors import ReachError
from ..temporal.namespace import list_pollers

POSITION_TTL_SECONDS = 5.0


class WorkerPosition(NamedTuple):
    """This worker's index among all workers, sorted by identity."""

    worker_index: int = 0
    worker_count: int = 1


PositionFinder = Callable[[], Awaitable[WorkerPosition]]


def create_position_finder(client: Client, task_queue: str) -> PositionFinder:
    """Return a function that gives this worker's cached position among the pollers of `task_queue`.

    Temporal lists a dead worker for several minutes, which only leaves that worker's slots unused.
    """
    position, refreshed_at, lock = WorkerPosition(), -math.inf, asyncio.Lock()

    async def find_position() -> WorkerPosition:
        nonlocal position, refreshed_at
        async with lock:
            if time.monotonic() - refreshed_at > POSITION_TTL_SECONDS:
                with suppress(ReachError):
                    identities = sorted({client.identity, *await list_pollers(client, task_queue)})
                    position = WorkerPosition(identities.index(client.identity), len(identities))
                refreshed_at = time.monotonic()
        return position

    return find_position


class Pace(NamedTuple):
    """A rate limit, expressed as a schedule."""

    interval_seconds: float = 0.0  # between two sends; 0 for no limit
    slack_seconds: float = math.inf  # how late a slot can be used without exceeding the quota of any window


class TimeSlots:
    """Divides one channel's time into slots of one send each, and assigns them to the workers round-robin."""

    def __init__(self) -> None:
        self._reserved_slots: set[tuple[str, float]] = set()

    def reserve_slot(
        self, position: WorkerPosition, channel: Pace, recipient: Pace, recipient_hash: str, now: float, max_wait: float
    ) -> float:
        """Return the seconds from `now` to this worker's next free slot, and reserve it if that is within `max_wait`.

        `channel` and `recipient` are the two paces to keep, and `recipient_hash` is hexadecimal.
        """
        worker_index, worker_count = position
        slot_seconds = channel.interval_seconds or recipient.interval_seconds
        # A recipient gets every `stride`th slot. That is 1 modulo `worker_count`, so its slots rotate too.
        min_stride = max(recipient.interval_seconds, slot_seconds) / slot_seconds
        stride = math.ceil((min_stride - 1) / worker_count) * worker_count + 1
        offset = int(recipient_hash or "0", 16) % stride * worker_count + worker_index * stride
        step = worker_count * stride
        earliest_at = now - min(channel.slack_seconds, recipient.slack_seconds, step * slot_seconds)
        slot_index = offset + math.ceil((earliest_at / slot_seconds - offset) / step) * step
        scope = "" if channel.interval_seconds else recipient_hash  # without a channel rate, slots are per recipient
        while (slot := (scope, slot_index * slot_seconds)) in self._reserved_slots:
            slot_index += step
        if (wait_seconds := max(slot[1] - now, 0)) <= max_wait:
            self._reserved_slots = {other for other in self._reserved_slots if other[1] >= earliest_at} | {slot}
        return wait_seconds
