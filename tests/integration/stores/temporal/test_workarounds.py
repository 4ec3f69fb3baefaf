"""A query must not keep a workflow from acting on its next signal."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
from support.helpers import make_unique_id
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from agent_reach.stores.temporal.workarounds import PatchedWorkflowRunner, _PatchedInstance, query_with_retry
from agent_reach.workflows.scheduler import WorkflowScheduler


@workflow.defn
class DecisionWorkflow:
    def __init__(self):
        self._is_decided = False

    @workflow.run
    async def run(self) -> int:
        await WorkflowScheduler().wait_until(lambda: self._is_decided, workflow.time() + 3600)
        return await WorkflowScheduler().execute_local_activity("return_one", None, int)

    @workflow.signal
    def do_nothing(self):
        """Its workflow task leaves no command in the history."""

    @workflow.signal
    def decide(self):
        self._is_decided = True

    @workflow.query
    def is_decided(self) -> bool:
        return self._is_decided


@activity.defn
async def return_one(_):
    return 1


@asynccontextmanager
async def run_worker(client, task_queue):
    """Run a worker on `task_queue`, and yield the list of the run IDs that its runner evicts."""
    runner, evicted_run_ids = PatchedWorkflowRunner(sandboxed=False), []
    worker = Worker(
        client,
        task_queue=task_queue,
        workflows=[DecisionWorkflow],
        activities=[return_one],
        workflow_runner=runner,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )

    def record_eviction(run_id):
        evicted_run_ids.append(run_id)
        worker._bridge_worker.request_workflow_eviction(run_id)

    runner.evict_workflow = record_eviction
    async with worker:
        yield evicted_run_ids


async def start_and_signal(client, task_queue, signal_count):
    handle = await client.start_workflow(DecisionWorkflow.run, id=task_queue, task_queue=task_queue)
    async for event in handle.fetch_history_events(wait_new_event=True):
        if event.HasField("workflow_task_completed_event_attributes"):
            if not signal_count:
                return handle
            signal_count -= 1
            await handle.signal(DecisionWorkflow.do_nothing)


@pytest.mark.parametrize("signal_count", range(4))
async def test_signal_is_processed_after_query_replays_on_new_worker(temporal_server, signal_count):
    client, task_queue = await Client.connect(temporal_server.address), make_unique_id()
    async with run_worker(client, task_queue):
        handle = await start_and_signal(client, task_queue, signal_count)
    async with run_worker(client, task_queue):
        assert not await handle.query(DecisionWorkflow.is_decided)
        await handle.signal(DecisionWorkflow.decide)
        assert await asyncio.wait_for(handle.result(), 20) == 1


async def test_query_does_not_evict_up_to_date_workflow(temporal_server):
    client, task_queue = await Client.connect(temporal_server.address), make_unique_id()
    async with run_worker(client, task_queue) as evicted_run_ids:
        handle = await start_and_signal(client, task_queue, 2)
        assert not await handle.query(DecisionWorkflow.is_decided)
        assert not evicted_run_ids


async def test_query_on_stale_instance_is_retried(temporal_server, monkeypatch):
    client, task_queue = await Client.connect(temporal_server.address), make_unique_id()
    async with run_worker(client, task_queue):
        handle = await start_and_signal(client, task_queue, 0)
        await handle.signal(DecisionWorkflow.decide)
        await handle.result()
    instances, original_init = [], _PatchedInstance.__init__

    def init_as_queried(self, *args):
        """Make the first instance act as if it had been queried, and another worker had run the workflow since."""
        original_init(self, *args)
        self._was_queried = not instances
        instances.append(self)

    monkeypatch.setattr(_PatchedInstance, "__init__", init_as_queried)
    async with run_worker(client, task_queue):
        assert await asyncio.wait_for(query_with_retry(handle, "is_decided"), 20) is True
    assert len(instances) == 2
