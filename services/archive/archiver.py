"""Copies closed requests and audit entries from Temporal to the archive.

A run keeps no cursor. It compares the archive with everything that Temporal still holds, so it finds whatever an
earlier run missed because of a crash or a lagging visibility index.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from io import BytesIO
from itertools import islice
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TypeVar

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from ...core import names, search_attributes
from ...core.config.models import Config
from ...core.errors import NotFound, Unavailable
from ...core.ids import encode_canonical_json
from ...core.observability.logs import log_event, log_warning
from ...core.security.encryption import UnreadableRecord
from ...core.serialization import to_builtins
from ...core.status import Status
from ...core.views import RequestView, format_timestamp
from ...stores.archive.records import (
    AUDIT_COLLECTION,
    FORMAT_VERSION,
    REQUEST_COLLECTION,
    Archive,
    ArchiveRecord,
    build_file_name,
    read_records,
)
from ...stores.temporal.calls import guard_temporal_call
from ...stores.temporal.namespace import count_workflows, get_retention_seconds
from ..audit import ENTRIES_QUERY, read_entry
from ..request_queries import TERMINATED_REASON

PAGE_SIZE, MAX_CONCURRENT_READS, TIMEOUT_SECONDS = 1000, 10, 60.0
# By default Temporal allows 10 visibility calls per second. After a burst, the archiver leaves most of them to others.
VISIBILITY_BURST_COUNT, VISIBILITY_INTERVAL_SECONDS = 16, 0.25
HOUR, DAY = timedelta(hours=1), timedelta(days=1)

T = TypeVar("T")
# For a time range: how many of its workflows are archived, and the size of each of its files.
Checkpoint = tuple[int, dict[str, int]]


class ArchiveCollection(NamedTuple):
    """The workflows that match the visibility `query`, filed under `name` by their `time_field`."""

    name: str
    query: str
    time_field: str

    def build_range_query(self, start: datetime | None, end: datetime) -> str:
        """Return the query for its workflows from `start`, if given, to before `end`."""
        start_condition = f" AND {self.time_field} >= '{start.isoformat()}'" if start else ""
        return f"{self.query}{start_condition} AND {self.time_field} < '{end.isoformat()}'"

    def get_time(self, execution: WorkflowExecution) -> datetime:
        """Return the value of `time_field` for `execution`."""
        return (self.time_field == "CloseTime" and execution.close_time) or execution.start_time


_REQUESTS_QUERY = (
    f"WorkflowType IN ('{names.REQUEST_WORKFLOW}', '{names.BATCH_WORKFLOW}') AND ExecutionStatus != 'ContinuedAsNew'"
)
COLLECTIONS = (
    ArchiveCollection(REQUEST_COLLECTION, _REQUESTS_QUERY, "CloseTime"),
    ArchiveCollection(AUDIT_COLLECTION, ENTRIES_QUERY, "StartTime"),
)


class Archiver:
    """One run of the archive for `config`. It calls `heartbeat` regularly while it makes progress."""

    def __init__(self, config: Config, client: Client, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._archive = Archive(config)
        self._storage = self._archive.storage
        self._client = client
        self._heartbeat = heartbeat
        self._visibility_call_count = 0
        self._added_counts = {collection.name: 0 for collection in COLLECTIONS}
        self._errors: list[UnreadableRecord] = []  # one for each record that was skipped

    async def run(self) -> dict[str, int]:
        """Return how many records were added to each collection.

        Raises `Unavailable`, or after archiving everything else, `UnreadableRecord`.
        """
        day_count = int(await get_retention_seconds(self._client) / DAY.total_seconds()) + 3
        end = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) + DAY
        for collection in COLLECTIONS:
            expected_count = await self._count_workflows(collection.build_range_query(None, end))
            await self._sync_range(collection, None, end, DAY, day_count, expected_count)
        log_event("archived", **self._added_counts)
        if self._errors:
            raise UnreadableRecord(f"{self._errors[0]}. Skipped: {len(self._errors)}; the rest is archived")
        return self._added_counts

    async def _sync_range(
        self,
        collection: ArchiveCollection,
        start: datetime | None,
        end: datetime,
        period: timedelta,
        max_periods: int,
        expected_count: int,
    ) -> Checkpoint:
        """Sync one `period` at a time, backwards from `end`, until `expected_count` is reached. Then copy the rest."""
        total_count, all_sizes = 0, dict[str, int]()
        while max_periods and total_count < expected_count:
            end, max_periods = end - period, max_periods - 1
            if end <= datetime.now(UTC):
                count, sizes = await self._sync_period(collection, end, period)
                total_count, all_sizes = total_count + count, all_sizes | sizes
        # Open audit entries outlive retention, and `expected_count` can be out of date.
        count, sizes = await self._copy_workflows(collection, collection.build_range_query(start, end))
        return total_count + count, all_sizes | sizes

    async def _sync_period(self, collection: ArchiveCollection, start: datetime, period: timedelta) -> Checkpoint:
        """Sync a day or an hour, unless Temporal's count and its file sizes still match its stored checkpoint."""
        query = collection.build_range_query(start, start + period)
        if not (count := await self._count_workflows(query)):
            return 0, {}
        prefix = build_file_name(collection.name, start).removesuffix("0000.jsonl" if period == DAY else "00.jsonl")
        checkpoint_name, stored_checkpoint = f"checked/{prefix}all.json", BytesIO()
        await asyncio.to_thread(self._storage.read, checkpoint_name, stored_checkpoint)
        checkpoint = count, await asyncio.to_thread(self._storage.list_sizes, prefix)
        if stored_checkpoint.getvalue() != encode_canonical_json(checkpoint):
            if period == DAY:
                checkpoint = await self._sync_range(collection, start, start + period, HOUR, 24, count)
            else:
                checkpoint = await self._copy_workflows(collection, query)
            await asyncio.to_thread(self._storage.write, checkpoint_name, BytesIO(encode_canonical_json(checkpoint)))
        return checkpoint

    @retry(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_random_exponential(max=4),
        stop=stop_after_attempt(6),
        reraise=True,
    )
    async def _call_visibility(self, call: Callable[[], Awaitable[T]]) -> T:
        self._heartbeat()
        self._visibility_call_count += 1
        await asyncio.sleep(VISIBILITY_INTERVAL_SECONDS if self._visibility_call_count > VISIBILITY_BURST_COUNT else 0)
        async with guard_temporal_call("namespace", TIMEOUT_SECONDS):
            return await call()

    async def _count_workflows(self, query: str) -> int:
        return await self._call_visibility(lambda: count_workflows(self._client, query, TIMEOUT_SECONDS))

    async def _copy_workflows(self, collection: ArchiveCollection, query: str) -> Checkpoint:
        count, sizes = 0, {}
        pages = self._client.list_workflows(query, page_size=PAGE_SIZE)
        while pages.current_page is None or pages.next_page_token:
            await self._call_visibility(pages.fetch_next_page)
            executions_by_file = defaultdict(list)
            for execution in pages.current_page or []:
                executions_by_file[build_file_name(collection.name, collection.get_time(execution))].append(execution)
            for name, executions in executions_by_file.items():
                try:
                    archived, sizes[name] = await self._merge_into_file(collection, name, executions)
                except UnreadableRecord as error:
                    self._errors += [error] * len(executions)
                    continue
                count += len(archived)
                await self._close_audit_workflows(archived)
        return count, sizes

    async def _merge_into_file(
        self, collection: ArchiveCollection, name: str, executions: list[WorkflowExecution]
    ) -> tuple[list[WorkflowExecution], int]:
        """Add the missing `executions` to the file `name`. Return those that it now contains, and its size."""
        with TemporaryFile() as file:
            await asyncio.to_thread(self._storage.read, name, file)
            run_ids = await asyncio.to_thread(lambda: {record.run_id for record in read_records(file, name)})
            initial_count = len(run_ids)
            missing = iter({run.run_id: run for run in executions if run.run_id not in run_ids}.values())
            while chunk := list(islice(missing, MAX_CONCURRENT_READS)):
                self._heartbeat()
                lines = await asyncio.gather(*(self._build_line(collection, execution) for execution in chunk))
                run_ids |= {execution.run_id for execution, line in zip(chunk, lines, strict=True) if line}
                file.writelines(lines)
            size_bytes = file.tell()
            if len(run_ids) > initial_count:
                file.seek(0)
                await asyncio.to_thread(self._storage.write, name, file)
                self._added_counts[collection.name] += len(run_ids) - initial_count
        self._heartbeat()
        return [execution for execution in executions if execution.run_id in run_ids], size_bytes

    async def _build_line(self, collection: ArchiveCollection, execution: WorkflowExecution) -> bytes:
        """Return the encoded record of `execution`, or no bytes if it has been deleted or cannot be decrypted."""
        try:
            if collection.name == AUDIT_COLLECTION:
                content = to_builtins(await read_entry(execution))
            else:
                content = await self._read_request(execution)
        except NotFound:
            log_warning("gone_before_archived", key=execution.id)
            return b""
        except UnreadableRecord as error:
            self._errors.append(error)
            return b""
        attributes = {
            name: [*map(str, values)]
            for name, values in execution.search_attributes.items()
            if name in search_attributes.TYPES and name != search_attributes.RECEIPT
        }
        time = format_timestamp(collection.get_time(execution).timestamp())
        record = ArchiveRecord(
            FORMAT_VERSION, execution.run_id, execution.workflow_type, execution.id, time, attributes
        )
        return self._archive.encode_record(record, content)

    async def _read_request(self, execution: WorkflowExecution) -> dict[str, Any]:
        handle = self._client.get_workflow_handle(execution.id, run_id=execution.run_id)
        async with guard_temporal_call(f"request {execution.id!r}", TIMEOUT_SECONDS):
            first_event = await anext(handle.fetch_history_events(page_size=1))
            payloads = first_event.workflow_execution_started_event_attributes.input.payloads
            argument = next(iter(await self._client.data_converter.decode(payloads)), None)
            if execution.status is WorkflowExecutionStatus.COMPLETED:
                view = await handle.result(follow_runs=False)
            else:
                view = to_builtins(RequestView(execution.id, Status.DROPPED, closed=True, reason=TERMINATED_REASON))
        submission = argument if isinstance(argument, dict) else {}
        content = {name: submission[name] for name in ("request", "messages") if name in submission}
        return content | {"view": view, "owner": await execution.memo_value(names.OWNER_MEMO, None)}

    async def _close_audit_workflows(self, archived: Iterable[WorkflowExecution]) -> None:
        """An audit entry's workflow stays open until it is archived. Every other archived workflow is closed."""
        for execution in archived:
            if execution.status is WorkflowExecutionStatus.RUNNING:
                self._heartbeat()
                with suppress(NotFound):
                    async with guard_temporal_call("audit entry", TIMEOUT_SECONDS):
                        await self._client.get_workflow_handle(execution.id).signal(names.ARCHIVED)
