"""Temporal with production settings: mutual TLS, and the column widths of PostgreSQL."""

import asyncio

import pytest
from support.helpers import (
    TIMEOUT_SECONDS,
    build_webhook_settings,
    run_with_temporal_client,
    script_receiver_responses,
    wait_for_events,
    wait_until_closed,
)
from support.proxies import TlsProxy, create_certificate
from temporalio.client import Client

from agent_reach.core import search_attributes
from agent_reach.core.config.models import ClientConfig
from agent_reach.core.errors import ConfigError, NotFound, Unavailable
from agent_reach.stores.redis.offline_pacing import WorkerPosition, create_position_finder
from agent_reach.stores.temporal.client import connect_to_temporal
from agent_reach.stores.temporal.namespace import get_retention_seconds, register_search_attributes
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

SERVER_NAME = "temporal.test"
# Together, these names are too long for one search attribute.
CHANNELS = ["hook", *("渠" * 60 + str(number) for number in range(7))]


@pytest.fixture(scope="module")
def stack(receiver, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    authority = create_certificate(directory, "authority")
    client = create_certificate(directory, "client", authority)
    tls = {"ca": str(authority.cert), "cert": str(client.cert), "key": str(client.key), "server_name": SERVER_NAME}
    channels = dict.fromkeys(CHANNELS, build_webhook_settings(script_receiver_responses(receiver)))
    stack = Stack({"channels": channels, "default_channel": "hook"})
    stack.temporal.command.append("--dynamic-config-value=limit.maxIDLength=255")
    server = create_certificate(directory, SERVER_NAME, authority)
    with TlsProxy(stack.temporal.port, server, client_authority=authority) as proxy:
        stack.rewrite_config({"temporal": {"address": f"127.0.0.1:{proxy.port}", "tls": tls}})
        with stack:
            yield stack


def test_worker_gateway_and_direct_client_work_over_mutual_tls(stack):
    for reach in (stack.client(), stack.get_direct_client()):
        assert reach.send("Hello", thread_id="tls").wait(TIMEOUT_SECONDS).status == "delivered"


@pytest.mark.parametrize("tls_overrides", [{"cert": None, "key": None}, {"ca": None}, {"server_name": "other.test"}])
def test_call_fails_unless_both_sides_trust_each_other(stack, tls_overrides):
    temporal = stack.config["temporal"]
    config = ClientConfig(temporal=temporal | {"tls": temporal["tls"] | tls_overrides}, payload_keys="k" * 16)

    async def call_temporal():
        await get_retention_seconds(await connect_to_temporal(config))

    with pytest.raises(Unavailable, match="temporal.tls"):
        asyncio.run(call_temporal())


def test_worker_finds_its_position_among_task_queue_pollers(stack):
    stack.client().send("So that the worker has polled").wait(TIMEOUT_SECONDS)
    position = run_with_temporal_client(stack, lambda client: create_position_finder(client, "agent-reach")())
    assert position in (WorkerPosition(0, 2), WorkerPosition(1, 2))


def test_search_attribute_of_wrong_type_is_named_in_error(stack, monkeypatch):
    monkeypatch.setitem(search_attributes.TYPES, search_attributes.THREAD, "KeywordList")
    with pytest.raises(ConfigError, match="ReachThread has the wrong type"):
        run_with_temporal_client(stack, register_search_attributes)


def test_missing_request_is_distinguished_from_missing_namespace_regardless_of_key(stack):
    with pytest.raises(NotFound):
        stack.client().status("my-namespace")

    async def query_missing_namespace(client):
        await get_retention_seconds(Client(**client.config() | {"namespace": "nowhere"}))

    with pytest.raises(Unavailable, match="nowhere"):
        run_with_temporal_client(stack, query_missing_namespace)


def test_longest_ids_fit_temporal_columns(stack):
    reach, key, thread_id = stack.client(), "键" * 85, ("%27'\"\\" * 43)[:255]
    reach.send("Hello", thread_id=thread_id, task_id=thread_id)
    (summary,) = wait_until(lambda: reach.list(thread_id=thread_id).requests, TIMEOUT_SECONDS)
    assert (summary.thread_id, summary.task_id) == (thread_id, thread_id)
    description = run_with_temporal_client(
        stack, lambda client: client.get_workflow_handle(summary.envelope_id).describe()
    )
    assert len(description.search_attributes[search_attributes.THREAD][0]) <= 255
    reach.send({"answers": [400]}, key=key)
    assert wait_for_events(reach, key, 1)[0].type == "dead"


def test_saga_and_thread_can_use_more_channels_than_search_attribute_holds(stack):
    reach, steps = stack.client(), [{"channel": name, "payload": {"text": "Hi"}} for name in CHANNELS]
    assert wait_until_closed(reach, reach.saga(steps, thread_id="wide").envelope_id).status == "delivered"
    assert reach.send("Next", thread_id="wide").wait(TIMEOUT_SECONDS).status == "delivered"
