"""A batch on two workers."""

import json

from agent_reach.core.signing import new_secret
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.stack import Stack

ITEM_COUNT = 10_000


def count_delivered_items(worker):
    records = [json.loads(line) for line in worker.read_output().splitlines() if '"chunk"' in line]
    return sum(record["items"].get("delivered", 0) for record in records)


def test_both_workers_send_chunks_when_server_enables_eager_activity_execution():
    with MockReceiver() as receiver:
        webhook_settings = {"type": "webhook", "url": receiver.url, "secrets": [new_secret()]}
        stack = Stack({"channels": {"hook": webhook_settings}, "default_channel": "hook"}, workers=2)
        stack.temporal.command.append("--dynamic-config-value=system.enableActivityEagerExecution=true")
        with stack:
            messages = ({"envelope_id": f"row-{n}", "payload": {}} for n in range(ITEM_COUNT))
            assert stack.client().send_many(messages).wait(120, until_closed=True).items == {"delivered": ITEM_COUNT}
            counts_by_worker = [count_delivered_items(worker) for worker in stack.workers]
        assert len(receiver.calls) == sum(counts_by_worker) == ITEM_COUNT
        assert min(counts_by_worker) > ITEM_COUNT // 4
