"""Health scores, the circuit breaker and sliding windows, on a real Redis."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from support.redis_connection import open_redis

from agent_reach.activities.delivery.admission import AdmissionController
from agent_reach.core.attempts import AdmitInput
from agent_reach.core.delivery import Envelope
from agent_reach.core.fields import Rate
from agent_reach.services import channel_health
from agent_reach.services.channel_health import HealthTracker
from agent_reach.stores.redis.sliding_windows import SlidingWindows

pytestmark = pytest.mark.asyncio


def build_attempt(key="k", **fields):
    return AdmitInput(key, Envelope(key, "bot"), "hook", attempt_id="holder", **fields)


def record_failures(health, count):
    for _ in range(count):
        health.record_attempt("hook", False, 0.01, 15)


async def count_diverted(health, attempts):
    policy = SimpleNamespace(state=SimpleNamespace(paused={}), channels={}, find_address_owner=lambda *_: None)
    admission = AdmissionController(SimpleNamespace(load_policy=AsyncMock(return_value=policy)), health, None)
    return sum([bool(await admission.check_admission(attempt)) for attempt in attempts])


async def test_workers_share_failures_and_recovery(redis_server):
    async with open_redis(redis_server.url) as redis:
        first_worker, second_worker = HealthTracker(redis), HealthTracker(redis)
        for health in (first_worker, second_worker):
            record_failures(health, 3)
            assert not health.get_health("hook").is_open
            await health.sync_with_redis()
        await first_worker.sync_with_redis()
        assert first_worker.get_health("hook").is_open and second_worker.get_health("hook").is_open
        for _ in range(2):
            first_worker.record_attempt("hook", True, 0.01, 15)
        await first_worker.sync_with_redis()
        await second_worker.sync_with_redis()
        assert second_worker.get_health("hook").traffic_share == 1


async def test_slow_channel_diverts_part_of_traffic_with_fallback():
    health = HealthTracker(None)
    for _ in range(50):
        health.record_attempt("hook", True, 13.5, 15)
    assert 400 < await count_diverted(health, [build_attempt(str(n), has_fallback=True) for n in range(1000)]) < 600
    assert await count_diverted(health, [build_attempt(str(n)) for n in range(100)]) == 0


async def test_channel_health_does_not_apply_to_message_with_own_url():
    record_failures(health := HealthTracker(None), 20)
    assert await count_diverted(health, [build_attempt(has_fallback=True, to=["https://own.example"])] * 5) == 0


async def test_hanging_sends_open_breaker_before_timeout(redis_server, monkeypatch):
    monkeypatch.setattr(channel_health, "MIN_STALL_SECONDS", 0.05)
    async with open_redis(redis_server.url) as redis, asyncio.timeout(30):
        health = HealthTracker(redis)
        attempt = build_attempt()
        with health.track_in_flight(attempt), health.track_in_flight(attempt), health.track_in_flight(attempt):
            sync_task = asyncio.create_task(health.run_sync_loop(list))
            while not health.get_health("hook").is_open:
                await asyncio.sleep(0.02)
        sync_task.cancel()


@pytest.mark.parametrize("is_redis_available", [True, False])
async def test_sliding_window_accepts_unordered_entries_and_counts_each_once(redis_server, is_redis_available):
    if not is_redis_available:
        redis_server.kill()
    async with open_redis(redis_server.url) as redis:
        windows = SlidingWindows(redis)
        entries = [("c", 1009), ("b", 1005), ("a", 1001), ("b", 1009), ("d", 1014), ("e", 1016)]
        accepted = [not await windows.consume("quota", [Rate(2, 10)], key, at) for key, at in entries]
    assert accepted == [True, True, False, True, False, True]
