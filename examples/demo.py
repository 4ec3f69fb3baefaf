"""What `make demo` runs: `agent-reach dev` on temporary data, and real requests to a receiver on loopback.

With --stay, everything keeps running until Ctrl-C.
"""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from agent_reach import Reach
from agent_reach.core.errors import KeyReused
from agent_reach.core.signing import new_secret
from agent_reach.devstack.keys import generate_key
from agent_reach.devstack.ports import find_free_port
from agent_reach.devstack.services import CLI_COMMAND, DevProcess
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.waiting import wait_until

GATEWAY_PORT = find_free_port()
GATEWAY_URL = f"http://127.0.0.1:{GATEWAY_PORT}"
AGENT_KEY, OPERATOR_KEY = generate_key("agent"), generate_key("operator")
TIMEOUT_SECONDS = 60


def build_config(receiver):
    def build_webhook_settings(path):
        return {"type": "webhook", "url": receiver.url + path, "secrets": receiver.secrets}

    return {
        "temporal": {"address": f"127.0.0.1:{find_free_port()}"},
        "redis": {"url": f"redis://127.0.0.1:{find_free_port()}/0"},
        "agents": {"shop-bot": {"key": AGENT_KEY}},
        "people": {"oncall": {"operator_key": OPERATOR_KEY, "addresses": {"inbox": "oncall"}}},
        "channels": {
            "inbox": {"type": "capture"},
            "billing": build_webhook_settings("/billing"),
            "stock": build_webhook_settings("/stock"),
        },
        "rules": [{"match": {"intent": "invoice"}, "channel": "billing"}],
        "default_channel": "inbox",
    }


def run_cli(*args, api_key=AGENT_KEY):
    subprocess.run(
        [*CLI_COMMAND, *args], env=os.environ | {"REACH_URL": GATEWAY_URL, "REACH_API_KEY": api_key}, check=True
    )


def print_heading(title):
    print(f"\n=== {title}\n")


def print_final_status(sent, key, expected_status):
    status = sent.wait(timeout=TIMEOUT_SECONDS).status
    run_cli("status", key)
    assert status == expected_status, f"{key} is {status}, not {expected_status}"


def demonstrate_delivery(reach, receiver):
    print_heading("A rule routes an invoice to the billing system, as a signed webhook")
    print_final_status(reach.send("Invoice 1001", key="invoice-1001", intent="invoice"), "invoice-1001", "delivered")
    print(f"\nBilling received: {receiver.calls[-1].json['payload']}")


def demonstrate_deduplication(reach, receiver):
    print_heading("The agent crashes, and sends the same invoice again")
    initial_call_count = len(receiver.calls)
    resent = reach.send("Invoice 1001", key="invoice-1001", intent="invoice")
    status = resent.wait(timeout=TIMEOUT_SECONDS).status
    new_call_count = len(receiver.calls) - initial_call_count
    print(f"duplicate: {resent.duplicate}, status: {status}, new calls to billing: {new_call_count}")
    assert resent.duplicate and not new_call_count
    try:
        reach.send("Invoice 9999", key="invoice-1001", intent="invoice")
    except KeyReused as error:
        print(f"Different content under that key is rejected: {error}")
    else:
        raise AssertionError("a reused key was accepted")


def demonstrate_retry(reach, receiver):
    print_heading("Billing responds with 503, and the send is retried")
    receiver.script(503)
    print_final_status(reach.send("Invoice 1002", key="invoice-1002", intent="invoice"), "invoice-1002", "delivered")
    print()
    for call in receiver.calls[-2:]:
        print(f"Billing returned {call.status} for delivery {call.delivery_id}")


def demonstrate_approval(reach, dev):
    print_heading("A refund waits for a person's approval")
    with ThreadPoolExecutor() as executor:
        approval_future = executor.submit(reach.approve, "Refund 120 EUR?", key="refund-42", timeout=TIMEOUT_SECONDS)
        prompt_pattern = re.compile(r"^\[inbox\] refund-42 .*?Approve or reject: \S+\n", re.MULTILINE | re.DOTALL)
        print(wait_until(lambda: prompt_pattern.search(dev.read_output()), TIMEOUT_SECONDS)[0])
        print("$ agent-reach decide refund-42 approve")
        run_cli("decide", "refund-42", "approve", api_key=OPERATOR_KEY)
        assert approval_future.result(), "the refund was not approved"
    print()
    run_cli("status", "refund-42")


def demonstrate_saga(reach, receiver):
    print_heading("Billing rejects an order's second step, so the first is compensated")
    initial_call_count = len(receiver.calls)
    receiver.script(200, 402)
    steps = [
        {"channel": "stock", "payload": {"reserve": "sku-7"}, "compensate": {"payload": {"release": "sku-7"}}},
        {"channel": "billing", "payload": {"charge": 120}},
    ]
    print_final_status(reach.saga(steps, key="order-7"), "order-7", "compensated")
    print()
    for call in receiver.calls[initial_call_count:]:
        print(f"{call.path} returned {call.status} for {call.json['payload']}")


def main():
    sys.stdout.reconfigure(line_buffering=True)
    with TemporaryDirectory(prefix="reach-demo-") as directory, MockReceiver([new_secret()]) as receiver:
        config_path = Path(directory, "reach.yaml")
        config_path.write_text(json.dumps(build_config(receiver)))
        options = ["--config", str(config_path), "--port", str(GATEWAY_PORT), "--data", f"{directory}/data"]
        print("Starting Temporal, Redis, a worker and the gateway with `agent-reach dev`...")
        with DevProcess(options, Path(directory, "dev.log")) as dev, Reach(GATEWAY_URL, api_key=AGENT_KEY) as reach:
            demonstrate_delivery(reach, receiver)
            demonstrate_deduplication(reach, receiver)
            demonstrate_retry(reach, receiver)
            demonstrate_approval(reach, dev)
            demonstrate_saga(reach, receiver)
            print_heading("Each request is a Temporal workflow")
            print(f"Temporal UI: {dev.ui_url}")
            if "--stay" in sys.argv:
                print(f"Gateway: {GATEWAY_URL}\nOperator key: {OPERATOR_KEY}\nCtrl-C ends the demo.")
                with suppress(KeyboardInterrupt):
                    signal.pause()
            else:
                print("It stops with the demo. To keep it running, run `make demo ARGS=--stay`.")


if __name__ == "__main__":
    main()
