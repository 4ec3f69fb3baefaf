"""Fixtures for pytest. Use them with `pytest_plugins = ["agent_reach.testing.fixtures"]` in conftest.py."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ..core.signing import new_secret
from .receiver import MockReceiver
from .servers import RedisServer, TemporalServer
from .smtp import SmtpServer
from .stack import Stack

_REPORTED_LOG_LINE_COUNT = 60


@pytest.fixture
def redis_server() -> Iterator[RedisServer]:
    """Yield an empty Redis for each test."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def temporal_server() -> Iterator[TemporalServer]:
    """Yield one Temporal server for each test module."""
    with TemporalServer() as server:
        yield server


@pytest.fixture(scope="module")
def receiver() -> Iterator[MockReceiver]:
    """Yield a receiver that verifies signatures with its `secrets`. It has module scope for `reach_config`."""
    with MockReceiver(secrets=[new_secret()]) as server:
        yield server


@pytest.fixture(scope="module")
def smtp() -> Iterator[SmtpServer]:
    """Yield one SMTP server, without TLS or a login, for each test module."""
    with SmtpServer() as server:
        yield server


@pytest.fixture(scope="module")
def reach_config(receiver: MockReceiver) -> dict[str, Any]:
    """Return a configuration that sends everything to `receiver`. Override it, with module scope, for `stack`."""
    channel = {"type": "webhook", "url": receiver.url, "secrets": receiver.secrets, "retry": ["100ms"] * 5}
    return {"channels": {"hook": channel}, "default_channel": "hook"}


@pytest.fixture(scope="module")
def stack(reach_config: dict[str, Any]) -> Iterator[Stack]:
    """Yield one running `Stack` with `reach_config` for each test module."""
    with Stack(reach_config) as running_stack:
        yield running_stack


@pytest.hookimpl(hookwrapper=True)  # type: ignore[misc]  # pluggy ships no types
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    """Add the last log lines of each worker, gateway and exited server to the report of a failed test."""
    report = (yield).get_result()
    if report.failed:
        for running_stack in Stack.active_stacks:
            for process in running_stack.processes:
                if process in (*running_stack.workers, *running_stack.gateways) or not process.is_running:
                    lines = process.read_output(all_runs=True).splitlines()[-_REPORTED_LOG_LINE_COUNT:]
                    report.sections.append((process.log_path.name, "\n".join(lines)))
