"""Reads the state of one request, and waits for it to settle."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowQueryFailedError
from temporalio.client import WorkflowHistoryEventFilterType as EventFilter

from ..core import names, search_attributes
from ..core.errors import NotFound, Unavailable
from ..core.ids import compute_hash
from ..core.plan import Ownership, Submission
from ..core.serialization import convert_to_type
from ..core.status import SETTLED_STATUSES
from ..core.views import RequestSummary, RequestView, TimelineEntry
from ..stores.temporal.calls import QUERY_TIMEOUT_SECONDS, guard_temporal_call
from ..stores.temporal.history import get_workflow_input
from ..stores.temporal.visibility import build_summary
from ..stores.temporal.workarounds import query_with_retry
from .batch_items import BatchItemFinder, BulkItem

# How long `get_status` waits for a worker before it returns a partial view.
STATUS_TIMEOUT_SECONDS = 4.0
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.02, 0.5
TERMINATED_REASON = "its workflow was terminated in Temporal"
# As a history encodes the search attribute.
_SETTLED_STATUS_VALUES = {f'["{status}"]'.encode() for status in SETTLED_STATUSES}


@dataclass
class RequestRecord:
    """What is known about a request without querying a worker."""

    summary: RequestSummary
    owner: Ownership
    run_id: str
    closed_at: float | None
    has_result: bool  # its workflow has completed
    channels: list[str]
    is_batch: bool = False
    is_restored: bool = False  # from the archive
    bulk_item: BulkItem | None = None  # set if it was attempted in bulk, and so has no workflow
    history_length: int = 0


@dataclass
class RequestQueries:
    """Methods raise `NotFound` or `Unavailable`. `agent_id` hides other agents' requests; an operator passes None."""

    client: Client
    items: BatchItemFinder

    async def get_record(self, key: str, agent_id: str | None = None) -> RequestRecord:
        """Return the record of the request, batch or bulk item `key`."""
        try:
            return await self.get_workflow_record(key, agent_id)
        except NotFound as error:
            if not self.items.ledger:
                hint = "if it is an item of a batch, ask through the gateway, or list the batch's `items`"
                raise NotFound(f"{error} in Temporal; {hint}") from None
            if not (item := await self.items.find_by_key(key, agent_id)):
                raise
            return build_item_record(item)

    async def get_workflow_record(self, key: str, agent_id: str | None) -> RequestRecord:
        """Return the record of the request or batch `key`, without looking for a bulk item."""
        async with guard_temporal_call(f"request {key!r}"):
            description = await self.client.get_workflow_handle(key).describe()
        owner = await description.memo_value(names.OWNER_MEMO, None)
        if not isinstance(owner, dict) or agent_id not in (None, owner.get("agent_id")):
            raise NotFound(f"there is no request {key!r}")
        record = RequestRecord(
            build_summary(description),
            convert_to_type(owner, Ownership),
            description.run_id,
            description.close_time.timestamp() if description.close_time else None,
            has_result=description.status is WorkflowExecutionStatus.COMPLETED,
            channels=[*map(str, description.search_attributes.get(search_attributes.CHANNEL, []))],
            is_batch=description.workflow_type == names.BATCH_WORKFLOW,
            history_length=description.history_length,
        )
        if closed_at := await description.memo_value(names.CLOSED_AT_MEMO, None):
            record.closed_at, record.summary.closed, record.is_restored = closed_at, True, True
        return record

    async def get_stored_request(self, key: str) -> dict[str, Any]:
        """Return the request or bulk item `key` as it was submitted, in the form of `Request.to_stored_dict`."""
        try:
            return convert_to_type(await get_workflow_input(self.client, key), Submission).request
        except NotFound:
            if item := await self.items.find_by_key(key, None):
                return item.request.to_stored_dict()
            raise

    async def has_different_content(self, key: str, item_ref: str) -> bool:
        """Return whether the content of the request `key` differs from that of the ledger's item `item_ref`."""
        if not (item := await self.items.find_by_item_ref(item_ref)):
            return False
        return compute_hash(item.to_stored_dict()) != (await self.get_record(key)).owner.content_hash

    async def get_status(
        self, key: str, agent_id: str | None = None, wait: float = 0, until_closed: bool = False
    ) -> RequestView:
        """Return the view of the request `key`, or a partial view if no worker responds.

        It first waits up to `wait` seconds for the request to settle, or with `until_closed`, to close.
        """
        record = await self.get_record(key, agent_id)
        if wait and not record.closed_at:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    record = await self._wait_for_bulk_attempt(record)
                    if not record.bulk_item and (view := await self._wait_for_view(record, until_closed)):
                        return view
            record = await self.get_record(key, agent_id)
        try:
            return await self.get_view(record, STATUS_TIMEOUT_SECONDS)
        except Unavailable:
            return _build_partial_view(await self.get_record(key), "no worker answered, so the details are missing")

    async def get_view(self, record: RequestRecord, timeout: float = QUERY_TIMEOUT_SECONDS) -> RequestView:
        """Return the full view of `record`. Raises `Unavailable` if a query takes over `timeout` seconds."""
        if record.bulk_item:
            return record.bulk_item.build_view()
        if record.is_restored:
            archived = await get_workflow_input(self.client, record.summary.envelope_id)
            return convert_to_type(archived["view"], RequestView)
        if record.closed_at and not record.has_result:
            return _build_partial_view(record, TERMINATED_REASON)
        return convert_to_type(await self.query_or_get_result(record, names.STATUS_QUERY, timeout), RequestView)

    async def query_or_get_result(
        self, record: RequestRecord, query: str, timeout: float = QUERY_TIMEOUT_SECONDS
    ) -> Any:
        """Return the result of the workflow of `record`, or until it has one, the result of its `query`."""
        key = record.summary.envelope_id
        handle = self.client.get_workflow_handle(key, run_id=record.run_id)
        try:
            async with guard_temporal_call(f"request {key!r}", timeout):
                return await (handle.result() if record.has_result else query_with_retry(handle, query))
        except WorkflowQueryFailedError:
            raise Unavailable("the worker could not read this request; see its log") from None

    async def _wait_for_bulk_attempt(self, record: RequestRecord) -> RequestRecord:
        """Poll until the item is sent or gets a workflow. Before that, it has no history to long-poll."""
        poll_seconds = MIN_POLL_SECONDS
        while record.bulk_item and not record.closed_at:
            await asyncio.sleep(poll_seconds)
            poll_seconds = min(poll_seconds * 1.5, MAX_POLL_SECONDS)
            record = await self.get_record(record.summary.envelope_id, record.owner.agent_id)
        return record

    async def _wait_for_view(self, record: RequestRecord, until_closed: bool) -> RequestView | None:
        """Long-poll the history, which involves no worker until the request may have settled."""
        may_be_settled = not until_closed and record.summary.status in SETTLED_STATUSES
        if may_be_settled and (view := await self._get_view_if_settled(record)):
            return view
        handle = self.client.get_workflow_handle(record.summary.envelope_id, run_id=record.run_id)
        event_filter = EventFilter.CLOSE_EVENT if until_closed else EventFilter.ALL_EVENT
        history = handle.fetch_history_events(wait_new_event=True, event_filter_type=event_filter)
        while history.current_page is None or history.next_page_token:
            async with guard_temporal_call("request", None):
                await history.fetch_next_page()
            page = history.current_page or []
            if page and page[-1].HasField("workflow_execution_completed_event_attributes"):
                result = page[-1].workflow_execution_completed_event_attributes.result.payloads
                return convert_to_type((await self.client.data_converter.decode(result))[0], RequestView)
            may_be_settled = any(event.event_id > record.history_length and _is_settling_event(event) for event in page)
            if may_be_settled and (view := await self._get_view_if_settled(record)):
                return view
        return None

    async def _get_view_if_settled(self, record: RequestRecord) -> RequestView | None:
        with suppress(Unavailable):
            if (view := await self.get_view(record)).is_settled:
                return view
        return None


def _is_settling_event(event: HistoryEvent) -> bool:
    attributes = event.upsert_workflow_search_attributes_event_attributes.search_attributes.indexed_fields
    return (
        search_attributes.STATUS in attributes and attributes[search_attributes.STATUS].data in _SETTLED_STATUS_VALUES
    )


def build_item_record(item: BulkItem) -> RequestRecord:
    """Return the record of the bulk `item`, which has no run ID."""
    request, view = item.request, item.build_view()
    summary = RequestSummary(**{name: getattr(view, name) for name in RequestSummary.__dataclass_fields__})
    owner = Ownership(request.agent_id, compute_hash(request.to_stored_dict()), None, request.callback_url)
    closed_at = item.ledger_record.attempted_at if view.closed else None
    return RequestRecord(summary, owner, "", closed_at, False, [view.channel or ""], bulk_item=item)


def _build_partial_view(record: RequestRecord, reason: str) -> RequestView:
    summary = record.summary
    timeline = [TimelineEntry(summary.accepted_at, "accepted"), TimelineEntry(summary.accepted_at, "note", reason)]
    return RequestView(**vars(summary), reason=reason, timeline=timeline)
