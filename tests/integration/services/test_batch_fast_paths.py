"""The optimized code paths for batches give the same results as those for single requests."""

import uuid
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.redis_connection import open_redis

from agent_reach.activities.delivery.channel_call import call_channel
from agent_reach.core.attempts import SendInput
from agent_reach.core.batch import Batch, BatchItems
from agent_reach.core.channel_settings import ChannelSettings
from agent_reach.core.config_file import parse_config
from agent_reach.core.delivery import Envelope, Kind, Outcome
from agent_reach.core.errors import Forbidden, InvalidRequest, Unauthorized
from agent_reach.core.ids import derive_delivery_id, encode_canonical_json
from agent_reach.core.request import Request
from agent_reach.core.security.tokens import LinkClaims, ReplyClaims, TokenCodec
from agent_reach.services.container import Container
from agent_reach.services.plan_cache import PlanCache
from agent_reach.starter.batching import split_into_batches
from agent_reach.stores.redis.bulk_limiter import BulkLimiter
from agent_reach.stores.redis.ledger import Ledger
from agent_reach.testing.conformance import open_channel, sample_delivery
from agent_reach.testing.receiver import MockReceiver

FIELD_VALUES = {
    "envelope_id": ["k", 7, " ", None],
    "payload": [{"a": 1}, {}, "text", None],
    "priority": ["p1", "P9", None],
    "to": ["a", ["a", "a"], [""]],
    "sequence": [1, "2", 0],
    "thread_id": ["t", None],
    "expires_at": ["2030-01-01T08:00:00+08:00", "soon"],
    "expect": [{"type": "ack"}, {"type": "nod"}],
    "steps": [[{"payload": {}}], []],
    "chanel": ["x", None],
}


def get_stored_or_error(parse):
    try:
        return parse().to_stored_dict()
    except InvalidRequest as error:
        return str(error)


@settings(max_examples=300, deadline=None, database=None)
@given(
    st.fixed_dictionaries(
        {"envelope_id": st.sampled_from(FIELD_VALUES["envelope_id"])},
        optional={name: st.sampled_from(values) for name, values in FIELD_VALUES.items() if name != "envelope_id"},
    ),
    st.sampled_from([{}, {"payload": {"b": 2}, "to": ["z"]}, {"send_at": "2031-01-01T00:00:00+00:00"}]),
)
def test_batch_item_parses_like_single_request(message, batch_fields):
    batch_fields = batch_fields | {"agent_id": "bot"}
    merged_fields = batch_fields | {name: value for name, value in message.items() if value is not None}
    expected = get_stored_or_error(lambda: Request.parse(merged_fields, InvalidRequest, "messages.0"))
    assert get_stored_or_error(lambda: BatchItems(Batch(batch_fields, [message]))[0]) == expected


@given(st.text(), st.text(), st.text())
@settings(deadline=None, database=None)
def test_delivery_id_is_uuid5(agent, key, part):
    namespace = uuid.UUID("5b1c7a52-6f0e-4c5b-9a57-0d3e8c2f41a6")
    assert derive_delivery_id(agent, key, part) == str(
        uuid.uuid5(namespace, encode_canonical_json([agent, key, part]).decode())
    )


def test_token_is_deterministic_survives_key_rotation_and_rejects_tampering():
    claims, old, rotated = LinkClaims("磁盘-7", "ada", "r1"), TokenCodec(["old"]), TokenCodec(["new", "old"])
    token = old.encode(claims)
    assert token == TokenCodec(["old"]).encode(claims) != rotated.encode(claims)
    assert token[:20] != old.encode(replace(claims, round="r2"))[:20]
    assert rotated.decode(LinkClaims, token) == claims
    tampered_tokens = [
        token[:index] + "AB"[token[index] == "A"] + token[index + 1 :] for index in range(len(token) - 1)
    ]
    for claims_type, invalid_token in [
        (ReplyClaims, token),
        *((LinkClaims, text) for text in ("", "é", token[:50], *tampered_tokens)),
    ]:
        with pytest.raises(Unauthorized):
            old.decode(claims_type, invalid_token)


async def get_plan_or_error(draft_plan, request):
    try:
        return (plan := await draft_plan(request)).steps, plan.envelope.priority
    except Forbidden as error:
        return str(error)


@pytest.mark.parametrize(
    ("agent", "extra_rules"), [({}, []), ({"recipients": ["a*"]}, []), ({}, [{"match": {"to": "bo"}, "channel": "b"}])]
)
async def test_cached_plan_equals_individual_plan(agent, extra_rules):
    rules = [
        *extra_rules,
        {"match": {"intent": "safe"}, "channel": "a", "fallback": "b"},
        {"match": {"payload.amount": {"gt": 100}}, "channel": "a"},
        {"match": {"task_id": "urgent"}, "priority": "P0"},
        {"match": {"intent": "trial"}, "channel": "a", "canary": {"channel": "b", "traffic_ratio": 0.5}},
        {"match": {"intent": "news"}, "channel": "b", "digest": "1m"},
    ]
    sections = {"payload_keys": ["p" * 16], "link_keys": ["l" * 16], "agents": {"bot": agent}}
    sections["people"] = {"eve": {"addresses": {"c": "Eve-c"}, "opt_out": {"channels": "c"}}}
    channels = {name: {"type": "capture"} for name in "abc"}
    config = parse_config(sections | {"channels": channels, "rules": rules, "default_channel": "c"})
    container = Container(config, None)
    container.control_log._is_loaded = True
    variants = [{}, {"payload": {"amount": 101}}, {"task_id": "urgent"}, {"intent": "trial"}]
    variants += [
        {"to": to, "intent": intent} for to in ("ann", "bo", "eve-c", ["al", "bo"]) for intent in (None, "safe")
    ]
    variants += [{"intent": "news", "payload": {"text": "x" * 20_000}}, {"intent": "news"}]
    cache, plans = PlanCache(container.planning), []
    for number, variant in enumerate(variants * 8):
        request = Request(**{"envelope_id": number, "agent_id": "bot", "payload": {"n": number}} | variant)
        plans.append(await get_plan_or_error(cache.draft_plan, request))
        assert plans[-1] == await get_plan_or_error(container.planning.draft_plan, request)
    assert plans[0][0] is plans[len(variants)][0]


async def test_long_receipt_is_truncated():
    with MockReceiver() as receiver:
        receiver.script({"id": "7" * 100_000})
        async with open_channel({"type": "http", "url": receiver.url, "receipt": "id"}) as channel:
            assert (await call_channel(channel, sample_delivery())).receipt == "7" * 1000


def build_attempts(name, count, priority="P2"):
    return [
        SendInput(f"{name}{n}", Envelope(f"{name}{n}", "bot", priority=priority), "hook", attempt_id="run/1")
        for n in range(count)
    ]


async def test_first_chunks_share_permits_next_wait_and_rest_are_rejected(redis_server):
    async def add_chunk(name, priority="P2", count=1000):
        limiter = BulkLimiter(redis, "hook", ChannelSettings(type="any"))
        limiter.set_rank(build_attempts(name, 1, priority)[0], count)
        return limiter, await limiter.exchange_permits(0, [], build_attempts(name, 64, priority))

    async with open_redis(redis_server.url) as redis:
        first, granted_count = await add_chunk("first")
        assert granted_count == 56 and not await first.is_saturated()
        later = [(await add_chunk(f"later{n}-"))[0] for n in range(25)]
        assert [limiter.permit_share for limiter in later[6:]] == [7, *[0] * 16, -1, -1]
        assert await first.is_saturated()
        assert await first.exchange_permits(0, build_attempts("first", 56), build_attempts("again", 56)) == 7
        assert [(await add_chunk("urgent", "P1"))[1], (await add_chunk("small", count=5))[1]] == [7, 7]


async def test_item_success_is_recorded_after_flush_and_expires_even_without_claim(redis_server):
    async with open_redis(redis_server.url) as redis, redis.use_client() as client:
        ledger, (claimed, unclaimed) = Ledger(redis), build_attempts("item", 2)
        assert (await ledger.claim_item(claimed, "0 b")).status == "claimed"
        for attempt in (claimed, unclaimed):
            ledger.record_item_sent(attempt, Outcome(Kind.SENT))
        await ledger.flush()
        assert [record.state for record in await ledger.get_records(["item0", "item1", "item2"])] == [
            "sent",
            "sent",
            "",
        ]
        assert (await ledger.claim_item(claimed, "0 b")).status == "doubt"
        assert [await client.ttl(key) > 71 * 3600 for key in await client.keys("*ledger")] == [True, True]


def test_stream_is_split_lazily_by_count_and_size():
    consumed = []
    stream = (consumed.append(n) or {"envelope_id": n, "payload": {}} for n in range(25_000))
    parts = split_into_batches(stream, "k", {})
    assert (len(next(parts).body["messages"]), len(consumed)) == (10_000, 10_001)
    assert [(part.key, len(part.body["messages"])) for part in parts] == [("k.2", 10_000), ("k.3", 5_000)]

    large = [{"envelope_id": n, "payload": {"text": "é" * 300_000}} for n in range(5)]
    assert [len(part.body["messages"]) for part in split_into_batches(large, None, {})] == [2, 2, 1]
    first_keys, second_keys = (
        [next(part.iterate_candidate_keys()) for part in split_into_batches(large, None, {})] for _ in range(2)
    )
    assert first_keys == second_keys and len(set(first_keys)) == 3
