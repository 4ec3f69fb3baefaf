"""Measures rate limits and channel isolation under load, with two workers: `python benchmarks/limits.py [--scale 0.1]`.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

import argparse
import asyncio
import math
import os
import platform
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from agent_reach import AsyncReach
from agent_reach.core.signing import new_secret
from agent_reach.stores.redis.limiter import QUOTA_FRACTION
from agent_reach.testing.conformance import reserve_closed_port
from agent_reach.testing.receiver import Answer, MockReceiver, RecordedCall
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

BURST_QUOTA_PER_SECOND = 20
BACKLOG_QUOTA_PER_SECOND = 5  # low, so that the backlog grows faster than it drains
SUBMITTER_COUNT = 16
PROBE_INTERVAL_SECONDS = 0.04
TIMEOUT_SECONDS = 120


@dataclass
class ScenarioResult:
    scenario: str
    measurement: str
    target: str
    is_target_met: bool


class RateLimitedReceiver(MockReceiver):
    """Records when it first accepts each key. Responds with 429 beyond `quota_per_second` in any 1 s window."""

    def __init__(self, quota_per_second: float = math.inf) -> None:
        super().__init__()
        self.respond = self._enforce_quota
        self.arrival_times: dict[str, float] = {}  # by key, in order of arrival
        self.throttled_count = 0
        self._quota_per_second = quota_per_second
        self._sliding_window: deque[float] = deque()

    def _enforce_quota(self, call: RecordedCall) -> int:
        while self._sliding_window and self._sliding_window[0] <= call.time - 1:
            self._sliding_window.popleft()
        if len(self._sliding_window) >= self._quota_per_second:
            self.throttled_count += 1
            return 429
        self._sliding_window.append(call.time)
        self.arrival_times.setdefault(call.json["reach"]["envelope_id"], call.time)
        return 200


async def wait_until_async(predicate: Callable[[], object], timeout_seconds: float = TIMEOUT_SECONDS) -> None:
    await asyncio.to_thread(wait_until, predicate, timeout_seconds)


@asynccontextmanager
async def start_stack(**settings_by_channel: dict[str, Any]) -> AsyncIterator[AsyncReach]:
    """Start a stack with one webhook channel for each keyword argument, and yield a client of its gateway."""
    defaults = {"type": "webhook", "secrets": [new_secret()]}
    channels = {name: defaults | settings for name, settings in settings_by_channel.items()}
    with Stack({"channels": channels}, workers=2) as stack:
        async with AsyncReach(stack.url, api_key=stack.get_key()) as reach:
            yield reach


async def submit_messages(reach: AsyncReach, channel: str, count: int) -> list[str]:
    numbers, keys = iter(range(count)), []

    async def run_submitter() -> None:
        for number in numbers:
            keys.append((await reach.send(f"Message {number}", channel=channel)).envelope_id)

    await asyncio.gather(*(run_submitter() for _ in range(SUBMITTER_COUNT)))
    return keys


async def wait_until_routed(reach: AsyncReach, keys: list[str]) -> None:
    """Workers start requests in order of submission, so only the last of `keys` need to be polled."""
    async with asyncio.timeout(TIMEOUT_SECONDS):
        for key in keys[-SUBMITTER_COUNT:]:
            while not (await reach.status(key)).deliveries:
                await asyncio.sleep(0.25)


async def measure_p99_ms(reach: AsyncReach, receiver: RateLimitedReceiver, probe_count: int) -> float:
    """Return the p99 latency of the channel `healthy`, from scheduled submission to arrival.

    The schedule is fixed, so a stall counts for every probe that it delays (no coordinated omission).
    """
    started_at = time.monotonic()

    async def send_probe(number: int) -> tuple[str, float]:
        scheduled_at = started_at + number * PROBE_INTERVAL_SECONDS
        await asyncio.sleep(scheduled_at - time.monotonic())
        return (await reach.send("Probe", channel="healthy")).envelope_id, scheduled_at

    schedule = dict(await asyncio.gather(*map(send_probe, range(probe_count))))
    await wait_until_async(lambda: all(key in receiver.arrival_times for key in schedule))
    latencies = sorted(receiver.arrival_times[key] - scheduled_at for key, scheduled_at in schedule.items())
    return latencies[math.ceil(0.99 * probe_count) - 1] * 1000


async def measure_burst(count: int) -> ScenarioResult:
    with RateLimitedReceiver(BURST_QUOTA_PER_SECOND) as receiver:
        async with start_stack(limited={"url": receiver.url, "rate": f"{BURST_QUOTA_PER_SECOND}/s"}) as reach:
            started_at = time.monotonic()
            await submit_messages(reach, "limited", count)
            await wait_until_async(lambda: len(receiver.arrival_times) == count, TIMEOUT_SECONDS + count / 4)
    actual_seconds = max(receiver.arrival_times.values()) - started_at
    ideal_seconds = count / (BURST_QUOTA_PER_SECOND * QUOTA_FRACTION)
    deviation = actual_seconds / ideal_seconds - 1
    return ScenarioResult(
        f"Burst of {count:,} at a receiver that allows {BURST_QUOTA_PER_SECOND}/s",
        f"{receiver.throttled_count} throttled; {actual_seconds:.1f} s, ideal {ideal_seconds:.1f} s ({deviation:+.0%})",
        "no 429; within 15%",
        not receiver.throttled_count and abs(deviation) <= 0.15,
    )


async def measure_isolation(
    label: str, faulty_settings: dict[str, Any], backlog_size: int, probe_count: int
) -> ScenarioResult:
    """Compare a healthy channel's latency before and after `backlog_size` requests queue up on a faulty channel."""
    with RateLimitedReceiver() as receiver:
        async with start_stack(healthy={"url": receiver.url}, faulty=faulty_settings) as reach:
            await measure_p99_ms(reach, receiver, 20)  # warms up both workers
            idle_ms = await measure_p99_ms(reach, receiver, probe_count)
            await wait_until_routed(reach, await submit_messages(reach, "faulty", backlog_size))
            loaded_ms = await measure_p99_ms(reach, receiver, probe_count)
            delivered = (await reach.list(channel="faulty", status="delivered", limit=1000)).requests
    return ScenarioResult(
        f"{backlog_size - len(delivered):,} pending on {label}",
        f"healthy p99 {loaded_ms:.0f} ms, idle {idle_ms:.0f} ms ({loaded_ms / idle_ms:.1f}x)",
        "within 2x",
        loaded_ms <= 2 * idle_ms,
    )


async def measure_priority(backlog_size: int) -> ScenarioResult:
    """Count the requests of a backlog that arrive between the submission of a P0 and its arrival."""
    max_preceding_count = 2 * BACKLOG_QUOTA_PER_SECOND
    with RateLimitedReceiver(BACKLOG_QUOTA_PER_SECOND) as receiver:
        async with start_stack(limited={"url": receiver.url, "rate": f"{BACKLOG_QUOTA_PER_SECOND}/s"}) as reach:
            keys: list[str] = []
            async with asyncio.timeout(TIMEOUT_SECONDS + backlog_size / 4):
                while (missing_count := backlog_size - len(keys) + len(receiver.arrival_times)) > 0:
                    keys += await submit_messages(reach, "limited", missing_count + 2 * BACKLOG_QUOTA_PER_SECOND)
                    await wait_until_routed(reach, keys)
            started_at, drained_count = time.monotonic(), len(receiver.arrival_times)
            p0_key = (await reach.send("Urgent", channel="limited", priority="P0")).envelope_id
            await wait_until_async(lambda: p0_key in receiver.arrival_times)
    preceding_count = [*receiver.arrival_times].index(p0_key) - drained_count
    return ScenarioResult(
        f"P0 behind a backlog of {len(keys) - drained_count:,} at {BACKLOG_QUOTA_PER_SECOND}/s",
        f"arrived in {receiver.arrival_times[p0_key] - started_at:.1f} s, after {preceding_count} backlog requests",
        f"after at most {max_preceding_count}",
        preceding_count <= max_preceding_count,
    )


async def run_scenarios(scale: float) -> AsyncIterator[ScenarioResult]:
    backlog_size, faulty_backlog_size, probe_count = (max(round(size * scale), 20) for size in (500, 1000, 200))
    yield await measure_burst(backlog_size)
    with reserve_closed_port() as port:
        settings = {"url": f"http://127.0.0.1:{port}"}
        yield await measure_isolation("an unreachable channel", settings, faulty_backlog_size, probe_count)
    with MockReceiver() as slow_receiver:
        slow_receiver.respond = lambda call: Answer(delay=90)
        settings = {"url": slow_receiver.url, "timeout": "2m"}
        yield await measure_isolation("a slow channel", settings, faulty_backlog_size, probe_count)
    yield await measure_priority(backlog_size)


async def main(scale: float) -> int:
    print(f"{os.cpu_count()} {platform.machine()} cores, two workers, scale {scale:g}\n")
    print("| Scenario | Measurement | Target | Met |\n|---|---|---|---|")
    has_missed_target = False
    async for result in run_scenarios(scale):
        cells = result.scenario, result.measurement, result.target, "yes" if result.is_target_met else "no"
        print(f"| {' | '.join(cells)} |", flush=True)
        has_missed_target |= not result.is_target_met
    return int(has_missed_target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier for every request count (default: 1)")
    sys.exit(asyncio.run(main(parser.parse_args().scale)))
