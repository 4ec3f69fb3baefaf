"""The limiter against real Redis. Quotas are per hour, so that no assertion depends on the machine's speed."""

import asyncio
import time
from operator import sub
from random import Random

import pytest
from redis import Redis
from support.redis_connection import open_redis

from agent_reach.core.attempts import SendInput
from agent_reach.core.channel_settings import ChannelSettings
from agent_reach.core.delivery import Envelope, Kind, Outcome
from agent_reach.core.ids import derive_delivery_id
from agent_reach.devstack.ports import find_free_port
from agent_reach.stores.redis.ledger import Ledger
from agent_reach.stores.redis.limiter import REBUILD_CLAIM_KEY, ChannelLimiter, LimitScope, _compute_pace
from agent_reach.stores.redis.offline_pacing import TimeSlots, WorkerPosition
from agent_reach.stores.redis.presence import Presence
from agent_reach.testing.conformance import reserve_closed_port
from agent_reach.testing.servers import RedisServer
from agent_reach.testing.waiting import wait_until

NOW = time.time()


def build_attempt(key, priority="P2", to=(), waited_seconds=0, **fields):
    envelope = Envelope(str(key), "bot", priority=priority)
    return SendInput(
        derive_delivery_id("bot", str(key)),
        envelope,
        "main",
        [*to],
        attempt_id="run/1",
        waiting_since=NOW - waited_seconds,
        **fields,
    )


class ChannelWorker:
    """One worker's limiter for the channel `main`, addressing deliveries by key."""

    def __init__(self, redis, **settings):
        self.limiter = ChannelLimiter(redis)
        self.settings = ChannelSettings(type="any", **settings)

    async def acquire_permit(self, *args, **fields):
        return await self.limiter.acquire_permit(build_attempt(*args, **fields), self.settings)

    async def wait_for_token(self, *args, **fields):
        return await self.limiter.wait_for_token(build_attempt(*args, **fields), self.settings)

    async def release_permit(self, key, **fields):
        await self.limiter.release_delivery(build_attempt(key, **fields), self.settings)

    async def grant_permits(self):
        permit_ids = await self.limiter.grant_next_permits(LimitScope("main"), self.settings)
        for permit_id in permit_ids:
            await self.limiter.confirm_grant(LimitScope("main"), permit_id)
        return [permit_id.split()[1] for permit_id in permit_ids]

    async def drain_queue(self):
        served_keys = []
        while granted := await self.grant_permits():
            served_keys += granted
            for key in granted:
                await self.release_permit(key)
        return served_keys


@pytest.fixture
async def redis(redis_server):
    async with open_redis(redis_server.url) as connection:
        yield connection


@pytest.mark.parametrize("rate, burst, interval", [("4/h", 1, 1125), ("100/h", 15, 45), (["1000/s", "20/h"], 3, 225)])
async def test_workers_share_small_burst_then_80_percent_of_quota(redis, rate, burst, interval):
    workers = [ChannelWorker(redis, rate=rate), ChannelWorker(redis, rate=rate)]
    waits = [await workers[n % 2].wait_for_token(n) for n in range(burst + 2)]
    assert waits[:burst] == [0] * burst
    assert all(interval - 5 < wait <= interval for wait in waits[burst:])


async def test_send_waits_for_token_that_is_due_soon(redis):
    worker, started_at = ChannelWorker(redis, rate="20/s"), time.monotonic()
    assert await asyncio.gather(*map(worker.wait_for_token, range(5))) == [0] * 5
    assert time.monotonic() - started_at > 4 / 16 - 0.005


async def test_throttled_recipient_blocks_no_other_and_consumes_no_channel_token(redis):
    worker = ChannelWorker(redis, rate="14/h", recipient_rate="1/h")
    assert (await worker.acquire_permit(1, to="a"), await worker.wait_for_token(1, to="a")) == (None, 0)
    assert await worker.acquire_permit(2, to="a") == 0 and await worker.wait_for_token(2, to="a") > 4400
    assert (await worker.acquire_permit(3, to="b"), await worker.wait_for_token(3, to="b")) == (None, 0)
    assert await worker.wait_for_token(4, to="c") > 300


async def test_concurrency_is_shared_and_released_permit_goes_to_wait_queue(redis):
    first, second = ChannelWorker(redis, concurrency=2), ChannelWorker(redis, concurrency=2)
    assert [
        await first.acquire_permit("a"),
        await second.acquire_permit("b"),
        await first.acquire_permit("c", waited_seconds=5),
    ] == [None, None, 0]
    assert await first.acquire_permit("a") is None and await second.grant_permits() == []
    await second.release_permit("a")
    assert await second.acquire_permit("d") == 1
    assert await first.grant_permits() == ["c"] and await second.acquire_permit("c") is None
    await first.release_permit("d")
    assert await first.grant_permits() == [] and await first.limiter.list_wait_queues() == []


async def test_permit_of_dead_worker_expires(redis, monkeypatch):
    monkeypatch.setattr("agent_reach.stores.redis.limiter.ATTEMPT_OVERHEAD_SECONDS", 0)
    worker = ChannelWorker(redis, concurrency=1, timeout="50ms")
    assert await worker.acquire_permit("lost") is None
    await asyncio.sleep(0.06)
    assert await worker.acquire_permit("next") is None


async def test_pause_blocks_new_queued_and_granted_requests(redis):
    worker, other_worker = ChannelWorker(redis), ChannelWorker(redis)
    assert await worker.acquire_permit("granted") is None
    await other_worker.limiter.pause_channel("main", 60)
    await other_worker.limiter.pause_channel("main", 0.001)
    assert None not in (await worker.acquire_permit("granted"), await worker.acquire_permit("urgent", "P0"))
    assert await worker.grant_permits() == []


async def test_pause_applies_to_token_reserved_earlier(redis, redis_server):
    worker = ChannelWorker(redis, rate="2/s")
    await worker.wait_for_token(1)
    async with redis.use_client() as client:
        due = await client.hget(state := LimitScope("main").keys[0], "1")
        wait_task = asyncio.create_task(worker.wait_for_token(2))
        while await client.hget(state, "1") == due:
            await asyncio.sleep(0)
    await worker.limiter.pause_channel("main", 60)
    assert await wait_task > 50


async def test_wait_queue_ranks_by_priority_retry_and_waiting_time(redis):
    worker = ChannelWorker(redis, concurrency=1)
    await worker.acquire_permit("active")
    await worker.acquire_permit("P3", "P3", waited_seconds=30)
    await worker.acquire_permit("retry", waited_seconds=20, is_retry=True)
    await worker.acquire_permit("first")
    await worker.acquire_permit("old-retry", waited_seconds=180, is_retry=True)
    await worker.acquire_permit("P1", "P1")
    await worker.acquire_permit("old-P3", "P3", waited_seconds=1800)
    assert await worker.acquire_permit("P0", "P0") == 0
    await worker.release_permit("active")
    assert await worker.drain_queue() == ["P0", "old-P3", "P1", "old-retry", "first", "retry", "P3"]


async def test_queued_p0s_leave_every_fifth_permit_to_lower_priorities(redis):
    worker = ChannelWorker(redis, concurrency=1)
    for key in ("active", "low1", "low2"):
        await worker.acquire_permit(key, "P3")
    for n in range(10):
        await worker.acquire_permit(n, "P0")
    await worker.release_permit("active")
    assert [n for n, key in enumerate(await worker.drain_queue(), 1) if "low" in key] == [5, 10]


async def test_new_p0s_do_not_starve_wait_queue(redis):
    worker = ChannelWorker(redis, concurrency=1)
    await worker.acquire_permit("active")
    await worker.acquire_permit("low", "P3")
    await worker.release_permit("active")
    for n in range(4):
        assert await worker.acquire_permit(n, "P0") is None
        await worker.release_permit(n)
    assert await worker.acquire_permit("fifth", "P0") == 0
    assert await worker.drain_queue() == ["low", "fifth"]


async def test_one_worker_claims_rebuild_after_flush(redis, redis_server):
    first, second = ChannelLimiter(redis), ChannelLimiter(redis)
    await first.claim_queue_rebuild()
    assert not await first.claim_queue_rebuild()
    redis_server.erase_data()
    assert [await second.claim_queue_rebuild(), await first.claim_queue_rebuild()] == [True, False]


async def test_finished_rebuild_claim_never_expires(redis):
    limiter = ChannelLimiter(redis)
    assert await limiter.claim_queue_rebuild()
    async with redis.use_client() as client:
        assert await client.pttl(REBUILD_CLAIM_KEY) > 0
        await limiter.report_rebuild(is_done=True)
        assert await client.pttl(REBUILD_CLAIM_KEY) == -1


async def test_finishing_earlier_rebuild_does_not_extend_later_claim(redis, redis_server):
    slow_limiter, dead_limiter = ChannelLimiter(redis), ChannelLimiter(redis)
    assert await slow_limiter.claim_queue_rebuild()
    redis_server.erase_data()
    assert await dead_limiter.claim_queue_rebuild()
    await slow_limiter.report_rebuild(is_done=True)
    async with redis.use_client() as client:
        assert await client.pttl(REBUILD_CLAIM_KEY) > 0


async def test_grant_repeats_until_confirmed(redis, monkeypatch):
    monkeypatch.setattr("agent_reach.stores.redis.limiter.TAKEOVER_TIMEOUT_MS", -1)
    worker = ChannelWorker(redis, concurrency=1)
    assert [await worker.acquire_permit("active"), await worker.acquire_permit("next")] == [None, 0]
    await worker.release_permit("active")
    assert await worker.limiter.grant_next_permits(LimitScope("main"), worker.settings)
    assert await worker.limiter.list_wait_queues() == [LimitScope("main")]
    assert [await worker.grant_permits(), await worker.grant_permits()] == [["next"], []]
    assert await worker.limiter.list_wait_queues() == []


async def test_worker_without_redis_enforces_rate_and_local_pause():
    with reserve_closed_port() as port:
        async with open_redis(f"redis://127.0.0.1:{port}") as redis:
            worker, unlimited_worker = ChannelWorker(redis, rate="5/h"), ChannelWorker(redis)
            assert (await worker.acquire_permit(1), await worker.wait_for_token(1)) == (None, 0)
            assert max([await worker.wait_for_token(n) for n in (2, 3)]) > 3
            await unlimited_worker.limiter.pause_channel("main", 60)
            assert await unlimited_worker.wait_for_token(1) > 55
            assert [await worker.limiter.claim_queue_rebuild() for _ in range(3)] == [False, True, False]
            assert not await Presence(redis).is_online("li")


@pytest.mark.parametrize("worker_count", [1, 3, 8])
@pytest.mark.parametrize(
    "rate, recipient_rate", [("1/s", []), (["5/s", "20/min"], []), ("10/s", "20/min"), ([], "2/s")]
)
def test_workers_without_redis_use_most_of_quota_and_never_exceed_it(worker_count, rate, recipient_rate):
    settings, rng = ChannelSettings(type="any", rate=rate, recipient_rate=recipient_rate), Random(1)
    paces, slots = (_compute_pace(settings.rate), _compute_pace(settings.recipient_rate)), [
        TimeSlots() for _ in range(worker_count)
    ]
    sent, now = [], NOW
    while (now := now + rng.expovariate(30)) < NOW + 400:
        if 200 < now - NOW < 280:
            continue  # an idle period must not accumulate into a burst
        worker_index, to = rng.randrange(worker_count), rng.choice(["a1", "b2"]) if recipient_rate else ""
        if (
            wait := slots[worker_index].reserve_slot(WorkerPosition(worker_index, worker_count), *paces, to, now, 3)
        ) <= 3:
            sent.append((now + wait, to))
    limits = [(quota, sorted(at for at, _ in sent)) for quota in settings.rate]
    limits += [(quota, sorted(at for at, to in sent if to == "a1")) for quota in settings.recipient_rate]
    for quota, times in limits:
        assert min(map(sub, times[int(quota.count) :], times)) > quota.period_seconds - 1e-5
    assert max(len(times) / (quota.count * 320 / quota.period_seconds) for quota, times in limits) > 0.6


async def test_presence_expires_without_lease_renewal(redis):
    await Presence(redis, lease_seconds=0.05).renew_lease("li", "bot", "dead")
    await Presence(redis).renew_lease("wang", "bot", "alive")
    await asyncio.sleep(0.06)
    assert [await Presence(redis).is_online(user) for user in ("li", "wang")] == [False, True]


@pytest.fixture
def cluster():
    """One node with every slot. Like any cluster, it rejects a script whose keys are in different slots."""
    server = RedisServer()
    server.command += ["--cluster-enabled", "yes", "--cluster-port", str(find_free_port())]
    server.command += ["--cluster-announce-ip", "127.0.0.1"]
    with server, Redis.from_url(server.url) as client:
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: b"cluster_state:ok" in client.execute_command("CLUSTER", "INFO"))
        yield server


async def test_limiter_ledger_and_presence_work_on_cluster_and_survive_disconnect(cluster):
    async with open_redis(cluster.url, cluster=True) as redis:
        worker = ChannelWorker(redis, rate="100/h", recipient_rate="1/h", concurrency=1)
        assert [await worker.acquire_permit(1, to="a"), await worker.acquire_permit(2, to="b")] == [None, 0]
        assert await worker.wait_for_token(1, to="a") == 0 and 4400 < await worker.wait_for_token(1, to="a") <= 4500
        await worker.release_permit(1, to="a")
        assert await worker.limiter.list_wait_queues() == [LimitScope("main")] and await worker.grant_permits() == ["2"]
        await worker.limiter.pause_channel("main", 60)
        assert await worker.wait_for_token(3, to="c") > 55
        assert [await worker.limiter.claim_queue_rebuild() for _ in range(2)] == [True, False]

        ledger, sent = Ledger(redis), build_attempt("sent", reserved=True)
        await ledger.reserve_attempt(sent)
        assert (await ledger.claim_attempt(sent)).status == "claimed"
        await ledger.record_outcome(sent, Outcome(Kind.SENT, receipt="r-1"), False)
        assert (await ledger.look_up_attempt(sent)).outcome.receipt == "r-1"

        Redis.from_url(cluster.url).client_kill_filter(_type="normal")
        await Presence(redis).renew_lease("li", "bot", "connection")
        assert await Presence(redis).is_online("li", "bot")
