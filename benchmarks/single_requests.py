"""Measurements of requests that have one workflow each. Throughput is in messages per second."""

import asyncio
import json
import time
from collections.abc import Awaitable
from statistics import median

from harness import TEXTBOOK_WORKFLOW, BenchmarkHarness, SubmitFunction, submit_concurrently, submit_sequences
from payloads import build_payload

from agent_reach import AsyncReach

SAMPLE_PAUSE_SECONDS = 0.05  # lets the system become idle between latency samples


def create_baseline_submitter(harness: BenchmarkHarness, workflow_type: str, channel: str = "hook") -> SubmitFunction:
    prefix = harness.make_unique_id()

    def start_workflow(number: int) -> Awaitable[object]:
        message = {"key": f"{prefix}-{number}", "channel": channel, "payload": build_payload(number)}
        return harness.temporal.start_workflow(workflow_type, message, id=message["key"], task_queue=workflow_type)

    return start_workflow


def create_reach_submitter(harness: BenchmarkHarness, **fields: object) -> SubmitFunction:
    prefix = harness.make_unique_id()
    return lambda number: harness.reach.send(build_payload(number), key=f"{prefix}-{number}", **fields)


async def measure_unordered_throughput(harness: BenchmarkHarness, count: int, submit: SubmitFunction) -> float:
    return await harness.measure_throughput(count, submit_concurrently(count, submit))


async def measure_ordered_throughput(harness: BenchmarkHarness, count: int, thread_count: int) -> float:
    """Within a thread the submissions are serial, because their order defines the order of delivery."""
    prefix, started_at = harness.make_unique_id(), time.monotonic()

    def get_thread_index(number: int) -> int:
        return number % thread_count

    def send_message(number: int) -> Awaitable[object]:
        thread_id = f"{prefix}-{get_thread_index(number)}"
        return harness.reach.send(build_payload(number), key=f"{prefix}-{number}", thread_id=thread_id)

    await submit_sequences([range(index, count, thread_count) for index in range(thread_count)], send_message)
    arrivals = await harness.wait_for_arrivals(count)
    numbers = [json.loads(arrival.body)["payload"]["number"] for arrival in arrivals]
    if sorted(numbers, key=get_thread_index) != sorted(range(count), key=get_thread_index):
        raise AssertionError("a thread's messages arrived out of order")
    return count / (arrivals[-1].arrived_at - started_at)


async def measure_arrival_latency_ms(harness: BenchmarkHarness, sample_count: int, submit: SubmitFunction) -> float:
    """Return the median time from a call of `submit` to its arrival at the receiver."""
    samples_ms = []
    for number in range(sample_count):
        samples_ms.append(1000 / await harness.measure_throughput(1, submit(number)))
        await asyncio.sleep(SAMPLE_PAUSE_SECONDS)
    return median(samples_ms)


async def measure_textbook_workflow_ms(harness: BenchmarkHarness, sample_count: int) -> float:
    """Return the median time from the start of a textbook workflow to its close."""
    submit, samples_ms = create_baseline_submitter(harness, TEXTBOOK_WORKFLOW), []
    for number in range(sample_count):
        started_at = time.monotonic()
        await (await submit(number)).result()
        samples_ms.append(1000 * (time.monotonic() - started_at))
        await asyncio.sleep(SAMPLE_PAUSE_SECONDS)
    await harness.wait_for_arrivals(sample_count)
    return median(samples_ms)


async def measure_callback_latency_ms(harness: BenchmarkHarness, sample_count: int) -> float:
    """Return the median time from a POST to `reply_url` until the event arrives at the agent's `callback_url`."""
    agent, key = AsyncReach.temporal(harness.stack.config_path, agent_id="listener"), harness.make_unique_id()
    await (await agent.send(build_payload(0), key=key, thread_id=key)).wait()
    [arrival] = await harness.wait_for_arrivals(1)

    async def post_callback(number: int) -> None:
        async with harness.http.post(json.loads(arrival.body)["reach"]["reply_url"], json={"number": number}):
            pass

    return await measure_arrival_latency_ms(harness, sample_count, post_callback)
