"""One run of a batch's chunk. Each item is sent in bulk, found in the ledger, or handed over to its own workflow."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from temporalio import activity

from ...channels.base import Channel
from ...channels.providers.webhook import WebhookChannel
from ...core.attempts import ATTEMPT_OVERHEAD_SECONDS, Completed, SendInput
from ...core.batch import (
    KEY_REUSED_DETAIL,
    BatchItems,
    Chunk,
    ChunkResult,
    ItemGroup,
    can_send_without_workflow,
    group_items,
)
from ...core.concurrency import run_concurrently
from ...core.delivery import Kind
from ...core.errors import Forbidden, InvalidRequest, KeyReused
from ...core.ids import compute_hash, derive_delivery_id
from ...core.observability import metrics
from ...core.observability.logs import log_event, log_warning
from ...core.observability.tracing import start_span, use_traceparent
from ...core.plan import Plan
from ...core.request import Request
from ...core.status import Status
from ...core.threads import QueueEntry, ThreadUpdate
from ...routing.planner import build_envelope
from ...services.ledger_rebuild import LedgerRebuilder
from ...services.plan_cache import PlanCache
from ...services.planning import PlanningService
from ...services.request_services import RequestServices
from ...services.submission import BatchHandover
from ...stores.redis.connection import RedisConnection, RedisUnavailable
from ...stores.redis.ledger import RETENTION_SECONDS, LedgerRecord
from .attempt_metrics import record_attempt_metrics
from .bulk_sender import BulkSender
from .sender import Sender

# A run returns this long after it has settled enough items, so that the batch's history stays short.
REPORT_AFTER_SECONDS, MIN_REPORTED_ITEMS = 3.0, 10
POLL_INTERVAL_SECONDS = 0.25

_HANDED_OVER = ItemGroup(Status.PENDING, [], has_workflow=True, closed=False)
_CANCELLED = ItemGroup(Status.CANCELLED, [])
_KEY_REUSED = ItemGroup(Status.DROPPED, [], detail=KEY_REUSED_DETAIL)


@dataclass(slots=True)
class _ChunkItem:
    index: int
    request: Request
    delivery_id: str
    send_input: SendInput | None = None  # set if it can be sent in bulk
    may_have_been_sent_in_bulk: bool = False
    was_attempted: bool = False
    outcome_unknown_since: float | None = None


def _supports_bulk(channel: Channel[Any] | None) -> bool:
    """Return False if replies find their request by its receipt, which only a request's own workflow indexes."""
    if not channel:  # a reload has removed it since the item was planned
        return False
    takes_replies = channel.can("receive") and getattr(channel.settings, "callback", True)
    return isinstance(channel, WebhookChannel) or not takes_replies


@dataclass(eq=False)
class ChunkRun:
    """Processes `chunk`, whose indexes refer to `items`, inside the `send_chunk` activity."""

    sender: Sender
    planning: PlanningService
    requests: RequestServices
    rebuilder: LedgerRebuilder
    redis: RedisConnection
    chunk: Chunk
    items: BatchItems

    def __post_init__(self) -> None:
        self._ledger, self._live_config = self.sender.ledger, self.sender.live_config
        self._plan_cache = PlanCache(self.planning)
        self._agent_id: str = self.items.batch.request["agent_id"]
        self._info = activity.info()
        self._progressed_at = time.monotonic()
        self._report_at: float | None = None
        self._pending: dict[str, _ChunkItem] = {}  # by delivery ID
        self._item_states: dict[int, ItemGroup] = {}
        self._handover_queue: list[_ChunkItem] = []
        self._durations_by_channel: defaultdict[str, list[float]] = defaultdict(list)
        self._epoch = ""
        self._saturated_channel: str | None = None
        self._has_failed = self._is_recovered = False

    async def run(self) -> ChunkResult:
        """Process items until all are settled or it is time to report, and return the states of the settled ones."""
        first_item = self.items[self.chunk.items[0]]
        if first_item.is_ordered and not first_item.send_at:
            await self._hand_over_ordered_items()
        else:
            with start_span("send_chunk", self.items.batch.traceparent, key=self._info.workflow_id):
                await self._send_unordered_items()
        self._record_metrics()
        return ChunkResult(group_items(self._item_states), self._epoch, self._is_recovered, self._saturated_channel)

    def _record_metrics(self) -> None:
        for channel, durations in self._durations_by_channel.items():
            metrics.ATTEMPTS.add(len(durations), channel=channel, outcome=Kind.SENT.value)
            metrics.ATTEMPT_TIME.add(sum(durations), channel=channel)
            for duration_seconds in durations:
                metrics.ATTEMPT_SECONDS.record(duration_seconds, {"channel": channel})
        states = self._item_states.values()
        counts = Counter("handed_over" if state.has_workflow else state.status.value for state in states)
        for channel, count in Counter(state.channel or "" for state in states if state.duplicate).items():
            metrics.ATTEMPTS.add(count, channel=channel, outcome="deduplicated")
            counts["deduplicated"] += count
        metrics.ACCEPTED.add(len(states) - counts["handed_over"], form="item")
        log_event("chunk", key=self._info.workflow_id, agent=self._agent_id, items=counts)

    def _should_stop(self) -> bool:
        has_enough = len(self._item_states) >= max(MIN_REPORTED_ITEMS, len(self.chunk.items) // 20)
        if has_enough and not self._report_at:
            self._report_at = time.monotonic() + REPORT_AFTER_SECONDS
        is_report_due = time.monotonic() > (self._report_at or math.inf)
        return self._has_failed or is_report_due or activity.is_cancelled() or activity.is_worker_shutdown()

    def _has_work(self) -> bool:
        return bool(self._pending) and not self._saturated_channel and not self._should_stop()

    def _is_stuck(self) -> bool:
        return time.monotonic() - self._progressed_at > self._live_config.config.escalation.stuck_after

    def _load_item(self, index: int) -> _ChunkItem:
        request = self.items[index]
        return _ChunkItem(index, request, derive_delivery_id(self._agent_id, request.envelope_id))

    async def _hand_over_ordered_items(self) -> None:
        """Start each item's workflow in order, at the position that its thread has reserved for the batch."""
        items, run_id = [*map(self._load_item, self.chunk.items)], self._info.workflow_run_id
        items_by_thread: dict[str, list[_ChunkItem]] = {}
        for item in items:
            items_by_thread.setdefault(item.request.thread_id or "", []).append(item)
        started_keys = await self._find_started_keys(items) if self.chunk.cancelled else set()

        async def hand_over_thread(thread_id: str) -> None:
            for item in items_by_thread[thread_id]:
                if self.chunk.cancelled and item.request.envelope_id not in started_keys:
                    self._item_states[item.index] = _CANCELLED
                elif self._should_stop():
                    return
                else:
                    await self._start_item_workflow(item)
            release = QueueEntry(self._info.workflow_id, run_id, version=1, ordered_channels=[], batch_run_id=run_id)
            await self.requests.threads.signal_thread(ThreadUpdate(self._agent_id, thread_id, release))

        await run_concurrently(items_by_thread, hand_over_thread)

    async def _find_started_keys(self, items: list[_ChunkItem]) -> set[str]:
        keys = [item.request.envelope_id for item in items]
        return set(await self.requests.batches.find_item_workflows(self._agent_id, keys))

    async def _send_unordered_items(self) -> None:
        chunk = self.chunk
        if chunk.cancelled and chunk.interrupted_at is None:
            self._item_states = dict.fromkeys(chunk.items, _CANCELLED)
            return
        items = [self._load_item(index) for index in chunk.items]
        self._pending = {item.delivery_id: item for item in items}
        started_keys = await self._find_started_keys(items)
        await run_concurrently((item for item in items if can_send_without_workflow(item.request)), self._plan_item)
        for item in items:
            if item.request.envelope_id in started_keys:
                self._queue_for_workflow(item)
        while self._has_work():
            try:
                self._epoch = await self._ledger.get_epoch()
                if self._epoch != chunk.epoch and not (chunk.interrupted_at or chunk.has_seen_new_epoch):
                    break  # the workflow must first record which epoch will hold the evidence
                await self._process_pending_items()
            except RedisUnavailable:
                if chunk.cancelled or self._is_stuck():
                    for item in list(self._pending.values()):
                        if self._classify_item(item, LedgerRecord(), is_ledger_complete=False):
                            self._queue_for_workflow(item)
            await self._drain_handover_queue()
            if self._has_work():
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
        await self._drain_handover_queue()

    async def _plan_item(self, item: _ChunkItem) -> None:
        try:
            plan = await self.planning.plan_request(item.request, draft_plan=self._plan_cache.draft_plan)
        except (Forbidden, InvalidRequest):
            return
        item.send_input = self._build_send_input(item, plan)
        item.may_have_been_sent_in_bulk = item.send_input is not None or not plan.is_static

    def _build_send_input(self, item: _ChunkItem, plan: Plan) -> SendInput | None:
        if not (target := plan.single_target) or not _supports_bulk(self._live_config.channels.get(target.channel)):
            return None
        envelope = build_envelope(item.request)
        envelope.priority = plan.envelope.priority
        message = item.delivery_id, envelope, target.channel, target.to, target.trusted_to, item.request.payload
        attempt_id = f"{self._info.workflow_run_id}/{self._info.activity_id}"
        return SendInput(*message, attempt_id=attempt_id, not_after=plan.expires_at)

    async def _process_pending_items(self) -> None:
        """Look up every pending item in the ledger, and send those that have no record."""
        items, senders = list(self._pending.values()), {}
        records, is_ledger_complete = await self._read_ledger(items)
        for item, record in zip(items, records, strict=True):
            is_from_other_batch = record.item_ref and not self._is_from_this_batch(record)
            earlier_request = is_from_other_batch and await self.requests.items.find_by_item_ref(record.item_ref)
            if earlier_request and compute_hash(earlier_request.to_stored_dict()) != compute_hash(
                item.request.to_stored_dict()
            ):
                log_warning("submit", key=item.request.envelope_id, agent=self._agent_id, outcome="key_reused")
                self._settle_item(item, _KEY_REUSED)
            elif send_input := self._classify_item(item, record, is_ledger_complete):
                if (channel := send_input.channel) not in senders:
                    senders[channel] = BulkSender(self.redis, self._live_config.channels[channel], self._send_item)
                senders[channel].queue.append(send_input)
        self._is_recovered = is_ledger_complete
        send_task = asyncio.gather(*map(self._run_bulk_sender, senders.values()))
        try:
            while not send_task.done():
                await self._drain_handover_queue()
                await asyncio.wait([send_task], timeout=POLL_INTERVAL_SECONDS)
        except BaseException:
            self._has_failed = True
            raise
        finally:
            await send_task
        self._saturated_channel = next((channel for channel, sender in senders.items() if sender.was_rejected), None)

    async def _read_ledger(self, items: list[_ChunkItem]) -> tuple[list[LedgerRecord], bool]:
        """Return the records of `items`, and whether a missing record proves that this chunk made no attempt."""
        chunk = self.chunk
        needs_rebuild = not chunk.cancelled and any(map(self._must_not_repeat, items))
        for _ in range(2):
            if needs_rebuild:
                await self.rebuilder.ensure_rebuilt(self._agent_id, self._epoch, self._info.workflow_id)
            records = await self._ledger.get_records([item.delivery_id for item in items])
            # Read afterwards, to detect a ledger that was lost just before the records were read.
            previous_epoch, self._epoch = self._epoch, await self._ledger.get_epoch()
            if previous_epoch == self._epoch:
                break
        has_expired = time.time() - (chunk.interrupted_at or math.inf) >= RETENTION_SECONDS
        return records, self._ledger.can_prove_absence and chunk.epoch == self._epoch and not has_expired

    def _must_not_repeat(self, item: _ChunkItem) -> bool:
        """Return whether an earlier batch may have sent `item` to a receiver that is not known to deduplicate."""
        channel = self._live_config.channels.get(item.send_input.channel) if item.send_input else None
        deduplicates = channel and channel.settings.dedup_window >= RETENTION_SECONDS
        return not deduplicates and can_send_without_workflow(item.request)

    async def _run_bulk_sender(self, sender: BulkSender) -> None:
        queued = list(sender.queue)
        try:
            with suppress(RedisUnavailable):
                await sender.drain_queue(lambda: self._should_stop() or self._is_stuck())
        finally:
            await self._ledger.flush()
        if self._is_stuck() and not self._should_stop():
            # Their own workflows escalate to an operator if the wait continues.
            for send_input in queued:
                if item := self._pending.get(send_input.delivery_id):
                    self._queue_for_workflow(item)

    def _is_from_this_batch(self, record: LedgerRecord) -> bool:
        return record.item_ref.partition(" ")[2] == self._info.workflow_id

    def _classify_item(self, item: _ChunkItem, record: LedgerRecord, is_ledger_complete: bool) -> SendInput | None:
        """Settle `item` or queue it for a workflow, according to its `record`; or return its attempt, to make now."""
        chunk = self.chunk
        if record.item_ref and record.state == Kind.SENT:
            is_duplicate = not self._is_from_this_batch(record)
            self._settle_item(item, ItemGroup(Status.DELIVERED, [], record.channel, duplicate=is_duplicate))
        elif record.item_ref and record.state in ("sending", Kind.UNKNOWN):
            channel = self._live_config.channels.get(record.channel or "")
            attempt_deadline = (
                record.attempted_at + (channel.settings.timeout if channel else 0) + ATTEMPT_OVERHEAD_SECONDS
            )
            if record.state == Kind.UNKNOWN or self._is_from_this_batch(record) or time.time() > attempt_deadline:
                self._queue_for_workflow(item, record.attempted_at)
        elif not record.state and chunk.interrupted_at and not is_ledger_complete and item.may_have_been_sent_in_bulk:
            self._queue_for_workflow(item, chunk.interrupted_at)
        elif chunk.cancelled:
            self._settle_item(item, _CANCELLED)
        elif record.state or not item.send_input:
            self._queue_for_workflow(item)
        else:
            return item.send_input
        return None

    async def _send_item(self, send_input: SendInput, channel: Channel[Any]) -> Kind | None:
        """Attempt one item. If the ledger is unavailable or already has a record, it stays pending."""
        item = self._pending[send_input.delivery_id]
        try:
            result = await self.sender.send_batch_item(send_input, channel, f"{item.index} {self._info.workflow_id}")
        except RedisUnavailable:
            item.was_attempted = False
            return None
        completed = result if isinstance(result, Completed) else None
        item.was_attempted, kind = completed is not None, completed.outcome.kind if completed else None
        if completed and completed.deduplicated:
            return kind
        self._progressed_at = time.monotonic()
        if completed and kind is Kind.SENT:
            self._durations_by_channel[channel.name].append(completed.duration_seconds)
            self._settle_item(item, _get_delivered_state(channel.name))
        else:
            record_attempt_metrics(send_input, result)
            self._queue_for_workflow(
                item, time.time() - completed.duration_seconds if completed and kind is Kind.UNKNOWN else None
            )
        return kind

    def _settle_item(self, item: _ChunkItem, state: ItemGroup) -> None:
        self._pending.pop(item.delivery_id, None)
        self._item_states[item.index] = state

    def _queue_for_workflow(self, item: _ChunkItem, outcome_unknown_since: float | None = None) -> None:
        del self._pending[item.delivery_id]
        item.outcome_unknown_since = outcome_unknown_since
        self._handover_queue.append(item)

    async def _drain_handover_queue(self) -> None:
        async def hand_over_item(item: _ChunkItem) -> None:
            # An attempted item cannot be left to a later run, whose ledger might have no record of it.
            if item.outcome_unknown_since or item.was_attempted or not self._should_stop():
                await self._start_item_workflow(item)

        items, self._handover_queue = self._handover_queue, []
        await run_concurrently(items, hand_over_item)

    async def _start_item_workflow(self, item: _ChunkItem) -> None:
        handover = BatchHandover(self._info.workflow_run_id, item.outcome_unknown_since)
        try:
            with use_traceparent(self.items.batch.traceparent):
                await self.requests.submitter.submit_request(item.request, handover=handover)
        except KeyReused:
            self._item_states[item.index] = _KEY_REUSED
        else:
            self._item_states[item.index] = _HANDED_OVER


@cache
def _get_delivered_state(channel: str) -> ItemGroup:
    return ItemGroup(Status.DELIVERED, [], channel)
