"""Helpers for the tests of invalid input."""

import os
import re
from contextlib import contextmanager

import psutil
from hypothesis import HealthCheck, Phase, given, seed, settings
from temporalio.api.enums.v1 import EventType, WorkflowTaskFailedCause

from agent_reach.gateway.app import create_app
from agent_reach.testing.waiting import wait_until
from support.helpers import TIMEOUT_SECONDS, get_receiver_calls, make_unique_id, run_with_temporal_client

ROUTES = [
    f"{method} {route.path_format}"
    for route in create_app(None).routes
    for method in sorted(getattr(route, "methods", ["GET"]))
]
_ABNORMAL_END_EVENT_TYPES = (
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_FAILED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED,
)


def build_auth_header(stack, name="bot"):
    return {"authorization": f"Bearer {stack.get_key(name)}"}


def make_forwarded_header():
    """Return a header with a unique address. The gateway trusts it from loopback, and counts invalid keys by it."""
    return {"x-forwarded-for": make_unique_id("address")}


def fill_route(route, **values):
    """Return the method and the path of `route`. A path parameter that is not in `values` becomes `any`."""
    method, path = route.split()
    return method, re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], "any"), path)


def get_delivery_metadata(receiver, key, count=1):
    """Wait until `receiver` has `count` calls for the request `key`, and return the `reach` field of that call."""
    return wait_until(lambda: get_receiver_calls(receiver, key)[count - 1 :], TIMEOUT_SECONDS)[0].json["reach"]


@contextmanager
def override_config(stack, **settings):
    def reload_config(changes):
        reload_count = stack.gateways[0].read_output().count("config_reloaded")
        stack.rewrite_config(changes)
        wait_until(lambda: stack.gateways[0].read_output().count("config_reloaded") > reload_count, TIMEOUT_SECONDS)

    reload_config(settings)
    try:
        yield
    finally:
        reload_config(dict.fromkeys(settings))


@contextmanager
def assert_memory_growth_under(process, megabytes):
    initial_rss_bytes = psutil.Process(process.pid).memory_info().rss
    with open(f"/proc/{process.pid}/clear_refs", "w") as clear_refs:
        clear_refs.write("5")
    yield
    with open(f"/proc/{process.pid}/status") as status:
        assert int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) * 1024 - initial_rss_bytes < megabytes * 1e6


def assert_no_task_failures(stack, *workflow_ids):
    """Assert that no workflow task failed in any of `workflow_ids`, and return their history events."""

    async def fetch_histories(client):
        return [(await client.get_workflow_handle(workflow_id).fetch_history()).events for workflow_id in workflow_ids]

    histories = run_with_temporal_client(stack, fetch_histories)
    # A signal that arrives while a workflow is closing makes the server retry that task.
    harmless_causes = (0, WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND)
    for events in histories:
        for event in events:
            assert event.workflow_task_failed_event_attributes.cause in harmless_causes, event
            assert not event.workflow_task_failed_event_attributes.failure.encoded_attributes.data, event
            assert event.event_type not in _ABNORMAL_END_EVENT_TYPES, event
    return histories


def generate_examples(count, strategy):
    """Return `count` deterministic values of `strategy`. REACH_EXAMPLES multiplies `count`; REACH_SEED is the seed."""
    values = []

    @seed(os.environ.get("REACH_SEED", "1"))
    @settings(
        max_examples=count * int(os.environ.get("REACH_EXAMPLES", 1)),
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect_value(value):
        values.append(value)

    collect_value()
    return values
