"""A request's side of its thread: its position in the order, the responses that it waits for, and its events."""

from typing import Any

from msgspec import structs
from temporalio import workflow

from ...core import names
from ...core.ids import SYSTEM_AGENT, compute_hash
from ...core.plan import RouteResult
from ...core.threads import (
    DELIVERED_VERSION,
    RERUN_VERSION,
    Event,
    EventRecord,
    SendPermit,
    ThreadUpdate,
    build_queue_entry,
)
from ..scheduler import WorkflowScheduler


class ThreadClient:
    """Keeps the request's `QueueEntry`, and signals the thread workflow whenever that changes."""

    def __init__(self, route: RouteResult, scheduler: WorkflowScheduler) -> None:
        self._plan = plan = route.plan
        self._scheduler = scheduler
        version = DELIVERED_VERSION if route.is_first_run else RERUN_VERSION
        self._entry = build_queue_entry(plan, workflow.info().run_id, version, route.had_send_permit)
        self._has_left = route.has_left_thread
        self._has_joined = False
        self._is_registered = route.had_send_permit  # the thread has answered, so it knows this request
        self._permitted_channels = set(plan.list_channels() if route.had_send_permit else ())
        self._event_count = 0

    async def join(self) -> None:
        """Enter the thread's queue. A request with no thread, no saga and no expected response needs none."""
        plan = self._plan
        if not self._has_left and (plan.envelope.thread_id or plan.saga or any(step.expect for step in plan.steps)):
            self._has_joined = True
            await self._update_thread(
                is_forced=True,
                ordered_channels=self._list_primary_channels(0) if plan.ordered else [],
                response_channels=plan.steps[0].list_response_channels() if plan.steps else [],
                receives_callbacks=plan.saga,
            )

    def accept_permit(self, permit: SendPermit) -> None:
        """Record the thread's `permit`."""
        self._is_registered = True
        self._permitted_channels.update(permit.channels)

    def may_send(self, channel: str) -> bool:
        """Return whether the order allows sending on `channel`.

        It never does before the thread knows this request, because a fast callback would match nothing.
        """
        if not self._has_joined:
            return True
        return self._is_registered and (channel in self._permitted_channels or not self.holds_position(channel))

    def holds_position(self, channel: str) -> bool:
        """Return whether the request has a position in the thread's order on `channel`."""
        return channel in (self._entry.ordered_channels or [])

    async def begin_step(self, index: int) -> None:
        """Release the channels that no step from `index` on uses, and register that step's expected response."""
        needed_channels = self._list_primary_channels(index)
        response_channels = self._plan.steps[index].list_response_channels()
        await self._update_thread(
            ordered_channels=[channel for channel in self._entry.ordered_channels or [] if channel in needed_channels],
            response_channels=response_channels,
            step=self._plan.get_step_number(index) if response_channels else 0,
        )

    async def release_channel(self, channel: str | None = None) -> None:
        """Give up the position on `channel`, or with None on every channel."""
        remaining = [other for other in self._entry.ordered_channels or [] if channel not in (None, other)]
        await self._update_thread(ordered_channels=remaining)

    async def add_channel(self, channel: str) -> None:
        """Register a `channel` that a replay uses, so that its callbacks find the request."""
        entry = self._entry
        if self._has_joined and channel not in entry.channels:
            response_channels = [*entry.response_channels, channel] if entry.response_channels else []
            await self._update_thread(channels=[*entry.channels, channel], response_channels=response_channels)

    async def leave(self, event: tuple[str, Any] | None = None) -> None:
        """Leave the thread's queue, and publish `event`, a type and its data, in the same signal."""
        await self._update_thread(event, ordered_channels=[], response_channels=[], receives_callbacks=False)

    async def publish_event(self, event_type: str, data: Any) -> None:
        """Add an event of `event_type` with `data` to the thread."""
        await self._update_thread((event_type, data))

    def _list_primary_channels(self, first_index: int) -> list[str]:
        return sorted({channel for step in self._plan.steps[first_index:] for channel in step.get_primary_channels()})

    async def _update_thread(
        self, event: tuple[str, Any] | None = None, is_forced: bool = False, **changes: Any
    ) -> None:
        """Apply `changes` to the entry. Signal the thread if that changed it, `is_forced`, or there is an `event`."""
        envelope = self._plan.envelope
        update = ThreadUpdate(envelope.agent_id, envelope.event_thread_id)
        if is_forced or (self._has_joined and structs.replace(self._entry, **changes) != self._entry):
            update.entry = self._entry = structs.replace(self._entry, **changes, version=self._entry.version + 1)
        if event and envelope.agent_id != SYSTEM_AGENT:
            self._event_count += 1
            event_type, data = event
            event_id = compute_hash([self._entry.run_id, self._event_count, event_type])
            thread_event = Event(event_id, event_type, update.thread_id, envelope.envelope_id, envelope.task_id, data)
            update.records = [EventRecord(thread_event, self._plan.callback_url, traceparent=envelope.traceparent)]
        if update.entry or update.records:
            await self._scheduler.execute_local_activity(names.UPDATE_THREAD, update, bool)
