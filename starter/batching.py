"""Splits a stream of messages into batches, and merges the statuses of those batches."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from ..core.errors import InvalidRequest
from ..core.ids import compute_hash
from ..core.status import Status
from ..core.validation import MAX_BATCH_ITEMS, MAX_REQUEST_BYTES
from ..core.views import RequestView

_RESERVED_ID_BYTES = 1000
# Each thread is signalled before its batch is acknowledged, and that must finish within the call's timeout.
_MAX_THREAD_COUNT = 200
_MAX_DERIVED_KEY_COUNT = 100
_encode_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass
class OutgoingBatch:
    """One batch of a stream, before it is submitted."""

    body: dict[str, Any]
    key: str | None
    start_index: int  # of its first message in the stream

    def iterate_candidate_keys(self) -> Iterator[str]:
        """Yield `key` alone if it is set; otherwise the keys derived from `body`, to try until one is free."""
        base_key = self.key or f"batch-{compute_hash(self.body)}"
        yield base_key
        yield from (f"{base_key}-{number}" for number in range(2, 0 if self.key else _MAX_DERIVED_KEY_COUNT))


def format_datetimes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `fields` with each top-level `datetime` in ISO 8601 format."""
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in fields.items()}


def _measure_json_bytes(value: object, label: str) -> int:
    """Return the encoded size of `value`, including one separator."""
    try:
        return len(_encode_compact_json(value).encode()) + 1
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{label} is not JSON: {error}") from None


def split_into_batches(
    messages: Iterable[Mapping[str, Any]], key: str | None, shared_fields: dict[str, Any]
) -> Iterator[OutgoingBatch]:
    """Yield `messages` in batches that have `shared_fields` and the keys `key`, `key.2` and so on.

    The split is deterministic, and only one batch is in memory at a time. Raises `InvalidRequest` on reaching a
    message that is not a JSON object.
    """
    key = shared_fields.pop("envelope_id", key)
    capacity_bytes = MAX_REQUEST_BYTES - _RESERVED_ID_BYTES - _measure_json_bytes(shared_fields, "a shared field")
    items: list[dict[str, Any]] = []
    thread_ids: set[str] = set()
    size_bytes = batch_count = start_index = 0

    def build_batch() -> OutgoingBatch:
        batch_key = f"{key}.{batch_count + 1}" if key and batch_count else key
        return OutgoingBatch(shared_fields | {"messages": items}, batch_key, start_index)

    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InvalidRequest(f"messages.{index}: expected a dict with envelope_id and payload")
        item = format_datetimes(message)
        item_bytes = _measure_json_bytes(item, f"messages.{index}")
        is_full = len(items) == MAX_BATCH_ITEMS or len(thread_ids) == _MAX_THREAD_COUNT
        if items and (is_full or size_bytes + item_bytes > capacity_bytes):
            yield build_batch()
            items, thread_ids, size_bytes, batch_count, start_index = [], set(), 0, batch_count + 1, index
        items.append(item)
        size_bytes += item_bytes
        if thread_id := item.get("thread_id"):
            thread_ids.add(str(thread_id))
    if items:
        yield build_batch()


def merge_batch_views(views: list[RequestView]) -> RequestView:
    """Return the first of `views`, with the status and item counts of them all. No views count as delivered."""
    from ..core.batch import aggregate_status

    if len(views) < 2:
        return views[0] if views else RequestView("", Status.DELIVERED, closed=True, items={})
    counts: Counter[str] = sum((Counter(view.items) for view in views), Counter())
    # A batch has no item counts until a worker has answered its query, so its own status is counted instead.
    status, reason = aggregate_status(counts + Counter(view.status for view in views if not view.items))
    is_closed = all(view.closed for view in views)
    return replace(views[0], status=status, reason=reason, closed=is_closed, items=dict(counts))
