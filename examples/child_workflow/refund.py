"""A Temporal workflow of your own that waits for an approval: `python refund.py CONFIG AGENT_ID ORDER_ID`."""

import asyncio
import sys

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from agent_reach.core.config_file import load_client_config
    from agent_reach.starter.child import ReachChild, ReachChildren, reach_child


@workflow.defn
class Refund:
    @workflow.run
    async def run(self, order_id: str) -> str:
        approval = await reach_child(
            {
                "envelope_id": f"refund-{order_id}-approval",
                "payload": {"text": f"Refund order {order_id}?"},
                "expect": {"type": "approval", "timeout": "1d"},
            }
        )
        return "refunded" if approval.status == "approved" else f"not refunded: {approval.status}"


async def main(config_path: str, agent_id: str, order_id: str) -> None:
    temporal_config = load_client_config(config_path).temporal
    # The client can use any data converter.
    client = await Client.connect(temporal_config.address, namespace=temporal_config.namespace)
    reach_children = ReachChildren(config_path, agent_id=agent_id)
    async with Worker(
        client,
        task_queue="shop",
        workflows=[Refund, ReachChild],
        activities=reach_children.activities,
        interceptors=[reach_children],
    ):
        print(await client.execute_workflow(Refund.run, order_id, id=f"refund-{order_id}", task_queue="shop"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
