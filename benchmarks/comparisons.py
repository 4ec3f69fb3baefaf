"""The benchmarks of run.py. Each round runs Agent-Reach and its baselines in sequence; results are medians."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

from harness import EMPTY_WORKFLOW, TEXTBOOK_WORKFLOW, BenchmarkHarness, submit_concurrently
from high_volume import (
    WARM_UP_MESSAGE_COUNT,
    WORKER_PROCESS_COUNT,
    create_open_approvals,
    measure_approval_round_trip_ms,
    measure_backlog_ms_per_request,
    measure_batch_throughput,
    measure_idle_worker_usage,
    measure_task_queue_throughput,
)
from payloads import build_payload, build_uniform_messages, build_varied_messages
from single_requests import (
    create_baseline_submitter,
    create_reach_submitter,
    measure_arrival_latency_ms,
    measure_callback_latency_ms,
    measure_ordered_throughput,
    measure_textbook_workflow_ms,
    measure_unordered_throughput,
)

OPEN_REQUESTS_QUERY = "WorkflowType = 'ReachRequest' AND ExecutionStatus = 'Running'"

# Takes one sample.
Measurement = Callable[[], Awaitable[float]]


@dataclass
class ComparisonRow:
    """One table row. The fields are in the order of the columns."""

    workload: str
    result: str
    baseline: str = ""
    baseline_result: str = ""
    ratio: str = ""
    target: str = ""
    is_target_met: bool | None = None


def compare_throughput(
    workload: str, rate: float, baseline: str, baseline_rate: float, min_ratio: float
) -> ComparisonRow:
    ratio = rate / baseline_rate
    cells = workload, f"{rate:,.0f}/s", baseline, f"{baseline_rate:,.0f}/s", f"{ratio:.2f}x", f"≥ {min_ratio}x"
    return ComparisonRow(*cells, is_target_met=ratio >= min_ratio)


def compare_duration(
    workload: str, duration_ms: float, baseline: str, baseline_ms: float, max_ratio: float
) -> ComparisonRow:
    ratio = duration_ms / baseline_ms
    cells = workload, f"{duration_ms:.3g} ms", baseline, f"{baseline_ms:.3g} ms", f"{ratio:.2f}x", f"≤ {max_ratio}x"
    return ComparisonRow(*cells, is_target_met=ratio <= max_ratio)


class ComparisonSuite:
    """Each `measure_*` method runs one benchmark, and yields its table rows."""

    def __init__(self, harness: BenchmarkHarness, scale: float, round_count: int) -> None:
        self._harness, self._scale, self._round_count = harness, scale, round_count
        self._request_count = self._scale_count(200)

    def _scale_count(self, count: int) -> int:
        return max(round(count * self._scale), 3)

    async def _measure_medians(self, *measurements: Measurement, wait_for_close: bool = True) -> list[float]:
        """Sample each of `measurements` once per round. `wait_for_close` requires that no request stays open."""
        samples_by_measurement: list[list[float]] = [[] for _ in measurements]
        for _ in range(self._round_count):
            for take_sample, samples in zip(measurements, samples_by_measurement, strict=True):
                samples.append(await take_sample())
                if wait_for_close:
                    await self._harness.wait_until_workflows_close()
        return [median(samples) for samples in samples_by_measurement]

    async def _measure_reach_throughput(self, **fields: str) -> float:
        submit = create_reach_submitter(self._harness, **fields)
        return await measure_unordered_throughput(self._harness, self._request_count, submit)

    async def _measure_baseline_throughput(self, workflow_type: str, channel: str = "hook") -> float:
        submit = create_baseline_submitter(self._harness, workflow_type, channel)
        return await measure_unordered_throughput(self._harness, self._request_count, submit)

    async def warm_up_workers(self) -> None:
        harness = self._harness
        for submit in (
            create_baseline_submitter(harness, EMPTY_WORKFLOW),
            create_baseline_submitter(harness, TEXTBOOK_WORKFLOW),
            create_reach_submitter(harness),
            create_reach_submitter(harness, channel="mail"),
        ):
            await measure_unordered_throughput(harness, 10, submit)
        await harness.wait_until_workflows_close()

    async def measure_webhooks(self) -> AsyncIterator[ComparisonRow]:
        reach_rate, textbook_rate, empty_rate = await self._measure_medians(
            self._measure_reach_throughput,
            lambda: self._measure_baseline_throughput(TEXTBOOK_WORKFLOW),
            lambda: self._measure_baseline_throughput(EMPTY_WORKFLOW),
        )
        yield compare_throughput("Single webhooks", reach_rate, "textbook workflow", textbook_rate, 2)
        yield compare_throughput("Single webhooks", reach_rate, "empty workflow", empty_rate, 0.75)

    async def measure_latency(self) -> AsyncIterator[ComparisonRow]:
        measure_latency_ms = partial(measure_arrival_latency_ms, self._harness, self._scale_count(15))
        reach_ms, textbook_ms = await self._measure_medians(
            lambda: measure_latency_ms(create_reach_submitter(self._harness)),
            lambda: measure_latency_ms(create_baseline_submitter(self._harness, TEXTBOOK_WORKFLOW)),
        )
        yield compare_duration("Idle p50 to arrival", reach_ms, "textbook workflow", textbook_ms, 0.5)

    async def measure_emails(self) -> AsyncIterator[ComparisonRow]:
        reach_rate, textbook_rate = await self._measure_medians(
            lambda: self._measure_reach_throughput(channel="mail"),
            lambda: self._measure_baseline_throughput(TEXTBOOK_WORKFLOW, "mail"),
        )
        yield compare_throughput("Single e-mails", reach_rate, "textbook workflow", textbook_rate, 1.5)

    async def measure_ordered_threads(self) -> AsyncIterator[ComparisonRow]:
        single_thread_rate, multi_thread_rate, textbook_rate = await self._measure_medians(
            lambda: measure_ordered_throughput(self._harness, self._request_count, thread_count=1),
            lambda: measure_ordered_throughput(self._harness, self._request_count, thread_count=100),
            lambda: self._measure_baseline_throughput(TEXTBOOK_WORKFLOW),
        )
        yield compare_throughput("Ordered, in 1 thread", single_thread_rate, "textbook workflow", textbook_rate, 1)
        yield compare_throughput("Ordered, in 100 threads", multi_thread_rate, "textbook workflow", textbook_rate, 1)

    async def measure_callbacks(self) -> AsyncIterator[ComparisonRow]:
        sample_count = self._scale_count(15)
        reach_ms, textbook_ms = await self._measure_medians(
            lambda: measure_callback_latency_ms(self._harness, sample_count),
            lambda: measure_textbook_workflow_ms(self._harness, sample_count),
        )
        yield compare_duration("Callback to event, p50", reach_ms, "one textbook workflow", textbook_ms, 1)

    async def measure_batches(self) -> AsyncIterator[ComparisonRow]:
        harness, count = self._harness, self._scale_count(20_000)
        # A trial run with a tenth of the messages selects the faster task queue library as the baseline.
        trial_messages = build_uniform_messages(count // 10 + 1)
        uniform_messages, varied_messages = build_uniform_messages(count), build_varied_messages(count)
        trial_rates = {
            library: await measure_task_queue_throughput(harness, library, trial_messages)
            for library in ("Dramatiq", "Celery")
        }
        slower, faster = sorted(trial_rates, key=trial_rates.get)
        with harness.stop_worker_temporarily(), harness.create_worker(WORKER_PROCESS_COUNT):
            await measure_batch_throughput(harness, build_uniform_messages(WARM_UP_MESSAGE_COUNT))
            uniform_rate, uniform_baseline_rate, varied_rate, varied_baseline_rate = await self._measure_medians(
                lambda: measure_batch_throughput(harness, uniform_messages),
                lambda: measure_task_queue_throughput(harness, faster, uniform_messages),
                lambda: measure_batch_throughput(harness, varied_messages),
                lambda: measure_task_queue_throughput(harness, faster, varied_messages),
            )
        baseline = f"{faster} (trial run: {trial_rates[faster]:,.0f}/s; {slower}: {trial_rates[slower]:,.0f}/s)"
        yield compare_throughput(f"{count:,} webhooks in batches", uniform_rate, baseline, uniform_baseline_rate, 2)
        yield compare_throughput(f"{count:,} varied webhooks in batches", varied_rate, faster, varied_baseline_rate, 2)

    async def measure_batch_growth(self) -> AsyncIterator[ComparisonRow]:
        count = self._scale_count(1000)
        small_rate, large_rate = await self._measure_medians(
            lambda: measure_batch_throughput(self._harness, build_uniform_messages(count)),
            lambda: measure_batch_throughput(self._harness, build_uniform_messages(10 * count)),
        )
        workload = f"Per item, batch of {10 * count:,}"
        yield compare_duration(workload, 1000 / large_rate, f"batch of {count:,}", 1000 / small_rate, 1.3)

    async def measure_backlog_growth(self) -> AsyncIterator[ComparisonRow]:
        count = self._scale_count(100)
        for label, is_ordered in (("backlog", False), ("single-thread backlog", True)):
            small_ms, large_ms = await self._measure_medians(
                partial(measure_backlog_ms_per_request, self._harness, count, is_ordered),
                partial(measure_backlog_ms_per_request, self._harness, 10 * count, is_ordered),
            )
            workload = f"Per request, {label} of {10 * count:,}"
            yield compare_duration(workload, large_ms, f"{label} of {count:,}", small_ms, 1.3)

    async def measure_approval_growth(self) -> AsyncIterator[ComparisonRow]:
        harness, count, keys, medians_ms = self._harness, self._scale_count(100), [], []
        measure_round_trip_ms = partial(measure_approval_round_trip_ms, harness, sample_count=5)
        for additional_count in (count, 9 * count):
            keys += await create_open_approvals(harness, additional_count)
            await harness.wait_until_no_workflow_matches(f"{OPEN_REQUESTS_QUERY} AND ReachStatus != 'waiting'")
            medians_ms += await self._measure_medians(measure_round_trip_ms, wait_for_close=False)
        await submit_concurrently(
            len(keys), lambda index: harness.temporal.get_workflow_handle(keys[index]).terminate()
        )
        small_ms, large_ms = medians_ms
        yield compare_duration(f"Approval round trip, {10 * count:,} open", large_ms, f"{count:,} open", small_ms, 1.3)

    async def measure_state_transitions(self) -> AsyncIterator[ComparisonRow]:
        """Read the counts from real workflows. An ordered request includes those that it adds to its thread."""
        harness, thread_id = self._harness, self._harness.make_unique_id()

        async def count_transitions(workflow_id: str) -> int:
            description = await harness.temporal.get_workflow_handle(workflow_id).describe()
            return description.raw_description.workflow_execution_info.state_transition_count

        async def run_and_count(submission: Awaitable, arrival_count: int = 1) -> int:
            handle = await submission  # the SDK's or Temporal's
            await harness.wait_for_arrivals(arrival_count)
            await harness.wait_until_workflows_close()
            return await count_transitions(getattr(handle, "envelope_id", None) or handle.id)

        transition_counts = {
            "textbook workflow": await run_and_count(create_baseline_submitter(harness, TEXTBOOK_WORKFLOW)(0)),
            "empty workflow": await run_and_count(create_baseline_submitter(harness, EMPTY_WORKFLOW)(0)),
            "webhook": await run_and_count(create_reach_submitter(harness)(0)),
            "e-mail": await run_and_count(create_reach_submitter(harness, channel="mail")(0)),
        }

        thread_workflow_id = f"reach:thread:bot:{thread_id}"
        await run_and_count(create_reach_submitter(harness, thread_id=thread_id)(0))  # starts the thread's workflow
        initial_thread_transitions = await count_transitions(thread_workflow_id)
        request_transitions = await run_and_count(create_reach_submitter(harness, thread_id=thread_id)(1))
        added_thread_transitions = await count_transitions(thread_workflow_id) - initial_thread_transitions
        transition_counts["ordered webhook"] = request_transitions + added_thread_transitions

        batch_size = min(self._scale_count(10_000), 10_000)
        items = [
            {"envelope_id": f"{thread_id}-{number}", "payload": {"text": build_payload(number)["text"]}}
            for number in range(batch_size)
        ]
        transition_counts[f"batch of {batch_size:,}"] = await run_and_count(harness.reach.send_many(items), batch_size)
        for workload, transition_count in transition_counts.items():
            yield ComparisonRow(f"State transitions: {workload}", str(transition_count))

    async def measure_idle_worker(self) -> AsyncIterator[ComparisonRow]:
        count = self._scale_count(10_000)
        memory_mb, cpu_percent = await measure_idle_worker_usage(self._harness, count)
        yield ComparisonRow(
            f"Memory, {count:,} scheduled", f"{memory_mb:.0f} MB", target="< 300 MB", is_target_met=memory_mb < 300
        )
        yield ComparisonRow(
            f"CPU, {count:,} scheduled", f"{cpu_percent:.1f}% of a core", target="< 5%", is_target_met=cpu_percent < 5
        )


# By command-line name, in order of execution.
BENCHMARKS = {
    "webhooks": ComparisonSuite.measure_webhooks,
    "latency": ComparisonSuite.measure_latency,
    "emails": ComparisonSuite.measure_emails,
    "ordered": ComparisonSuite.measure_ordered_threads,
    "callback": ComparisonSuite.measure_callbacks,
    "batches": ComparisonSuite.measure_batches,
    "batch_growth": ComparisonSuite.measure_batch_growth,
    "backlog_growth": ComparisonSuite.measure_backlog_growth,
    "approval_growth": ComparisonSuite.measure_approval_growth,
    "transitions": ComparisonSuite.measure_state_transitions,
    "waiting": ComparisonSuite.measure_idle_worker,  # must be last, because its requests stay open
}
