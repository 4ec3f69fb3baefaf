import asyncio
import base64
import dataclasses

import pytest
from support.examples import EXAMPLES_DIRECTORY
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from agent_reach import NotFound
from agent_reach.starter.child import ReachChild, ReachChildren, reach_child


class UserCodec(PayloadCodec):
    """Like most codecs, it decodes only the payloads that it encoded."""

    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"own"}, data=p.SerializeToString()) for p in payloads]

    async def decode(self, payloads):
        assert all(p.metadata["encoding"] == b"own" for p in payloads)
        return [Payload.FromString(p.data) for p in payloads]


@workflow.defn
class ParentWorkflow:
    @workflow.run
    async def run(self, requests: list, until: str) -> list:
        for request in requests:
            request["payload"] = {"text": base64.b64decode(request.pop("encoded")).decode()}
        return [(await reach_child(request, until=until)).status.value for request in requests]


def build_request(key, text, **fields):
    return {"envelope_id": key, "encoded": base64.b64encode(text.encode()).decode(), **fields}


@pytest.fixture
async def start_parent(stack, unique_id):
    converter = dataclasses.replace(DataConverter.default, payload_codec=UserCodec())
    client = await Client.connect(stack.temporal.address, data_converter=converter)
    interceptor = ReachChildren(stack.config_path, agent_id="bot")

    def start_workflow(*requests, until="closed"):
        return client.start_workflow(
            ParentWorkflow.run, args=[requests, until], id=f"parent-{unique_id}", task_queue=unique_id
        )

    async with Worker(
        client,
        task_queue=unique_id,
        workflows=[ParentWorkflow, ReachChild],
        activities=interceptor.activities,
        interceptors=[interceptor],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        start_workflow.client = client
        yield start_workflow


async def test_children_keep_order_owner_and_encryption_with_custom_converter(
    stack, start_parent, wait_for_messages, unique_id
):
    texts = [f"private-{number}" for number in range(3)]
    parent = await start_parent(
        *(build_request(unique_id + text[-1], text, thread_id=unique_id) for text in texts), until="accepted"
    )
    await parent.result()
    assert [message["payload"]["text"] for message in await asyncio.to_thread(wait_for_messages, unique_id, 3)] == texts
    assert stack.client().send(texts[0], key=f"{unique_id}0", thread_id=unique_id).duplicate
    with pytest.raises(NotFound):
        stack.client("other").status(f"{unique_id}0")

    events = (await parent.fetch_history()).events
    child_ids = {event.start_child_workflow_execution_initiated_event_attributes.workflow_id for event in events}
    assert len(child_ids - {""}) == 3
    for workflow_id in (*(child_ids - {""}), f"{unique_id}0"):
        events += (await start_parent.client.get_workflow_handle(workflow_id).fetch_history()).events
    assert not [event for event in events if b"private-" in event.SerializeToString()]


async def test_duplicate_is_deduplicated_and_reused_key_fails(start_parent, wait_for_messages, unique_id):
    parent = await start_parent(
        *(build_request(unique_id, text, thread_id=unique_id) for text in ("One", "One", "Two"))
    )
    with pytest.raises(WorkflowFailureError) as failure:
        await parent.result()
    assert failure.value.cause.type == "key_reused"
    assert len(wait_for_messages(unique_id)) == 1


async def test_cancelling_parent_cancels_request(reach, start_parent, wait_for_messages, unique_id):
    parent = await start_parent(build_request(unique_id, "Go?", thread_id=unique_id, expect={"type": "approval"}))
    await asyncio.to_thread(wait_for_messages, unique_id)
    await parent.cancel()
    assert (await asyncio.to_thread(reach.status, unique_id, wait=60, until_closed=True)).status == "cancelled"


def test_example_runs_in_sandbox(stack, spawn_python, receiver, decide_when_waiting, unique_id):
    with spawn_python(EXAMPLES_DIRECTORY / "child_workflow/refund.py", stack.config_path, "bot", unique_id) as example:
        receiver.wait_for(lambda call: unique_id in call.body.decode(), 60)
        decide_when_waiting(f"refund-{unique_id}-approval", "approve")
        assert example.communicate(timeout=60)[0] == "refunded\n"
