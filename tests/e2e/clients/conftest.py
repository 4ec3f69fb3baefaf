"""One stack, shared by the tests of every client: SDK, CLI, tools, queues and child workflows."""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager

import httpx
import pytest
from confluent_kafka import Producer

from agent_reach.core.signing import new_secret
from agent_reach.devstack.keys import generate_key
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until


@pytest.fixture(scope="package")
def receiver():
    with MockReceiver(secrets=[new_secret()]) as server:
        server.respond = lambda call: 400 if call.path == "/rejecting" else None
        yield server


@pytest.fixture(scope="package")
def dify():
    with MockReceiver() as server:
        yield server


@pytest.fixture(scope="package")
def brokers():
    """librdkafka's mock cluster, which runs until the client that created it is destroyed."""
    if real_brokers := os.environ.get("REACH_TEST_KAFKA"):
        yield real_brokers
        return
    cluster_owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = cluster_owner.list_topics(timeout=10).brokers.values()
    yield f"{broker.host}:{broker.port}"


@pytest.fixture(scope="package")
def stack(receiver, dify, brokers):
    webhook_settings = {"type": "webhook", "url": receiver.url, "secrets": receiver.secrets}
    dify_settings = {"url": f"{dify.url}/v1", "key": "app-dify-secret-key", "user": "everyone"}
    config = {
        "channels": {
            "hook": webhook_settings,
            "rejecting": webhook_settings | {"url": f"{receiver.url}/rejecting"},
            "bus": {"type": "kafka", "brokers": brokers, "topic": f"out-{uuid.uuid4()}"},
        },
        "default_channel": "hook",
        "agents": {"dify": {"key": generate_key("agent"), "dify": dify_settings}},
        "people": {"ada": {"addresses": {"hook": "ada"}}, "ben": None},
        "threads": {"push_retry": ["100ms"]},
    }
    with Stack(config) as running_stack:
        yield running_stack


@pytest.fixture
def reach(stack):
    return stack.client()


@pytest.fixture
def unique_id():
    """A key, thread or topic that no other test uses."""
    return str(uuid.uuid4())


@pytest.fixture
def http(stack):
    headers = {"Authorization": f"Bearer {stack.get_key()}"}
    with httpx.Client(base_url=stack.url, headers=headers, timeout=60, verify=False) as client:
        yield client


@pytest.fixture
def wait_for_messages(receiver):
    """Return a function that waits for `count` messages of `thread_id` at the receiver, and returns all of them."""

    def wait_for_bodies(thread_id, count=1):
        def get_bodies():
            bodies = [call.json for call in receiver.calls if call.json["reach"]["thread_id"] == thread_id]
            return len(bodies) >= count and bodies

        return wait_until(get_bodies, 60)

    return wait_for_bodies


@pytest.fixture
def decide_when_waiting(stack):
    def submit_decision(key, action, **fields):
        operator = stack.client("ada")
        wait_until(lambda: operator.status(key, wait=5).status == "waiting", 60)
        operator.decide(key, action, **fields)

    return submit_decision


@pytest.fixture
def spawn_python(stack):
    """Return a context manager that runs Python in a subprocess, with the API key of the agent `bot`."""

    @contextmanager
    def spawn_process(*args):
        env = os.environ | {"REACH_URL": stack.url, "REACH_API_KEY": stack.get_key()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-P", *args], env=env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return spawn_process
