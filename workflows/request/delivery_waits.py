"""The waits of one delivery: for its thread's permit, in a channel's wait queue, in a hold, and between retries."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from temporalio import workflow

from ...core import names
from ...core.attempts import Admitted, Deferred, Wait, parse_result
from ...core.status import Status
from ...core.validation import HOUR_SECONDS
from ..scheduler import add_jitter, get_earliest, is_past_deadline
from .context import RequestContext
from .delivery_state import DeliveryState

# A send permit usually comes sooner than this, and such a wait is not worth a write to the visibility index.
UNPUBLISHED_WAIT_SECONDS = 60.0
MAX_RECHECK_SECONDS = 6 * HOUR_SECONDS


class DeliveryOwner(Protocol):
    """The fallback chain that a delivery belongs to."""

    def should_stop_delivery(self) -> bool:
        """Return whether the delivery must make no further attempt."""

    def report_stuck(self, delivery: DeliveryState) -> None:
        """Handle a `delivery` that is still unsent after `stuck_after`. It keeps trying."""


@dataclass(eq=False)
class DeliveryWaiter:
    """Every wait ends when `owner` stops the delivery. A hold postpones `give_up_at` and the `stuck` deadline."""

    context: RequestContext
    delivery: DeliveryState
    owner: DeliveryOwner
    give_up_at: float | None

    def __post_init__(self) -> None:
        self._stuck_at = workflow.time() + self.context.plan.stuck_after_seconds
        self._is_stuck = False
        self._hold_reason = ""
        self.wait_count = 0  # since the last outcome

    def should_stop(self) -> bool:
        """Return whether the owner has stopped the delivery, the request has expired, or `give_up_at` has passed."""
        self.context.stop_if_expired()
        return self.owner.should_stop_delivery() or is_past_deadline(self.give_up_at)

    def count_wakeups(self) -> int:
        """Return how often the delivery has been signalled to ask for admission again."""
        return self.context.signals.count_wakeups(self.delivery.delivery_id)

    async def wait_for_send_permit(self) -> None:
        """Wait until no earlier request of the thread is left on the delivery's channel."""
        context, channel = self.context, self.delivery.target.channel

        def has_permit() -> bool:
            return context.thread.may_send(channel)

        is_done = self._add_stop_condition(has_permit)
        while not has_permit() and not self.should_stop():
            if not self._is_stuck:
                started_at, deadline = workflow.time(), get_earliest(self._stuck_at, self.give_up_at)
                publish_at = get_earliest(started_at + UNPUBLISHED_WAIT_SECONDS, deadline, context.expires_at)
                await context.scheduler.wait_until(is_done, publish_at)
                if await context.wait_until(is_done, deadline):
                    return
                # A hold on the preceding request is no reason to escalate this one, or to use its fallback.
                raw_result = await context.scheduler.execute_local_activity(
                    names.CHECK_HOLD, self.delivery.build_ref(), dict
                )
                if isinstance(result := parse_result(raw_result, Admitted), Deferred):
                    await self._wait_in_hold(result.wait, has_permit, started_at)
                    continue
            await self.wait_until(has_permit, None)

    async def wait_for_admission(self, wait: Wait, wakeup_count: int) -> None:
        """Wait in the hold or wait queue that `wait` describes, until a wake-up beyond `wakeup_count` or a timer."""
        delivery = self.delivery

        def is_woken() -> bool:
            return self.count_wakeups() != wakeup_count

        if wait.is_hold:
            await self.leave_wait_queue()
            return await self._wait_in_hold(wait, is_woken, workflow.time())
        delivery.status, delivery.is_in_wait_queue = Status.RETRYING if delivery.attempt_count else Status.PENDING, True
        if wait.reason and not self.wait_count:
            delivery.add_timeline_entry("note", wait.reason)
        await self.wait_until(is_woken, self._schedule_recheck(wait))

    async def leave_wait_queue(self) -> None:
        """Remove the delivery from the rate limiter's wait queue, if it is in it.

        An unused permit would otherwise hold a concurrency slot until its 10 s lease expires.
        """
        if self.delivery.is_in_wait_queue:
            self.delivery.is_in_wait_queue = False
            await self.context.scheduler.execute_local_activity(names.LEAVE_WAIT_QUEUE, self.delivery.build_ref(), bool)

    async def wait_until(self, condition: Callable[[], bool], deadline: float | None) -> None:
        """Wait for `condition` or `deadline`. Unlike a hold, this counts towards `stuck` and timed fallbacks."""
        is_done, deadline = self._add_stop_condition(condition), get_earliest(deadline, self.give_up_at)
        if not self._is_stuck:
            await self.context.wait_until(is_done, get_earliest(deadline, self._stuck_at))
            if is_done() or not is_past_deadline(self._stuck_at):
                return
            self._is_stuck = True
            self.owner.report_stuck(self.delivery)
        await self.context.wait_until(is_done, deadline)

    async def _wait_in_hold(self, wait: Wait, condition: Callable[[], bool], started_at: float) -> None:
        if self._hold_reason != wait.reason:
            self.delivery.add_timeline_entry(Status.HELD, wait.reason)
        self.delivery.status, self._hold_reason = Status.HELD, wait.reason
        await self.context.wait_until(self._add_stop_condition(condition), self._schedule_recheck(wait))
        held_seconds = workflow.time() - started_at
        self.delivery.held_seconds += held_seconds
        self.give_up_at = self.give_up_at and self.give_up_at + held_seconds
        self._stuck_at = workflow.time() + self.context.plan.stuck_after_seconds

    def _schedule_recheck(self, wait: Wait) -> float:
        """Return when to ask for admission again. The timer only covers a lost wake-up, so its interval grows."""
        seconds = add_jitter(min(max(wait.seconds, 0.05) * 1.5 ** min(self.wait_count, 40), MAX_RECHECK_SECONDS))
        self.wait_count += 1
        return min(wait.until or math.inf, workflow.time() + seconds)

    def _add_stop_condition(self, condition: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: condition() or self.owner.should_stop_delivery()
