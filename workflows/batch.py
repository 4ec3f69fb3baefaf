"""The workflow of one batch. It sends its items in chunks, and tracks their states until all have closed."""

import asyncio
import math
from collections import Counter, deque
from datetime import timedelta
from typing import Any

from msgspec import structs
from temporalio import workflow
from temporalio.exceptions import FailureError

from ..core import names, search_attributes
from ..core.batch import (
    Batch,
    BatchView,
    Chunk,
    ChunkResult,
    FollowItemsInput,
    GroupKey,
    ItemGroup,
    aggregate_status,
    group_items,
)
from ..core.ids import compute_hash
from ..core.request import DEFAULT_PRIORITY
from ..core.serialization import convert_to_type, parse_signal_argument
from ..core.status import Status
from ..core.threads import Event, EventRecord, ThreadUpdate
from ..core.validation import DAY_SECONDS
from ..core.views import RequestView, format_timestamp
from .indexing import upsert_changed_attributes
from .scheduler import NO_RETRY, RETRY_FOREVER, WorkflowScheduler, add_jitter, run_shielded
from .timeline import Timeline

MAX_CONCURRENT_CHUNKS = 5
MIN_CHUNK_ITEMS, MAX_CHUNK_ITEMS = 50, 1000
HEARTBEAT_TIMEOUT = timedelta(seconds=8)
ACTIVITY_TIMEOUT = timedelta(days=30)  # the heartbeat timeout detects a dead worker

_PENDING = ItemGroup(Status.PENDING, [], closed=False)


def _split_into_chunks(batch: Batch) -> list[list[int]]:
    """Return the item indexes of each chunk. A thread's items stay together, apart from the unordered items."""
    # Starting a chunk costs as much as sending a hundred items, so chunks are few, and of equal size.
    chunk_count = max(math.ceil(len(batch.messages) / MAX_CHUNK_ITEMS), 2)
    chunk_size = max(math.ceil(len(batch.messages) / chunk_count), MIN_CHUNK_ITEMS)
    ordered = {index for indexes in batch.threads.values() for index in indexes}
    unordered = [index for index in range(len(batch.messages)) if index not in ordered]
    chunks: list[list[int]] = []
    for indexes in batch.threads.values():
        if not chunks or len(chunks[-1]) >= chunk_size:
            chunks.append([])
        chunks[-1] += indexes
    return chunks + [unordered[start : start + chunk_size] for start in range(0, len(unordered), chunk_size)]


def _schedule_next_poll(since: float) -> float:
    """Return when to poll next. The interval grows with the time `since` polling began, from 0.3 s to a day."""
    return workflow.time() + add_jitter(min(max((workflow.time() - since) / 12, 0.3), DAY_SECONDS))


@workflow.defn(name=names.BATCH_WORKFLOW)
class BatchWorkflow:
    """Delivers one batch, whose key is its workflow ID. The activities read the items from its history."""

    def __init__(self) -> None:
        self._scheduler = WorkflowScheduler()
        self._timeline = Timeline()
        self._request: dict[str, Any] = {}
        self._item_states: dict[int, ItemGroup] = {}
        self._state_counts: Counter[GroupKey] = Counter()  # `_item_states` is too large to count at every change
        self._epoch = ""
        self._polled_channels: set[str] = set()  # the saturated channels that a worker loop is polling
        self._is_cancelled = self._is_cancel_forwarded = self._is_closed = False
        self._indexed: dict[str, list[str]] = {}

    @workflow.run
    async def run(self, batch: Batch) -> BatchView:
        """Send the items of `batch`, and return their states once all have closed."""
        item_count = len(batch.messages)
        self._request, self._item_states = batch.request, dict.fromkeys(range(item_count), _PENDING)
        self._state_counts[_PENDING.group_key] = item_count
        self._timeline.add("accepted", f"{item_count:,} items", workflow.info().start_time.timestamp())
        chunks, batch.messages = deque(map(Chunk, _split_into_chunks(batch))), []
        await run_shielded(self._process_batch(chunks), on_cancel=self.handle_cancel)
        return BatchView(**vars(self.get_status()), groups=self.get_item_groups())

    @workflow.signal(name=names.CANCEL)
    def handle_cancel(self, *args: Any) -> None:
        """Cancel the items that are not sent yet. The optional argument names who asked for it."""
        if not self._is_cancelled:
            self._is_cancelled = True
            self._timeline.add("note", f"cancelled by {parse_signal_argument(args, str) or 'an operator'}")

    @workflow.signal(name=names.SEND_PERMIT)
    def handle_probe(self, *args: Any) -> None:
        """Accept the signal with which a thread checks that the batch still runs."""

    @workflow.query(name=names.ITEMS_QUERY)
    def get_item_groups(self) -> list[ItemGroup]:
        """Return the indexes of all items, grouped by state."""
        return group_items(self._item_states)

    @workflow.query(name=names.STATUS_QUERY)
    def get_status(self) -> RequestView:
        """Return the batch as callers see it."""
        info, request = workflow.info(), self._request
        states = [(ItemGroup.from_group_key(group_key), count) for group_key, count in self._state_counts.items()]
        counts: Counter[str] = Counter()
        for state, count in states:
            counts[state.status.value] += count
        status, reason = aggregate_status(counts) if counts else (Status.PENDING, None)
        if self._is_cancelled and reason and all(state.closed for state, _ in states):
            status = Status.CANCELLED
        return RequestView(
            info.workflow_id,
            status,
            request.get("agent_id", ""),
            request.get("thread_id"),
            request.get("task_id"),
            request.get("priority", DEFAULT_PRIORITY),
            next((state.channel for state, _ in states if state.channel), None),
            format_timestamp(info.start_time.timestamp()),
            self._is_closed,
            reason,
            timeline=self._timeline.entries,
            items=dict(counts),
        )

    async def _process_batch(self, chunks: deque[Chunk]) -> None:
        self._publish_status()
        # The history must contain the ledger's epoch before anything is sent.
        await self._run_empty_chunk()
        await asyncio.gather(*(self._run_worker_loop(chunks) for _ in range(MAX_CONCURRENT_CHUNKS)))
        await self._follow_item_workflows()
        if (view := self.get_status()).reason or self._is_cancelled:
            await self._publish_closing_event(view)
        self._is_closed = True
        self._timeline.add(self.get_status().status, view.reason or "")
        self._publish_status()

    async def _run_worker_loop(self, chunks: deque[Chunk]) -> None:
        while chunks:
            # A chunk with items left goes to the back, so that a slow channel blocks no other.
            chunks.rotate(-next((index for index, chunk in enumerate(chunks) if not chunk.saturated_channel), 0))
            if (chunk := chunks.popleft()).saturated_channel:
                await self._wait_for_capacity(chunk.saturated_channel)
            await self._send_chunk(chunk)
            chunks.extend([chunk] if chunk.items else [])

    async def _run_empty_chunk(self, saturated_channel: str | None = None) -> ChunkResult:
        """Read the ledger's epoch, and whether `saturated_channel` is still saturated."""
        chunk = Chunk([], saturated_channel=saturated_channel)
        result = await self._scheduler.execute_local_activity(names.SEND_CHUNK, chunk, ChunkResult)
        self._epoch = result.epoch or self._epoch
        return result

    async def _wait_for_capacity(self, channel: str) -> None:
        """Wait until `channel` is no longer saturated. One worker loop polls it on behalf of all."""
        if channel in self._polled_channels:
            await self._scheduler.wait_until(lambda: channel not in self._polled_channels)
            return
        self._polled_channels.add(channel)
        since = workflow.time()
        while not await self._scheduler.wait_until(lambda: self._is_cancelled, _schedule_next_poll(since)):
            if not (await self._run_empty_chunk(channel)).saturated_channel:
                break
        self._polled_channels.remove(channel)

    async def _send_chunk(self, chunk: Chunk) -> None:
        """Run the activity for `chunk` until it returns a result, and leave the still pending items in `chunk`."""
        failure_count = 0
        while True:
            started_at = workflow.time()
            if chunk.interrupted_at is None:
                chunk.epoch = self._epoch
            try:
                result = await self._run_chunk_activity(structs.replace(chunk, cancelled=self._is_cancelled))
            except FailureError:
                self._timeline.add("note", f"a chunk of {len(chunk.items)} items was interrupted")
                chunk.interrupted_at, failure_count = chunk.interrupted_at or started_at, failure_count + 1
                await self._scheduler.sleep(min(0.1 * 2 ** min(failure_count, 20), DAY_SECONDS))
                continue
            self._epoch, chunk.saturated_channel = result.epoch or self._epoch, result.saturated_channel
            chunk.has_seen_new_epoch |= result.epoch not in ("", chunk.epoch)
            self._update_item_states(result.groups)
            chunk.items = [index for index in chunk.items if self._item_states[index] is _PENDING]
            if result.recovered:
                chunk.interrupted_at = None
            return

    async def _run_chunk_activity(self, chunk: Chunk) -> ChunkResult:
        handle = workflow.start_activity(
            names.SEND_CHUNK,
            chunk,
            start_to_close_timeout=ACTIVITY_TIMEOUT,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=NO_RETRY,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        await self._scheduler.wait_until(lambda: handle.done() or self._is_cancelled != chunk.cancelled)
        if not handle.done():
            handle.cancel()
            await self._scheduler.wait_until(handle.done)
        return convert_to_type(handle.result(), ChunkResult)

    async def _follow_item_workflows(self) -> None:
        """Poll the items that have their own workflows. The interval grows, so an item may stay open for years."""
        since = workflow.time()
        while open_indexes := [index for index, state in self._item_states.items() if not state.closed]:
            follow_input = FollowItemsInput(open_indexes, cancel=self._has_cancel_to_forward())
            if follow_input.cancel:
                since, self._is_cancel_forwarded = workflow.time(), True
            groups = await workflow.execute_activity(
                names.FOLLOW_ITEMS,
                follow_input,
                start_to_close_timeout=ACTIVITY_TIMEOUT,
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RETRY_FOREVER,
            )
            self._update_item_states(convert_to_type(groups, list[ItemGroup]))
            if not all(state.closed for state in self._item_states.values()):
                await self._scheduler.wait_until(self._has_cancel_to_forward, _schedule_next_poll(since))

    def _has_cancel_to_forward(self) -> bool:
        return self._is_cancelled and not self._is_cancel_forwarded

    def _update_item_states(self, groups: list[ItemGroup]) -> None:
        for group in groups:
            self._state_counts -= Counter(self._item_states[index].group_key for index in group.items)
            self._state_counts[group.group_key] += len(group.items)
            self._item_states.update(dict.fromkeys(group.items, group))
            group.items = []
        self._publish_status()

    async def _publish_closing_event(self, view: RequestView) -> None:
        thread_id, data = view.thread_id or view.envelope_id, {"reason": view.reason, "items": view.items}
        event = Event(
            compute_hash(workflow.info().run_id), view.status, thread_id, view.envelope_id, view.task_id, data
        )
        update = ThreadUpdate(view.agent_id, thread_id, records=[EventRecord(event, self._request.get("callback_url"))])
        await self._scheduler.execute_local_activity(names.UPDATE_THREAD, update, bool)

    def _publish_status(self) -> None:
        view = self.get_status()
        channels = [view.channel] if view.channel else []
        current = {search_attributes.STATUS: [view.status.value], search_attributes.CHANNEL: channels}
        upsert_changed_attributes(self._indexed, current)
