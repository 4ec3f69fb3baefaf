"""Measurements at high volume: batches, the task queue baselines, backlogs and open requests."""

import asyncio
import time
from statistics import median

import psutil
from harness import BenchmarkHarness, BenchmarkProcess, submit_concurrently, submit_sequences
from payloads import build_payload, build_uniform_messages
from single_requests import create_reach_submitter

from agent_reach import AsyncReach

WORKER_PROCESS_COUNT = 2
WARM_UP_MESSAGE_COUNT = 200
CPU_SAMPLE_SECONDS = 5.0


async def measure_batch_throughput(harness: BenchmarkHarness, messages: list[dict]) -> float:
    prefix = harness.make_unique_id()
    items = ({"envelope_id": f"{prefix}-{number}", **message} for number, message in enumerate(messages))
    return await harness.measure_throughput(len(messages), harness.reach.send_many(items))


def create_task_queue_worker(harness: BenchmarkHarness, library: str) -> BenchmarkProcess:
    """Return an unstarted worker of `library`, which is "Dramatiq" or "Celery"."""
    if library == "Dramatiq":
        args = ["task_queues", "--processes", str(WORKER_PROCESS_COUNT), "--threads", "2"]
        return harness.create_python_process(
            "dramatiq",
            *args,
            ready_marker="is ready for action",
            marker_count=WORKER_PROCESS_COUNT,
            dramatiq_queue_prefetch="256",
        )
    args = ["--app", "task_queues.celery_app", "worker", "--concurrency", str(WORKER_PROCESS_COUNT)]
    args += ["--loglevel", "warning", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    env = {"C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1"}
    return harness.create_python_process("celery", *args, ready_marker="[queues]", **env)


async def measure_task_queue_throughput(harness: BenchmarkHarness, library: str, messages: list[dict]) -> float:
    from task_queues import ENQUEUE_FUNCTIONS  # reads `BENCH_REDIS` on import, which `open_harness` must set first

    async def enqueue_messages(messages: list[dict]) -> None:
        prefix = harness.make_unique_id()
        for number, message in enumerate(messages):
            ENQUEUE_FUNCTIONS[library](f"{prefix}-{number}", message["payload"])

    with create_task_queue_worker(harness, library):
        warm_up_messages = build_uniform_messages(WARM_UP_MESSAGE_COUNT)
        await harness.measure_throughput(WARM_UP_MESSAGE_COUNT, enqueue_messages(warm_up_messages))
        return await harness.measure_throughput(len(messages), enqueue_messages(messages))


async def measure_backlog_ms_per_request(harness: BenchmarkHarness, backlog_size: int, is_ordered: bool) -> float:
    """Start a worker with `backlog_size` pending requests, which share one thread if `is_ordered`."""
    with harness.stop_worker_temporarily():
        if is_ordered:
            submit = create_reach_submitter(harness, thread_id=harness.make_unique_id())
            await submit_sequences([range(backlog_size)], submit)
        else:
            await submit_concurrently(backlog_size, create_reach_submitter(harness))
    worker_ready_at = time.monotonic()
    arrivals = await harness.wait_for_arrivals(backlog_size)
    return 1000 * (arrivals[-1].arrived_at - worker_ready_at) / backlog_size


async def create_open_approvals(harness: BenchmarkHarness, count: int) -> list[str]:
    """Request `count` approvals, and return their keys once their e-mails have arrived."""
    prefix = harness.make_unique_id()
    keys = [f"{prefix}-{number}" for number in range(count)]
    fields = {"channel": "mail", "expect": {"type": "approval", "approvers": ["ada"], "timeout": "1d"}}
    await submit_concurrently(count, lambda n: harness.reach.send(build_payload(n), key=keys[n], **fields))
    await harness.wait_for_arrivals(count)
    return keys


async def measure_approval_round_trip_ms(harness: BenchmarkHarness, sample_count: int) -> float:
    """Return the median time to request an approval, approve it, and read the final status."""
    samples_ms = []
    async with AsyncReach(harness.stack.url, api_key=harness.stack.get_key("ada")) as operator:
        for _ in range(sample_count):
            started_at = time.monotonic()
            [key] = await create_open_approvals(harness, 1)
            await harness.reach.status(key, wait=60)
            await operator.decide(key, "approve")
            if (status := (await harness.reach.status(key, wait=60, until_closed=True)).status) != "approved":
                raise AssertionError(f"expected status approved for key={key!r}, got {status}")
            samples_ms.append(1000 * (time.monotonic() - started_at))
    return median(samples_ms)


async def measure_idle_worker_usage(harness: BenchmarkHarness, request_count: int) -> tuple[float, float]:
    """Return the worker's resident memory in MB and its CPU in percent of a core, with `request_count` scheduled."""
    submit = create_reach_submitter(harness, send_at="2099-01-01T00:00:00Z")
    await submit_concurrently(request_count - 1, submit)
    last_workflow = harness.temporal.get_workflow_handle((await submit(request_count)).envelope_id)
    worker = psutil.Process(harness.worker.pid)
    async for event in last_workflow.fetch_history_events(wait_new_event=True):
        if event.HasField("timer_started_event_attributes"):
            break
    await asyncio.sleep(2)
    worker.cpu_percent()  # the first call starts the sampling interval
    await asyncio.sleep(CPU_SAMPLE_SECONDS)
    return worker.memory_info().rss / 1e6, worker.cpu_percent()
