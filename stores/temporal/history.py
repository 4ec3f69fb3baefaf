"""Reads from a workflow's history, which needs no worker. Every function raises `NotFound` or `Unavailable`."""

from typing import Any

from temporalio.client import Client

from .calls import guard_temporal_call


async def get_workflow_input(client: Client, workflow_id: str) -> Any:
    """Return the first argument that the workflow `workflow_id` was started with."""
    async with guard_temporal_call(f"record {workflow_id!r}"):
        async for event in client.get_workflow_handle(workflow_id).fetch_history_events(page_size=1):
            payloads = event.workflow_execution_started_event_attributes.input.payloads
            return (await client.data_converter.decode(payloads))[0]


async def find_first_lost_task(client: Client, workflow_id: str) -> float | None:
    """Return when a worker first started a task of `workflow_id` that then failed or timed out, if one did."""
    started_at = 0.0
    async with guard_temporal_call("request"):
        async for event in client.get_workflow_handle(workflow_id).fetch_history_events():
            timed_out = event.workflow_task_timed_out_event_attributes
            if timed_out.started_event_id or event.HasField("workflow_task_failed_event_attributes"):
                return started_at
            if event.HasField("workflow_task_started_event_attributes"):
                started_at = event.event_time.ToMilliseconds() / 1000
    return None
