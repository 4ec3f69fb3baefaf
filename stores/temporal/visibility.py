"""Lists requests through Temporal's visibility index, which is eventually consistent."""

import base64
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus

from ...core import names, search_attributes
from ...core.errors import InvalidRequest
from ...core.fields import suggest_name
from ...core.search_attributes import quote_search_value
from ...core.security.encryption import PayloadCipher, UnreadableRecord
from ...core.status import Status
from ...core.views import MAX_PAGE_SIZE, RequestPage, RequestSummary, format_timestamp
from .calls import guard_temporal_call

_DEFAULT_TYPES = (names.REQUEST_WORKFLOW,)
ATTRIBUTES_BY_FILTER = {
    "status": search_attributes.STATUS,
    "agent_id": search_attributes.AGENT,
    "thread_id": search_attributes.THREAD,
    "task_id": search_attributes.TASK,
    "channel": search_attributes.CHANNEL,
    "priority": search_attributes.PRIORITY,
}


def validate_limit(limit: int) -> None:
    """Raise `InvalidRequest` unless `limit` is a valid page size."""
    if not 1 <= limit <= MAX_PAGE_SIZE:
        raise InvalidRequest(f"limit: must be from 1 to {MAX_PAGE_SIZE}")


def validate_status(status: str | None) -> None:
    """Raise `InvalidRequest` if `status` is set and is not a `Status`."""
    if status and status not in set(Status):
        raise InvalidRequest(f"status: there is no {status!r}; {suggest_name(status, map(str, Status))}")


def build_summary(execution: WorkflowExecution) -> RequestSummary:
    """Return the summary of the workflow `execution`. One that ended without completing counts as dropped."""

    def get_attribute(name: str) -> Any:
        values: Sequence[object] = execution.search_attributes.get(name, [])
        return search_attributes.decode_search_value(str(values[0])) if values else None

    was_terminated = execution.status not in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED)
    return RequestSummary(
        execution.id,
        Status.DROPPED if was_terminated else Status(get_attribute(search_attributes.STATUS) or Status.PENDING),
        get_attribute(search_attributes.AGENT),
        format_timestamp(execution.start_time.timestamp()),
        closed=execution.close_time is not None or execution.workflow_type == names.RESTORED_KEY_WORKFLOW,
        thread_id=get_attribute(search_attributes.THREAD),
        task_id=get_attribute(search_attributes.TASK),
        priority=get_attribute(search_attributes.PRIORITY),
        channel=get_attribute(search_attributes.CHANNEL),
    )


async def fetch_execution_page(
    client: Client, cipher: PayloadCipher, query: str, limit: int, cursor: str | None
) -> tuple[Sequence[WorkflowExecution], str | None]:
    """Return up to `limit` executions that match `query` from `cursor` on, and the next page's encrypted cursor.

    Raises `InvalidRequest` for an invalid `limit` or `cursor`.
    """
    validate_limit(limit)
    try:
        token = cipher.decrypt(base64.urlsafe_b64decode(cursor)) if cursor else None
    except (ValueError, UnreadableRecord):
        raise InvalidRequest("cursor: must come from an earlier page") from None
    page = client.list_workflows(query, page_size=limit, next_page_token=token)
    async with guard_temporal_call("namespace"):
        await page.fetch_next_page()
    token = page.next_page_token
    return page.current_page or [], base64.urlsafe_b64encode(cipher.encrypt(token)).decode() if token else None


@dataclass
class RequestIndex:
    """`cipher` encrypts the page cursors. Every method raises `Unavailable`."""

    client: Client
    cipher: PayloadCipher

    async def list_requests(
        self, filters: dict[str, str | None], limit: int = 100, cursor: str | None = None
    ) -> RequestPage:
        """Return a page of the requests and batches that match `filters`, newest first. Raises `InvalidRequest`."""
        active_filters = {name: value for name, value in filters.items() if value}
        for name in active_filters.keys() - ATTRIBUTES_BY_FILTER.keys():
            raise InvalidRequest(f"there is no filter {name!r}; {suggest_name(name, ATTRIBUTES_BY_FILTER)}")
        validate_status(active_filters.get("status"))
        conditions = [
            f"{ATTRIBUTES_BY_FILTER[name]} = {quote_search_value(value)}" for name, value in active_filters.items()
        ]
        return await self.search_requests(
            " AND ".join(conditions), limit, cursor, (names.REQUEST_WORKFLOW, names.BATCH_WORKFLOW)
        )

    async def search_requests(
        self, query: str, limit: int, cursor: str | None = None, workflow_types: Sequence[str] = _DEFAULT_TYPES
    ) -> RequestPage:
        """Return a page of the workflows of `workflow_types`, or of any type if that is empty, that match `query`."""
        type_list = ", ".join(map(quote_search_value, workflow_types))
        query = " AND ".join(filter(None, (type_list and f"WorkflowType IN ({type_list})", query)))
        executions, next_cursor = await fetch_execution_page(self.client, self.cipher, query, limit, cursor)
        return RequestPage([*map(build_summary, executions)], next_cursor)

    async def iterate_requests(
        self, query: str, workflow_types: Sequence[str] = _DEFAULT_TYPES
    ) -> AsyncIterator[RequestSummary]:
        """Yield the results of `search_requests`, from all pages."""
        cursor = None
        while True:
            page = await self.search_requests(query, MAX_PAGE_SIZE, cursor, workflow_types)
            for summary in page.requests:
                yield summary
            if not (cursor := page.cursor):
                return
