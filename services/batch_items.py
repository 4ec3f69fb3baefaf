"""Finds the items of batches: by index in the batch's history, and by key through the ledger."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from cachetools import TTLCache
from temporalio.client import Client

from ..core.batch import Batch, BatchItems
from ..core.delivery import Kind
from ..core.errors import NotFound
from ..core.ids import derive_delivery_id
from ..core.request import Request
from ..core.serialization import convert_to_type
from ..core.status import Status
from ..core.views import RequestView, TimelineEntry, format_timestamp
from ..stores.redis.connection import RedisUnavailable
from ..stores.redis.ledger import Ledger, LedgerRecord
from ..stores.temporal.history import get_workflow_input


@dataclass
class BulkItem:
    """An item that was attempted in bulk, and so has no workflow of its own."""

    request: Request
    batch_key: str
    ledger_record: LedgerRecord

    def build_view(self) -> RequestView:
        """Return the view that a request workflow would give, from the ledger's record."""
        request, record, is_sent = self.request, self.ledger_record, self.ledger_record.state == Kind.SENT
        status, at = Status.DELIVERED if is_sent else Status.SENDING, format_timestamp(record.attempted_at)
        view = RequestView(request.envelope_id, status, request.agent_id, None, request.task_id, request.priority)
        view.channel, view.accepted_at, view.closed, view.attempts = record.channel, at, is_sent, 1
        view.response = record.outcome.response if record.outcome else None
        view.timeline = [
            TimelineEntry(at, "accepted", f"in the batch {self.batch_key}"),
            TimelineEntry(at, status, "", record.channel),
        ]
        return view


class BatchItemFinder:
    """Without a `ledger`, as in a client, it cannot find an item by its key."""

    def __init__(self, client: Client, ledger: Ledger | None, list_agent_ids: Callable[[], Iterable[str]]) -> None:
        self._client = client
        self.ledger = ledger
        self._list_agent_ids = list_agent_ids
        self._cache: TTLCache[str, BatchItems] = TTLCache(maxsize=16, ttl=120)
        self._load_lock = asyncio.Lock()

    async def get_batch_items(self, key: str) -> BatchItems:
        """Return the items of the batch `key`, from a cache or its history. Raises `NotFound` or `Unavailable`."""
        if not (items := self._cache.get(key)):
            async with self._load_lock:
                if not (items := self._cache.get(key)):
                    batch = convert_to_type(await get_workflow_input(self._client, key), Batch)
                    items = self._cache[key] = BatchItems(batch)
        return items

    async def find_by_item_ref(self, item_ref: str) -> Request | None:
        """Return the item that the ledger's `item_ref` refers to, or None if its batch is past retention."""
        index, _, batch_key = item_ref.partition(" ")
        with suppress(NotFound):
            return (await self.get_batch_items(batch_key))[int(index)]
        return None

    async def find_by_key(self, key: str, agent_id: str | None) -> BulkItem | None:
        """Return the bulk item `key` of `agent_id`, or of any agent. None if there is none, or Redis is unavailable."""
        delivery_ids = [derive_delivery_id(name, key) for name in ([agent_id] if agent_id else self._list_agent_ids())]
        with suppress(RedisUnavailable):
            for record in await self.ledger.get_records(delivery_ids, with_outcomes=True) if self.ledger else []:
                if record.item_ref and (request := await self.find_by_item_ref(record.item_ref)):
                    return BulkItem(request, record.item_ref.partition(" ")[2], record)
        return None
