"""The workflow of one agent's thread. It grants send permits in order, and stores, forwards and pushes events."""

import asyncio
from contextlib import suppress
from typing import Any

from msgspec import Struct, field
from temporalio import workflow
from temporalio.exceptions import ActivityError, FailureError

from ...core import names, search_attributes
from ...core.ids import compute_hash
from ...core.serialization import encode_json, parse_signal_argument
from ...core.threads import EventRecord, EventSlice, PermitNotification, PushInput, PushResult, QueueEntry, ThreadUpdate
from ...core.validation import DAY_SECONDS, HOUR_SECONDS
from ..scheduler import WorkflowScheduler, add_jitter, get_earliest, is_past_deadline
from .event_log import MAX_PAGE_BYTES, RETENTION_SECONDS, EventLog, EventPageRef, get_cursor, take_first_page
from .ordering import ThreadOrder

CONTINUE_AS_NEW_HISTORY_LENGTH, CONTINUE_AS_NEW_BYTES = 1500, 4_000_000
FIRST_PROBE_SECONDS = 15.0
MAX_DIRECT_PERMITS = 10  # up to this many permits are signalled from a local activity
MAX_FORWARDS_PER_TASK = 100
MAX_CONCURRENT_SIGNALS = 1000  # Temporal allows 2,000 in flight
MAX_EVENTS_PER_PUSH, PUSH_TIMEOUT_SECONDS = 100, 30.0


class PendingCallback(Struct):
    """A callback or reply that is still to be signalled to the request of `entry`."""

    entry: QueueEntry = field(name="place")
    record: EventRecord = field(name="post")


class ThreadState(Struct):
    """The input of the thread workflow, which continue-as-new carries to the next run."""

    agent_id: str
    thread_id: str
    order: ThreadOrder = field(default_factory=ThreadOrder)
    log: EventLog = field(default_factory=EventLog)
    channels: list[str] = []
    callback_url: str | None = None  # the latest request's, for events that name no request
    pending_callbacks: list[PendingCallback] = field(name="forwards", default=[])
    push_failures: int = 0
    push_at: float = 0.0
    active_at: float = 0.0
    format: int = 1


@workflow.defn(name=names.EVENT_PAGE_WORKFLOW)
class EventPageWorkflow:
    """Holds older events in its input. It stays open, and so outlasts Temporal's retention, until they are read."""

    def __init__(self) -> None:
        self._is_read = False

    @workflow.run
    async def run(self, records: list[EventRecord]) -> None:
        """Wait until `records` have been read."""
        await workflow.wait_condition(lambda: self._is_read)

    @workflow.signal(name=names.MARK_READ)
    def handle_mark_read(self, *args: Any) -> None:
        """Let the workflow close."""
        self._is_read = True


@workflow.defn(name=names.THREAD_WORKFLOW)
class ThreadWorkflow:
    """Signal handlers change the state. The main loop then sends the signals and pushes that have become due."""

    def __init__(self) -> None:
        self._state = ThreadState("", "")
        self._early_signals: list[ThreadUpdate | int] | None = []  # those that arrive before `run` has the state
        self._has_changed = False
        self._scheduler = WorkflowScheduler()
        self._has_new_channel = False
        self._history_bytes = 0
        self._push_task: asyncio.Task[None] | None = None
        self._timer_at: float | None = None
        self._probe_after_seconds = FIRST_PROBE_SECONDS

    @workflow.run
    async def run(self, state: ThreadState) -> None:
        """Serve the thread from `state` on. Close once it has been idle for `RETENTION_SECONDS`."""
        self._state, early_signals, self._early_signals = state, self._early_signals or [], None
        state.active_at = state.active_at or workflow.time()
        for argument in early_signals:
            self._apply_signal(argument)
        while True:
            self._has_changed = False
            if self._push_task and self._push_task.done():
                self._push_task.result()
                self._push_task = None
            if self._is_history_long() and not self._push_task:
                await self._continue_as_new()
            if self._has_events_to_push() and is_past_deadline(state.push_at):
                self._push_task = asyncio.create_task(self._push_events())
            await self._signal_requests()
            if not self._has_changed:
                if self._is_idle() and is_past_deadline(state.active_at + RETENTION_SECONDS):
                    return
                self._schedule_timer()
                await workflow.wait_condition(lambda: self._has_changed)

    @workflow.signal(name=names.THREAD_UPDATE)
    def handle_update(self, *args: Any) -> None:
        """Apply a `ThreadUpdate`."""
        if update := parse_signal_argument(args, ThreadUpdate):
            self._apply_signal(update)

    @workflow.signal(name=names.MARK_READ)
    def handle_mark_read(self, *args: Any) -> None:
        """Record that the agent has read every event up to the cursor that is the argument."""
        if cursor := parse_signal_argument(args, int):
            self._apply_signal(cursor)

    @workflow.query(name=names.EVENTS_QUERY)
    def get_events(self, after: int) -> EventSlice:
        """Return the next page of events that follow the cursor `after`."""
        return self._state.log.get_events_after(after)

    def _apply_signal(self, argument: ThreadUpdate | int) -> None:
        if self._early_signals is not None:
            return self._early_signals.append(argument)
        state, now = self._state, workflow.time()
        self._has_changed, state.active_at = True, now
        if isinstance(argument, int):
            return state.log.mark_read(argument)
        if entry := argument.entry:
            state.order.update(entry, now)
            state.callback_url = entry.callback_url or state.callback_url
            self._probe_after_seconds = FIRST_PROBE_SECONDS
            self._index_channels(entry.channels)
        for record in argument.records:
            self._history_bytes += len(encode_json(record))
            if not state.log.is_duplicate(record):
                self._match_to_request(record)
                state.log.add(record, now)

    def _index_channels(self, channels: list[str]) -> None:
        """Index `channels` in the same task that permits the send, so that a callback always finds its thread."""
        if new_channels := [channel for channel in channels if channel not in self._state.channels]:
            self._state.channels = search_attributes.truncate_keyword_list(self._state.channels + new_channels)
            self._has_new_channel = True
            workflow.upsert_search_attributes({search_attributes.CHANNEL: self._state.channels})

    def _match_to_request(self, record: EventRecord) -> None:
        """Queue a callback for the request that it names, or else for the only one that waits on its channel."""
        event, members = record.event, self._state.order.members.values()
        if event.type in ("callback", "reply"):
            if event.envelope_id:
                matches = [member for member in members if member.entry.key == event.envelope_id]
            else:
                matches = [member for member in members if event.channel in member.response_channels]
            if len(matches) == 1 and (entry := matches[0].entry).wants_callbacks:
                event.envelope_id, event.task_id = entry.key, entry.task_id
                record.callback_url, record.traceparent = entry.callback_url, record.traceparent or entry.traceparent
                if matches[0].reserve_forward_capacity(record):
                    self._state.pending_callbacks.append(PendingCallback(entry, record))
        if not event.envelope_id:
            record.callback_url = self._state.callback_url

    def _is_history_long(self) -> bool:
        history_length = workflow.info().get_current_history_length()
        return history_length > CONTINUE_AS_NEW_HISTORY_LENGTH or self._history_bytes > CONTINUE_AS_NEW_BYTES

    def _is_idle(self) -> bool:
        log = self._state.log
        return not self._state.order.members and log.read_cursor == log.pushed_cursor == log.last_cursor

    def _has_events_to_push(self) -> bool:
        return not self._push_task and self._state.log.pushed_cursor < self._state.log.last_cursor

    def _get_probe_time(self) -> float | None:
        """Return when to check for terminated members. That is urgent only once a routed request may be waiting."""
        if not (members := self._state.order.members.values()):
            return None
        has_routed_member = any(member.entry.version for member in members)
        return self._state.active_at + max(self._probe_after_seconds, 0 if has_routed_member else RETENTION_SECONDS)

    def _schedule_timer(self) -> None:
        """Start a timer if none fires soon enough. Cancelling timers would double a busy thread's history.

        A timer that fires too early is harmless.
        """
        state = self._state
        push_at = state.push_at if self._has_events_to_push() else None
        close_at = state.active_at + RETENTION_SECONDS if self._is_idle() else None
        due_at = get_earliest(state.order.get_next_gap_deadline(), self._get_probe_time(), push_at, close_at)
        if due_at is not None and (self._timer_at is None or due_at < self._timer_at):
            self._timer_at = due_at
            asyncio.get_running_loop().call_later(max(due_at - workflow.time(), 0.001), self._handle_timer, due_at)

    def _handle_timer(self, due_at: float) -> None:
        self._has_changed = True
        if self._timer_at == due_at:
            self._timer_at = None

    async def _signal_requests(self) -> None:
        """Send the permit offers, permits, callbacks and probes that are due, and close the pages that were read."""
        state, now = self._state, workflow.time()
        if offers := state.order.create_offers():
            await self._scheduler.execute_local_activity(names.OFFER_SEND_PERMITS, offers, bool)
        permits = state.order.grant_permits(now)
        if 0 < len(permits) <= MAX_DIRECT_PERMITS and not self._has_new_channel:
            # A signal from the worker saves the server a round trip, and this workflow a task.
            notifications = [PermitNotification(entry.key, entry.run_id, permit) for entry, permit in permits]
            for run_id in await self._scheduler.execute_local_activity(
                names.GRANT_SEND_PERMITS, notifications, list[str]
            ):
                self._remove_run(run_id)
            permits = []
        elif permits:
            self._has_new_channel = False
        # Concurrent signals can overtake each other, so each request gets one callback at a time.
        oldest_by_run = {
            pending.entry.run_id: pending for pending in reversed(state.pending_callbacks[:MAX_FORWARDS_PER_TASK])
        }
        state.pending_callbacks = [
            item for item in state.pending_callbacks if oldest_by_run.get(item.entry.run_id) is not item
        ]
        signals = [self._send_signal(item.entry, names.CALLBACK, item.record) for item in oldest_by_run.values()]
        signals += [self._send_signal(entry, names.SEND_PERMIT, permit) for entry, permit in permits]
        if is_past_deadline(self._get_probe_time()):
            # An empty signal changes nothing, but fails if the request has closed.
            signals += [
                self._send_signal(entry, names.SEND_PERMIT, None) for entry in state.order.list_blocking_entries()
            ]
            idle_seconds = now - state.active_at
            self._probe_after_seconds = min(
                max(self._probe_after_seconds, idle_seconds) * 3, idle_seconds + DAY_SECONDS
            )
        for page in state.log.take_finished_pages(now):
            signals.append(self._send_signal(QueueEntry(page.workflow_id, ""), names.MARK_READ, None))
        self._has_changed |= bool(state.pending_callbacks)
        for start in range(0, len(signals), MAX_CONCURRENT_SIGNALS):
            await asyncio.gather(*signals[start : start + MAX_CONCURRENT_SIGNALS])

    async def _send_signal(self, entry: QueueEntry, name: str, argument: Any) -> None:
        try:
            await workflow.get_external_workflow_handle(entry.key, run_id=entry.run_id or None).signal(name, argument)
        except FailureError:
            self._remove_run(entry.run_id)

    def _remove_run(self, run_id: str) -> None:
        self._state.order.remove(run_id)
        self._state.pending_callbacks = [item for item in self._state.pending_callbacks if item.entry.run_id != run_id]
        self._has_changed = True

    async def _push_events(self) -> None:
        state, log = self._state, self._state.log
        event_slice = log.get_events_after(log.pushed_cursor, 1 if state.push_failures else MAX_EVENTS_PER_PUSH)
        push_input = PushInput(state.agent_id, log.pushed_cursor, event_slice)
        self._history_bytes += len(encode_json(push_input))
        result = PushResult(
            log.pushed_cursor, failed_cursor=log.pushed_cursor + 1, retry_delays_seconds=[1.0, 10.0, 60.0, HOUR_SECONDS]
        )
        with suppress(ActivityError):
            result = await self._scheduler.execute_activity(
                names.PUSH_EVENTS, push_input, PushResult, PUSH_TIMEOUT_SECONDS
            )
        if result.cursor > log.pushed_cursor:
            state.push_failures = 0
        log.mark_pushed(result)
        if result.failed_cursor:
            delays = result.retry_delays_seconds
            delay_seconds = delays[min(state.push_failures, len(delays) - 1)]
            state.push_failures += 1
            state.push_at = workflow.time() + add_jitter(delay_seconds, min(result.retry_after or 0, HOUR_SECONDS))
            if state.push_failures > len(delays) and result.failed_cursor <= log.read_cursor:
                # The agent has polled past an event whose push keeps failing, so it no longer blocks the others.
                log.pushed_cursor, state.push_failures, state.push_at = log.read_cursor, 0, 0.0
        self._has_changed = True

    async def _continue_as_new(self) -> None:
        """Move events into page workflows until the state fits the next run's input, then continue-as-new."""
        state, log = self._state, self._state.log
        while (
            len(encode_json(log.recent)) > MAX_PAGE_BYTES // 4
            or len(encode_json(state.pending_callbacks)) > MAX_PAGE_BYTES
        ):
            if records := take_first_page(log.recent):
                page_id = f"reach:events:{compute_hash(workflow.info().workflow_id)}:{records[-1].event.cursor}"
                await workflow.start_child_workflow(
                    names.EVENT_PAGE_WORKFLOW,
                    records,
                    id=page_id,
                    parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                )
                log.pages.append(EventPageRef(page_id, get_cursor(records[-1])))
                del log.recent[: len(records)]
            await self._signal_requests()
        log.prune_expired(workflow.time())
        attributes = {
            search_attributes.AGENT: [state.agent_id],
            search_attributes.THREAD: [search_attributes.encode_search_value(state.thread_id)],
        }
        if state.channels:
            attributes[search_attributes.CHANNEL] = state.channels
        workflow.continue_as_new(state, search_attributes=attributes)
