"""The page of one thread, as a conversation: the agent's messages, the replies and callbacks, and the decisions."""

from dataclasses import dataclass
from typing import Any, Literal

from fastapi import Response

from ...core.errors import NotFound, Unavailable
from ...core.threads import Event
from ...starter.backends.temporal import validate_identifier
from ...stores.temporal.threads import ThreadStore
from .page_context import PageContextDependency, create_page_router
from .request_pages import RequestDetails, list_request_details

router = create_page_router()

PAGE_SIZE, MAX_EVENT_PAGE_COUNT = 30, 20


@dataclass
class ConversationEntry:
    """One row. By `type`, `item` is a `RequestDetails`, an `Event`, a `TimelineEntry` or a `RequestView`."""

    time: str
    type: Literal["sent", "received", "vote", "outcome"]
    item: Any


def _build_entries(details: RequestDetails) -> list[ConversationEntry]:
    view = details.view
    entries = [ConversationEntry(view.accepted_at or "", "sent", details)]
    entries += [ConversationEntry(entry.time, "vote", entry) for entry in view.timeline if entry.event == "vote"]
    if view.closed and view.timeline and (view.status != "delivered" or len(entries) > 1):
        entries.append(ConversationEntry(view.timeline[-1].time, "outcome", view))
    return entries


async def _read_inbound_events(threads: ThreadStore, agent_id: str, thread_id: str) -> tuple[list[Event], str | None]:
    """Return the thread's callbacks and replies, and a warning if some are missing."""
    events: list[Event] = []
    cursor = None
    for _ in range(MAX_EVENT_PAGE_COUNT):
        try:
            page = await threads.read_events(agent_id, thread_id, cursor, mark_read=False)
        except Unavailable:
            return events, "No worker responded, so replies and callbacks are missing."
        if not page.events:
            return events, None
        events += [event for event in page.events if event.type in ("callback", "reply")]
        cursor = page.cursor
    return events, "This thread is long, and its latest replies are left out. The events API has them all."


@router.api_route("/threads/{agent_id:text}/{thread_id:text}", methods=["GET", "POST"])
async def show_thread(
    agent_id: str, thread_id: str, context: PageContextDependency, cursor: str = "", until: str = ""
) -> Response:
    """Render the requests from `cursor` on, and the events before `until`. A POST reveals personal data."""
    requests = context.container.requests
    filters: dict[str, str | None] = {
        "agent_id": validate_identifier(agent_id, "agent"),
        "thread_id": validate_identifier(thread_id, "thread"),
    }
    page = await requests.index.list_requests(filters, PAGE_SIZE, cursor)
    events, warning = await _read_inbound_events(requests.threads, agent_id, thread_id)
    if not page.requests and not events:
        raise NotFound(f"{agent_id} has no thread {thread_id!r}")
    if context.is_post:
        await context.container.audit.record_entry(context.person, "reveal", thread_id, f"the thread of {agent_id}")
    since = min(summary.accepted_at for summary in page.requests) if page.cursor and page.requests else ""
    entries = [e for details in await list_request_details(requests.queries, page) for e in _build_entries(details)]
    events = [event for event in events if event.time >= since and (not until or event.time < until)]
    entries += [ConversationEntry(event.time, "received", event) for event in events]
    return context.render_page(
        "thread",
        agent_id=agent_id,
        thread_id=thread_id,
        entries=sorted(entries, key=lambda entry: (entry.time, entry.type == "outcome")),
        earlier_url=page.cursor and context.build_url("threads", agent_id, thread_id, cursor=page.cursor, until=since),
        warning=warning,
        is_revealed=context.is_post,
    )
