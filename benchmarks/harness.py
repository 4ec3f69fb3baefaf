"""Starts the servers and processes of a benchmark run, and measures when messages arrive at its receiver."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
from payloads import HOST
from temporalio.api.workflowservice.v1 import CountWorkflowExecutionsRequest
from temporalio.client import Client

from agent_reach import AsyncReach
from agent_reach.core.signing import new_secret
from agent_reach.devstack.keys import generate_key
from agent_reach.devstack.ports import find_free_port
from agent_reach.devstack.process import Process
from agent_reach.devstack.services import CLI_COMMAND
from agent_reach.testing.stack import Stack

BENCHMARKS_DIRECTORY = Path(__file__).parent
SUBMITTER_COUNT = 50
TIMEOUT_SECONDS = 900.0
# The workflow types of temporal_baselines.py. Each runs on a task queue of the same name.
TEXTBOOK_WORKFLOW, EMPTY_WORKFLOW = "TextbookWorkflow", "EmptyWorkflow"

# Submits the message with the given number.
SubmitFunction = Callable[[int], Awaitable[object]]


class Arrival(NamedTuple):
    arrived_at: float  # `time.monotonic()`
    body: str


class BenchmarkProcess(Process):
    """A child process that is ready once its output contains `ready_marker` at least `marker_count` times."""

    def __init__(
        self, command: list[str], log_path: Path, ready_marker: str, marker_count: int = 1, env: dict | None = None
    ) -> None:
        super().__init__(log_path.stem, command, log_path, env)
        self._ready_marker, self._marker_count = ready_marker, marker_count

    def is_ready(self) -> bool:
        return self.read_output().count(self._ready_marker) >= self._marker_count


class BenchmarkHarness:
    """A running stack, with its clients, one worker process and access to the receiver. See `open_harness`."""

    def __init__(self, stack: Stack, http: aiohttp.ClientSession, temporal: Client, receiver_url: str) -> None:
        self.stack, self.http, self.temporal, self._receiver_url = stack, http, temporal, receiver_url
        self.reach = AsyncReach.temporal(stack.config_path, agent_id="bot")
        self.worker = self.create_worker(1)
        self._id_counter = itertools.count()

    def make_unique_id(self) -> str:
        return f"run{next(self._id_counter)}"

    def create_worker(self, process_count: int) -> BenchmarkProcess:
        command = [*CLI_COMMAND, "worker", "--config", str(self.stack.config_path), "--processes", str(process_count)]
        command += ["--metrics-port", str(find_free_port())]
        log_path = self.stack.directory / f"worker-of-{process_count}.log"
        return BenchmarkProcess(command, log_path, '"worker_ready"', process_count)

    @contextmanager
    def stop_worker_temporarily(self) -> Iterator[None]:
        self.worker.stop()
        try:
            yield
        finally:
            self.worker.start()

    def create_python_process(
        self, module: str, *args: str, ready_marker: str = "ready", marker_count: int = 1, **env: str
    ) -> BenchmarkProcess:
        """Return an unstarted process for `python -m module args`, which can import the modules of this directory."""
        python_path = os.pathsep.join([str(BENCHMARKS_DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])])
        command, log_path = [sys.executable, "-P", "-m", module, *args], self.stack.directory / f"{module}.log"
        return BenchmarkProcess(command, log_path, ready_marker, marker_count, {"PYTHONPATH": python_path, **env})

    async def wait_for_arrivals(self, count: int) -> list[Arrival]:
        """Return the next `count` distinct messages at the receiver, in order of arrival."""
        async with self.http.get(f"{self._receiver_url}/arrivals?count={count}") as response:
            arrivals = await response.json()
        if len(arrivals) != count:
            raise AssertionError(f"expected {count} distinct messages at the receiver, got {len(arrivals)}")
        return [*map(Arrival._make, arrivals)]

    async def measure_throughput(self, count: int, submission: Awaitable[object]) -> float:
        """Return messages per second, from the start of `submission` to the last of its `count` arrivals."""
        started_at = time.monotonic()
        await submission
        return count / ((await self.wait_for_arrivals(count))[-1].arrived_at - started_at)

    async def count_workflows(self, query: str) -> int:
        request = CountWorkflowExecutionsRequest(namespace=self.temporal.namespace, query=query)
        return (await self.temporal.workflow_service.count_workflow_executions(request)).count

    async def wait_until_no_workflow_matches(self, query: str) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while await self.count_workflows(query):
                await asyncio.sleep(0.2)

    async def wait_until_workflows_close(self) -> None:
        """Wait for the workflows of the last measurement, so that their load does not distort the next one."""
        workflow_types = f"'{TEXTBOOK_WORKFLOW}', '{EMPTY_WORKFLOW}', 'ReachRequest', 'ReachBatch'"
        await asyncio.sleep(0.2)
        await self.wait_until_no_workflow_matches(f"ExecutionStatus = 'Running' AND WorkflowType IN ({workflow_types})")


async def submit_sequences(sequences: Iterable[Iterable[int]], submit: SubmitFunction) -> None:
    """Call `submit` for every number: serially within a sequence, and concurrently across `sequences`."""

    async def submit_sequence(sequence: Iterable[int]) -> None:
        for number in sequence:
            await submit(number)

    await asyncio.gather(*map(submit_sequence, sequences))


async def submit_concurrently(count: int, submit: SubmitFunction) -> None:
    """Call `submit` for every number in `range(count)`, from `SUBMITTER_COUNT` tasks that share one iterator."""
    await submit_sequences([iter(range(count))] * SUBMITTER_COUNT, submit)


@asynccontextmanager
async def open_harness() -> AsyncIterator[BenchmarkHarness]:
    """Start all processes. The configuration defines channels, agents and people; every setting has its default."""
    http_port, smtp_port, secret = find_free_port(), find_free_port(), new_secret()
    receiver_url = f"http://{HOST}:{http_port}"
    email_settings = {"url": f"smtp://{HOST}:{smtp_port}", "from": "agent@example.com", "to": "ops@example.com"}
    listener = {"key": generate_key("agent"), "secrets": [secret], "callback_url": f"{receiver_url}/events"}
    config = {
        "channels": {
            "hook": {"type": "webhook", "url": f"{receiver_url}/hook", "secrets": [secret]},
            "mail": {"type": "email", **email_settings},
        },
        "default_channel": "hook",
        "agents": {"listener": listener},
        "people": {"ada": {"addresses": {"mail": "ada@example.com"}}},
    }
    async with AsyncExitStack() as exit_stack:
        stack = exit_stack.enter_context(Stack(config, workers=0))
        os.environ.update(BENCH_SECRET=secret, BENCH_REDIS=stack.redis.url, BENCH_TEMPORAL=stack.temporal.address)
        os.environ.update(BENCH_HTTP_PORT=str(http_port), BENCH_SMTP_PORT=str(smtp_port))
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS), raise_for_status=True)
        await exit_stack.enter_async_context(session)
        harness = BenchmarkHarness(stack, session, await Client.connect(stack.temporal.address), receiver_url)
        exit_stack.enter_context(harness.create_python_process("receiver", str(http_port), str(smtp_port)))
        exit_stack.enter_context(harness.create_python_process("temporal_baselines"))
        exit_stack.enter_context(harness.worker)
        yield harness
