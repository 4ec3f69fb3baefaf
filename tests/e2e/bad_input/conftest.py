"""One stack for all tests of invalid input. No test may make it log an exception."""

import re

import httpx
import pytest
from support.helpers import TIMEOUT_SECONDS, build_webhook_settings, script_receiver_responses

from agent_reach.core.signing import new_secret
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.stack import Stack


@pytest.fixture(scope="package")
def receiver():
    with MockReceiver(secrets=[new_secret()]) as server:
        yield script_receiver_responses(server)


@pytest.fixture(scope="package")
def stack(receiver):
    config = {
        "channels": {
            "hook": build_webhook_settings(receiver),
            "once": build_webhook_settings(receiver, "/once", dedup_window="0s"),
            "spare": build_webhook_settings(receiver, "/spare"),
            "web": {"type": "websocket"},
        },
        "default_channel": "hook",
        "rules": [
            {"match": {"intent": "fallback"}, "channel": "once", "fallback": "spare"},
            {"match": {"intent": "timed"}, "channel": "hook", "fallback": {"channel": "spare", "after": 0.2}},
        ],
        "people": {name: {"addresses": {"hook": name}} for name in ("ada", "ben")},
        "threads": {"gap_timeout": "200ms"},
    }
    with Stack(config) as running_stack:
        yield running_stack


@pytest.fixture(autouse=True)
def no_logged_exceptions(stack):
    processes = [*stack.gateways, *stack.workers]
    log_offsets = [len(process.read_output(all_runs=True)) for process in processes]
    yield
    for process, offset in zip(processes, log_offsets, strict=True):
        lines = process.read_output(all_runs=True)[offset:].splitlines()
        assert not [line for line in lines if re.search("Traceback|Exception in ASGI|Failed activation", line)]


@pytest.fixture(scope="package")
def console(stack):
    """An HTTP client with an operator's session. Its attribute `csrf` is the CSRF token."""
    with httpx.Client(base_url=stack.url, timeout=TIMEOUT_SECONDS) as client:
        token = next(iter(client.get("/console/sign-in").cookies.values()))
        client.post("/console/sign-in", data={"csrf": token, "key": stack.get_key("ada")})
        client.csrf = re.search(r'name="csrf" value="(.*?)"', client.get("/console/audit").text)[1]
        yield client
