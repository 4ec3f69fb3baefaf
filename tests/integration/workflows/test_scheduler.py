"""`WorkflowScheduler` retries a local activity until it succeeds."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from agent_reach.workflows.scheduler import WorkflowScheduler


@workflow.defn
class RetryingWorkflow:
    @workflow.run
    async def run(self) -> int:
        return await WorkflowScheduler().execute_local_activity("count_attempts", None, int)


async def test_non_retryable_local_activity_failure_is_retried_without_failing_workflow(temporal_server):
    attempts = []

    @activity.defn(name="count_attempts")
    async def count_attempts(_):
        attempts.append(1)
        if len(attempts) == 1:
            raise ApplicationError("permanent failure", non_retryable=True)
        return len(attempts)

    client, runner = await Client.connect(temporal_server.address), UnsandboxedWorkflowRunner()
    worker = Worker(
        client, task_queue="q", workflows=[RetryingWorkflow], activities=[count_attempts], workflow_runner=runner
    )
    async with worker:
        assert await client.execute_workflow(RetryingWorkflow.run, id="retrying", task_queue="q") == 2


@workflow.defn
class LongTimeoutWorkflow:
    @workflow.run
    async def run(self) -> int:
        return await WorkflowScheduler().execute_local_activity("count_attempts", None, int, timeout_seconds=3600)


async def test_local_activity_is_retried_after_eviction_between_attempts(temporal_server):
    """As in a Temporal restart: the 1 s workflow task ends, and the eviction occurs, during the third backoff."""
    attempts = []

    @activity.defn(name="count_attempts")
    async def count_attempts(_):
        attempts.append(1)
        if len(attempts) == 1:
            worker._bridge_worker.request_workflow_eviction(activity.info().workflow_run_id)
        if len(attempts) <= 3:
            raise ApplicationError("a server is unavailable")
        return len(attempts)

    client, runner = await Client.connect(temporal_server.address), UnsandboxedWorkflowRunner()
    worker = Worker(
        client, task_queue="slow", workflows=[LongTimeoutWorkflow], activities=[count_attempts], workflow_runner=runner
    )
    async with worker:
        handle = await client.start_workflow(
            LongTimeoutWorkflow.run, id="slow", task_queue="slow", task_timeout=timedelta(seconds=1)
        )
        assert await asyncio.wait_for(handle.result(), 30) >= 4
