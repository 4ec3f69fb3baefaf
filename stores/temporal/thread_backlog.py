"""Keeps a flood of events from filling a thread's history. At 50 MB, Temporal terminates the thread and all is lost."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from cachetools import LRUCache
from temporalio.client import Client, WorkflowExecutionStatus

from ...core.errors import Unavailable
from ...core.ids import derive_thread_workflow_id
from ...core.serialization import encode_json
from ...core.threads import ThreadUpdate
from .calls import find_workflow

# Before a thread can continue-as-new, it writes each event twice more: to its request, and into a page.
MAX_BACKLOG_BYTES = 12_000_000
# Reading the history's size costs a call, so small updates trigger it only once they add up.
SMALL_UPDATE_BYTES, CHECK_INTERVAL_BYTES = 16_000, 500_000


@dataclass
class _ThreadTraffic:
    in_flight_bytes: int = 0
    unchecked_bytes: int = 0


_traffic_by_workflow_id: LRUCache[str, _ThreadTraffic] = LRUCache(10_000)


async def _get_history_bytes(client: Client, workflow_id: str) -> int:
    run = await find_workflow(client, workflow_id)
    return run.raw_info.history_size_bytes if run and run.status is WorkflowExecutionStatus.RUNNING else 0


@asynccontextmanager
async def enforce_backlog_limit(client: Client, update: ThreadUpdate) -> AsyncIterator[None]:
    """Wrap the signaling of `update`. Raises `Unavailable` if it would take the history past `MAX_BACKLOG_BYTES`."""
    workflow_id, size_bytes = derive_thread_workflow_id(update.agent_id, update.thread_id), len(encode_json(update))
    traffic = _traffic_by_workflow_id.setdefault(workflow_id, _ThreadTraffic())
    traffic.in_flight_bytes += size_bytes
    traffic.unchecked_bytes += size_bytes
    try:
        if size_bytes > SMALL_UPDATE_BYTES or traffic.unchecked_bytes > CHECK_INTERVAL_BYTES:
            # `in_flight_bytes` is read before the await, so an update that completes meanwhile is still counted.
            if traffic.in_flight_bytes + await _get_history_bytes(client, workflow_id) > MAX_BACKLOG_BYTES:
                raise Unavailable(
                    f"this thread's unprocessed events exceed the limit of {MAX_BACKLOG_BYTES:,} bytes; retry the call"
                )
            traffic.unchecked_bytes = 0
        yield
    finally:
        traffic.in_flight_bytes -= size_bytes
