"""A batch on a Redis Cluster of two nodes."""

from collections import Counter
from contextlib import ExitStack

from redis import Redis

from agent_reach.devstack.ports import find_free_port
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.servers import RedisServer
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until


def start_two_node_cluster(exit_stack):
    """Start two nodes, which `exit_stack` stops. Return the cluster's URL and a client for each node."""
    nodes, first_bus_port = [], find_free_port()
    for index, bus_port in enumerate((first_bus_port, find_free_port())):
        server = RedisServer()
        server.command += f"--cluster-enabled yes --cluster-port {bus_port} --cluster-announce-ip 127.0.0.1".split()
        exit_stack.enter_context(server)
        nodes.append((server, node := exit_stack.enter_context(Redis.from_url(server.url))))
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", index * 8192, index * 8192 + 8191)
    node.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0][0].port, first_bus_port)
    wait_until(lambda: all(b"state:ok" in node.execute_command("CLUSTER", "INFO") for _, node in nodes), 60)
    return nodes[0][0].url, [node for _, node in nodes]


def test_items_are_sent_once_and_rerun_sends_only_new_items():
    with ExitStack() as exit_stack:
        url, nodes = start_two_node_cluster(exit_stack)
        receiver = exit_stack.enter_context(MockReceiver())
        http_settings = {"type": "http", "url": receiver.url, "body": {"key": "{{ envelope_id }}"}}
        config = {"redis": {"url": url, "cluster": True}, "channels": {"api": http_settings}, "default_channel": "api"}
        reach = exit_stack.enter_context(Stack(config)).client()
        for item_count in (300, 301):
            sent = reach.send_many({"envelope_id": f"row-{n}", "payload": {}} for n in range(item_count))
            assert sent.wait(90, until_closed=True).items == {"delivered": item_count}
        assert Counter(call.json["key"] for call in receiver.calls) == {f"row-{n}": 1 for n in range(301)}
        assert reach.status("row-7").status == "delivered"
        record_counts = [len(node.keys("*:ledger")) for node in nodes]
        assert sum(record_counts) == 301 and min(record_counts) > 100
