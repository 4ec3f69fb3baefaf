"""Reads batches from Temporal: the states of their items, and an agent's recent batches."""

import time
from contextlib import suppress
from dataclasses import dataclass

from ..core import names, search_attributes
from ..core.batch import ItemGroup
from ..core.concurrency import run_concurrently
from ..core.errors import InvalidRequest, NotFound
from ..core.search_attributes import quote_search_value
from ..core.serialization import convert_to_type
from ..core.validation import is_decimal
from ..core.views import MAX_PAGE_SIZE, Item, ItemPage, RequestSummary, format_timestamp
from ..stores.redis.ledger import LedgerRecord
from ..stores.temporal.visibility import RequestIndex, validate_limit, validate_status
from .batch_items import BatchItemFinder, BulkItem
from .request_queries import TERMINATED_REASON, RequestQueries, RequestRecord, build_item_record

KEYS_PER_QUERY = 500


@dataclass
class BatchQueries:
    """Every method raises `Unavailable`."""

    queries: RequestQueries
    index: RequestIndex
    items: BatchItemFinder

    async def find_item_workflows(self, agent_id: str, keys: list[str]) -> dict[str, RequestSummary]:
        """Return the summaries, by key, of those `keys` of `agent_id` that the visibility index has so far."""
        summaries: dict[str, RequestSummary] = {}

        async def describe_workflow(key: str) -> None:
            with suppress(NotFound):
                summaries[key] = (await self.queries.get_workflow_record(key, agent_id)).summary

        # A visibility query cannot match these keys on every database.
        unsearchable_keys = {key for key in keys if search_attributes.encode_search_value(key) != key}
        await run_concurrently(unsearchable_keys, describe_workflow)
        keys = [key for key in keys if key not in unsearchable_keys]
        for start in range(0, len(keys), KEYS_PER_QUERY):
            key_list = ", ".join(map(quote_search_value, keys[start : start + KEYS_PER_QUERY]))
            query = f"WorkflowId IN ({key_list}) AND {search_attributes.AGENT} = {quote_search_value(agent_id)}"
            async for summary in self.index.iterate_requests(query, workflow_types=()):
                summaries[summary.envelope_id] = summary
        return summaries

    async def search_for_item(self, key: str, agent_id: str, max_age_seconds: float) -> RequestRecord | None:
        """Find an item `key` that the ledger has lost. This is slow: it reads every batch in `list_recent_keys`."""
        for batch_key in await self.list_recent_keys(agent_id, max_age_seconds):
            items = await self.items.get_batch_items(batch_key)
            for index in range(len(items.batch.messages)):
                if items.get_key(index) == key:
                    return build_item_record(BulkItem(items[index], batch_key, LedgerRecord()))
        return None

    async def list_recent_keys(self, agent_id: str, max_age_seconds: float, started_before: float = 0) -> list[str]:
        """Return the keys of an agent's batches that are open or closed within `max_age_seconds`, newest first."""
        query = f"{search_attributes.AGENT} = {quote_search_value(agent_id)}"
        closed_after = format_timestamp(time.time() - max_age_seconds)
        query += f" AND (ExecutionStatus = 'Running' OR CloseTime > '{closed_after}')"
        query += f" AND StartTime < '{format_timestamp(started_before)}'" if started_before else ""
        return [summary.envelope_id async for summary in self.index.iterate_requests(query, (names.BATCH_WORKFLOW,))]

    async def get_item_groups(self, batch: RequestRecord) -> list[ItemGroup] | None:
        """Return the states of the items of `batch`, or None if its workflow was terminated."""
        if batch.closed_at and not batch.has_result:
            return None
        result = await self.queries.query_or_get_result(batch, names.ITEMS_QUERY)
        return convert_to_type(result["groups"] if batch.has_result else result, list[ItemGroup])

    async def list_items(
        self, key: str, agent_id: str | None, status: str | None, limit: int, cursor: str | None
    ) -> ItemPage:
        """Return a page of the items of the batch `key`, in order, and only those in `status` if that is set.

        Raises `InvalidRequest` for an invalid argument, and `NotFound` if `agent_id` has no such batch.
        """
        validate_limit(limit)
        validate_status(status)
        if cursor and not is_decimal(cursor, max_length=8):
            raise InvalidRequest("cursor: must come from an earlier page")
        record = await self.queries.get_record(key, agent_id)
        if not record.is_batch or (groups := await self.get_item_groups(record)) is None:
            reason = TERMINATED_REASON if record.is_batch else "it is not a batch"
            raise NotFound(f"the request {key!r} has no list of items: {reason}")
        indexed_groups = sorted(((index, group) for group in groups for index in group.items), key=lambda pair: pair[0])
        items = await self.items.get_batch_items(key)
        page: list[Item] = []
        for start in range(int(cursor or 0), len(indexed_groups), MAX_PAGE_SIZE):
            chunk = indexed_groups[start : start + MAX_PAGE_SIZE]
            open_keys = [items.get_key(index) for index, group in chunk if group.has_workflow and not group.closed]
            summaries = await self.find_item_workflows(record.owner.agent_id, open_keys)
            for index, group in chunk:
                item = Item(items.get_key(index), group.status, group.channel, group.detail, group.duplicate)
                if summary := summaries.get(item.envelope_id):
                    item.status, item.channel = summary.status, summary.channel
                if not status or item.status == status:
                    if len(page) == limit:
                        return ItemPage(page, str(index))
                    page.append(item)
        return ItemPage(page)
