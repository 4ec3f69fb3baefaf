"""The timeline of a request or a batch."""

from typing import Any

from temporalio import workflow

from ..core.views import TimelineEntry, format_timestamp

MAX_ENTRIES = 600
MAX_DETAIL_LENGTH = 1000


class Timeline:
    """Keeps at most `MAX_ENTRIES` entries: the first and the latest, with a note of how many are omitted."""

    def __init__(self) -> None:
        self.entries: list[TimelineEntry] = []
        self._omitted_count = 0

    def add(self, event: str, detail: str = "", at: float | None = None, **attributes: Any) -> None:
        """Append an entry with the time `at`, by default now. `attributes` are further fields of `TimelineEntry`."""
        time = format_timestamp(at or workflow.time())
        self.entries.append(TimelineEntry(time, event, detail[:MAX_DETAIL_LENGTH], **attributes))
        if len(self.entries) > MAX_ENTRIES:
            middle = MAX_ENTRIES // 2
            self._omitted_count += 1 if self._omitted_count else 2
            gap = TimelineEntry(self.entries[middle].time, "note", f"{self._omitted_count} entries are omitted here")
            self.entries[middle : middle + 2] = [gap]
