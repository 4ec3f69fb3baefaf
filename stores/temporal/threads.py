"""Signals thread workflows, and reads their events."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import Client, WorkflowExecutionStatus

from ...core import names, search_attributes
from ...core.errors import InvalidRequest, NotFound
from ...core.ids import derive_thread_workflow_id
from ...core.serialization import convert_to_type
from ...core.threads import EventList, EventRecord, EventSlice, ThreadUpdate
from ...core.validation import is_decimal
from .calls import QUERY_TIMEOUT_SECONDS, find_workflow, guard_temporal_call, signal_with_retry
from .history import get_workflow_input
from .workarounds import query_with_retry


@dataclass
class ThreadStore:
    """Every method raises `Unavailable`."""

    client: Client
    task_queue: str

    async def signal_thread(self, update: ThreadUpdate) -> None:
        """Signal `update` to its thread, starting that if needed. On return it is durable, even without a worker."""
        async with guard_temporal_call("thread"):
            await signal_with_retry(
                self.client.start_workflow,
                names.THREAD_WORKFLOW,
                {"agent_id": update.agent_id, "thread_id": update.thread_id},
                id=derive_thread_workflow_id(update.agent_id, update.thread_id),
                task_queue=self.task_queue,
                search_attributes={
                    search_attributes.AGENT: [update.agent_id],
                    search_attributes.THREAD: [search_attributes.encode_search_value(update.thread_id)],
                },
                start_signal=names.THREAD_UPDATE,
                start_signal_args=[update],
            )

    async def list_channels(self, agent_id: str, thread_id: str) -> list[str]:
        """Return the channels that an agent's thread has used, or none if the thread does not exist."""
        description = await find_workflow(self.client, derive_thread_workflow_id(agent_id, thread_id))
        return [*map(str, description.search_attributes.get(search_attributes.CHANNEL, []))] if description else []

    async def load_records(self, event_slice: EventSlice, after: int) -> list[EventRecord]:
        """Return the records of `event_slice` that follow the cursor `after`, reading its page if it names one."""
        records = event_slice.records
        if page_id := event_slice.page_workflow_id:
            records = convert_to_type(await get_workflow_input(self.client, page_id), list[EventRecord])
        return [record for record in records if int(record.event.cursor) > after]

    async def read_events(
        self, agent_id: str, thread_id: str, after: str | None = None, wait: float = 0, mark_read: bool = True
    ) -> EventList:
        """Return the events that follow the cursor `after`, waiting up to `wait` seconds for the first.

        With `mark_read`, the events up to `after` count as read. Raises `InvalidRequest` for a malformed cursor.
        """
        if after and not is_decimal(after, max_length=18):
            raise InvalidRequest("after: must be a cursor from an earlier response")
        cursor, workflow_id = int(after or 0), derive_thread_workflow_id(agent_id, thread_id)
        records = await self._query_records(workflow_id, cursor, mark_read)
        if not records and wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    records = await self._wait_for_records(workflow_id, cursor)
        return EventList([record.event for record in records], records[-1].event.cursor if records else str(cursor))

    async def _query_records(self, workflow_id: str, cursor: int, mark_read: bool = False) -> list[EventRecord]:
        handle = self.client.get_workflow_handle(workflow_id)
        try:
            async with guard_temporal_call("thread", QUERY_TIMEOUT_SECONDS):
                event_slice = convert_to_type(await query_with_retry(handle, names.EVENTS_QUERY, cursor), EventSlice)
        except NotFound:
            return []
        if mark_read and cursor > event_slice.read_cursor:
            with suppress(NotFound):
                async with guard_temporal_call("thread"):
                    await signal_with_retry(handle.signal, names.MARK_READ, cursor)
        return await self.load_records(event_slice, cursor)

    async def _wait_for_records(self, workflow_id: str, cursor: int) -> list[EventRecord]:
        """Long-poll the thread's history, and query it again after each new signal."""
        handle, poll_seconds = self.client.get_workflow_handle(workflow_id), 0.05
        while True:
            with suppress(NotFound):
                async with guard_temporal_call("thread", None):
                    description = await handle.describe()
                    if records := await self._query_records(workflow_id, cursor):
                        return records
                    if description.status is WorkflowExecutionStatus.RUNNING:
                        run = self.client.get_workflow_handle(workflow_id, run_id=description.run_id)
                        async for event in run.fetch_history_events(wait_new_event=True):
                            is_signal = event.HasField("workflow_execution_signaled_event_attributes")
                            is_new_signal = is_signal and event.event_id > description.history_length
                            if is_new_signal and (records := await self._query_records(workflow_id, cursor)):
                                return records
                        continue
            # Before the thread's first message, there is no history to long-poll.
            await asyncio.sleep(poll_seconds)
            poll_seconds = min(poll_seconds * 1.5, 0.25)
