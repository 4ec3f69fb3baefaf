"""A thread's events: each stored once, in order, and retained until it is read."""

from functools import cached_property

from msgspec import Struct, field

from ...core.ids import compute_hash
from ...core.serialization import encode_json
from ...core.threads import EventRecord, EventSlice, PushResult
from ...core.validation import HOUR_SECONDS
from ...core.views import format_timestamp

RETENTION_SECONDS = 72 * HOUR_SECONDS
MAX_SEEN_HASHES, HASH_LENGTH = 50_000, 14
MAX_PAGE_EVENTS, MAX_PAGE_BYTES = 1000, 400_000


def get_cursor(record: EventRecord) -> int:
    """Return the cursor of the event in `record`, as a number."""
    return int(record.event.cursor)


def take_first_page(records: list[EventRecord], max_events: int = MAX_PAGE_EVENTS) -> list[EventRecord]:
    """Return up to `max_events` of the first `records`, ending with the one that exceeds `MAX_PAGE_BYTES`."""
    size_bytes = 0
    for index, record in enumerate(records[:max_events]):
        if size_bytes > MAX_PAGE_BYTES:
            return records[:index]
        size_bytes += len(encode_json(record))
    return records[:max_events]


class EventPageRef(Struct):
    """A page workflow, whose input holds the events up to `last_cursor`."""

    workflow_id: str
    last_cursor: int = field(name="last")
    read_at: float | None = None


class EventLog(Struct, dict=True):
    """The events of one thread: the `recent` ones inline, and the older ones in `pages`."""

    recent: list[EventRecord] = []
    pages: list[EventPageRef] = []
    seen_hashes_by_hour: dict[str, list[str]] = field(name="seen", default={})  # of the event IDs
    last_cursor: int = field(name="last", default=0)
    read_cursor: int = field(name="read", default=0)
    pushed_cursor: int = field(name="pushed", default=0)
    last_unpushed_cursor: int = field(name="kept", default=0)  # the last event that only polling can read

    @cached_property
    def _seen_hashes(self) -> set[str]:
        return {event_hash for hashes in self.seen_hashes_by_hour.values() for event_hash in hashes}

    def is_duplicate(self, record: EventRecord) -> bool:
        """Return whether an event with the ID of `record` was added before."""
        return compute_hash(record.event.event_id, HASH_LENGTH) in self._seen_hashes

    def add(self, record: EventRecord, now: float) -> None:
        """Append `record`, and give its event a cursor and the time `now`."""
        event_hash = compute_hash(record.event.event_id, HASH_LENGTH)
        self._seen_hashes.add(event_hash)
        self.seen_hashes_by_hour.setdefault(str(int(now // HOUR_SECONDS)), []).append(event_hash)
        is_all_pushed = self.pushed_cursor == self.last_cursor
        # Cursors derive from the time, so they keep increasing when a thread closes and opens again.
        self.last_cursor = max(self.last_cursor + 1, int(now * 1000) * 1000)
        record.event.cursor, record.event.time = str(self.last_cursor), format_timestamp(now)
        self.recent.append(record)
        if is_all_pushed and not (record.push or record.callback_url):
            self.pushed_cursor = self.last_unpushed_cursor = self.last_cursor

    def get_events_after(self, cursor: int, limit: int = MAX_PAGE_EVENTS) -> EventSlice:
        """Return the page workflow that holds the event after `cursor`, or else up to `limit` recent events."""
        if page := next((page for page in self.pages if page.last_cursor > cursor), None):
            return EventSlice(page_workflow_id=page.workflow_id, read_cursor=self.read_cursor)
        records = take_first_page([record for record in self.recent if get_cursor(record) > cursor], limit)
        return EventSlice(records, read_cursor=self.read_cursor)

    def mark_read(self, cursor: int) -> None:
        """Record that polling has read up to `cursor`. Pushed events count as read once no earlier one is unread."""
        self.read_cursor = max(self.read_cursor, min(cursor, self.last_cursor))
        if self.last_unpushed_cursor <= self.read_cursor:
            self.read_cursor = max(self.read_cursor, self.pushed_cursor)

    def mark_pushed(self, result: PushResult) -> None:
        """Advance the cursors by the `result` of a push."""
        self.pushed_cursor = max(self.pushed_cursor, result.cursor)
        self.last_unpushed_cursor = max(self.last_unpushed_cursor, result.last_unpushed_cursor)
        self.mark_read(0)

    def take_finished_pages(self, now: float) -> list[EventPageRef]:
        """Return each page once, when all its events have been read and pushed, and mark it as read at `now`."""
        finished_cursor = min(self.read_cursor, self.pushed_cursor)
        finished_pages = [page for page in self.pages if not page.read_at and page.last_cursor <= finished_cursor]
        for page in finished_pages:
            page.read_at = now
        return finished_pages

    def prune_expired(self, now: float) -> None:
        """Drop old hashes and finished pages. A finished page has closed, so Temporal's retention deletes it."""
        cutoff = now - RETENTION_SECONDS
        self.pages = [page for page in self.pages if not page.read_at or page.read_at > cutoff + HOUR_SECONDS]
        self.seen_hashes_by_hour = {
            hour: hashes for hour, hashes in self.seen_hashes_by_hour.items() if (int(hour) + 1) * HOUR_SECONDS > cutoff
        }
        excess_count = sum(map(len, self.seen_hashes_by_hour.values())) - MAX_SEEN_HASHES
        for hashes in self.seen_hashes_by_hour.values():
            if excess_count > 0:
                hashes[:], excess_count = hashes[excess_count:], excess_count - len(hashes)
