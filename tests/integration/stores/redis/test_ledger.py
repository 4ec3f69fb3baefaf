"""What the ledger can and cannot prove, on a real Redis."""

import time

import pytest
from msgspec.structs import replace
from support.redis_connection import open_redis

from agent_reach.core.attempts import SendInput
from agent_reach.core.delivery import Envelope, Kind, Outcome
from agent_reach.stores.redis.ledger import Ledger

FIRST_ATTEMPT = SendInput(
    "a-delivery", Envelope("key", "bot"), "mail", attempt_id="run/1", admitted=True, reserved=True
)
SECOND_ATTEMPT = replace(FIRST_ATTEMPT, attempt_id="run/2", reserved=False)


@pytest.fixture
async def redis(redis_server):
    async with open_redis(redis_server.url) as connection:
        yield connection


async def test_lookup_voids_reserved_attempt_that_never_started(redis):
    ledger = Ledger(redis)
    await ledger.reserve_attempt(FIRST_ATTEMPT)
    assert (await ledger.look_up_attempt(FIRST_ATTEMPT)).status == "void"
    assert (await ledger.claim_attempt(FIRST_ATTEMPT)).status == "void"


async def test_reservation_proves_nothing_after_redis_restart(redis, redis_server):
    ledger = Ledger(redis)
    await ledger.reserve_attempt(FIRST_ATTEMPT)
    redis_server.stop()
    redis_server.start()
    assert (await ledger.look_up_attempt(FIRST_ATTEMPT)).status == "absent"


async def test_unfinished_attempt_blocks_next_and_sent_attempt_deduplicates_it(redis):
    ledger = Ledger(redis)
    await ledger.reserve_attempt(FIRST_ATTEMPT)
    assert (await ledger.claim_attempt(FIRST_ATTEMPT)).status == "claimed"
    assert (await ledger.claim_attempt(SECOND_ATTEMPT)).status == "doubt"
    await ledger.record_outcome(FIRST_ATTEMPT, Outcome(Kind.SENT, receipt="r-1"), False)
    assert (await ledger.claim_attempt(replace(SECOND_ATTEMPT, may_repeat=True))).outcome.receipt == "r-1"
    async with redis.use_client() as client:
        (key,) = await client.keys("*ledger")
        assert await client.ttl(key) > 72 * 3600 - 60


async def create_aged_ledger(redis, age_seconds=60):
    """Return a ledger whose epoch began `age_seconds` ago, and a first attempt in a local activity."""
    ledger = Ledger(redis)
    await ledger.get_epoch()
    async with redis.use_client() as client:
        (key,) = await client.keys("*epoch")
        boot_id = (await client.get(key)).split()[0].decode()
        await client.set(key, f"{boot_id} {time.time() - age_seconds}")
    return ledger, replace(FIRST_ATTEMPT, attempt_id="run/0", admitted=False, reserved=False, local_since=time.time())


async def test_local_attempt_is_claimed_once_and_voided_after_flush(redis, redis_server):
    ledger, attempt = await create_aged_ledger(redis)
    assert [(await ledger.claim_attempt(attempt)).status for _ in range(2)] == ["claimed", "doubt"]
    redis_server.erase_data()
    assert (await ledger.claim_attempt(attempt)).status == "void"
    assert (await ledger.look_up_attempt(attempt)).status == "absent"


async def test_complete_ledger_voids_local_attempt_that_never_started(redis):
    ledger, attempt = await create_aged_ledger(redis)
    assert (await ledger.look_up_attempt(attempt)).status == "void"
    assert (await ledger.claim_attempt(attempt)).status == "void"


@pytest.mark.parametrize("offset_seconds", [30, -120], ids=["Temporal's clock is ahead", "accepted before the epoch"])
async def test_local_attempt_outside_epoch_is_voided(redis, offset_seconds):
    ledger, attempt = await create_aged_ledger(redis)
    assert (await ledger.claim_attempt(replace(attempt, local_since=time.time() + offset_seconds))).status == "void"
