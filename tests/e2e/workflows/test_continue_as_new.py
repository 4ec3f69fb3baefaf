"""Temporal rejects signals while a busy workflow makes its second attempt to close."""

import asyncio
from datetime import timedelta

import pytest
from support.helpers import run_with_temporal_client
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from agent_reach.core import names
from agent_reach.core.ids import derive_thread_workflow_id
from agent_reach.core.threads import ThreadUpdate
from agent_reach.stores.temporal.threads import ThreadStore


@pytest.fixture(scope="module")
def reach_config():
    return {}


@workflow.defn(name=names.THREAD_WORKFLOW)
class SlowClosingWorkflow:
    @workflow.run
    async def run(self, state):
        await workflow.execute_local_activity("delay_closing", start_to_close_timeout=timedelta(seconds=30))


def test_thread_update_is_retried_until_closing_run_has_closed(stack):
    attempts = asyncio.Queue()

    @activity.defn
    async def delay_closing():
        """The first attempt lasts until a signal has invalidated it. The second outlasts the SDK's own retries."""
        attempts.put_nowait(invalidated := asyncio.Event())
        await (asyncio.sleep(2.5) if delay_closing.has_run else invalidated.wait())

    async def signal_during_close(client):
        threads, update = ThreadStore(client, "slow"), ThreadUpdate("bot", "busy")
        worker_client = await Client.connect(stack.temporal.address, data_converter=client.data_converter)
        async with Worker(
            worker_client,
            task_queue="slow",
            workflows=[SlowClosingWorkflow],
            activities=[delay_closing],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            delay_closing.has_run = False
            await threads.signal_thread(update)
            first_attempt_invalidated = await attempts.get()
            await threads.signal_thread(update)
            delay_closing.has_run = True
            first_attempt_invalidated.set()
            await attempts.get()
            await threads.signal_thread(update)
        handle = client.get_workflow_handle(derive_thread_workflow_id("bot", "busy"))
        return (await handle.fetch_history()).events

    # The last signal started a new run, because the closing run rejected it.
    events = run_with_temporal_client(stack, signal_during_close)
    signals = [event for event in events if event.HasField("workflow_execution_signaled_event_attributes")]
    assert len(signals) == 1
