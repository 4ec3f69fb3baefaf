"""A thread's queue and event log, which are pure data structures. Hypothesis generates the interleavings."""

from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_reach.core.ids import derive_thread_workflow_id
from agent_reach.core.search_attributes import truncate_keyword_list
from agent_reach.core.serialization import convert_to_type, to_builtins
from agent_reach.core.threads import Event, EventRecord, PushResult, QueueEntry
from agent_reach.workflows.thread.event_log import RETENTION_SECONDS, EventLog
from agent_reach.workflows.thread.member import QueueMember
from agent_reach.workflows.thread.ordering import ThreadOrder


def build_queue_entry(has_sequence, index, version, ordered_channels, has_send_permit=False):
    entry = QueueEntry(f"k{index}", f"r{index}", version, ordered_channels, has_send_permit=has_send_permit)
    entry.sequence, entry.gap_timeout_seconds = index + 1 if has_sequence else None, 30
    return entry


def assert_sent_in_order(sent_indexes, channels):
    """Assert that each request was sent once, and in order on its channel. `channels[index]` is that channel."""
    for channel in "ab":
        expected_indexes = [index for index in range(len(channels)) if channels[index] == channel]
        assert [index for index in sent_indexes if channels[index] == channel] == expected_indexes


def get_request_index(entry):
    return int(entry.key[1:])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from("ab"), min_size=1, max_size=8), st.booleans(), st.randoms(use_true_random=False))
def test_each_channel_sends_serially_in_order_and_all_requests_finish(channels, has_sequence, rng):
    order, sent_indexes = ThreadOrder(), []
    indexes = list(range(len(channels)))
    build_entry = partial(build_queue_entry, has_sequence)

    # Without `sequence`, requests go in order of acceptance. With it, submissions may arrive in any order.
    unsubmitted = rng.sample(indexes, len(indexes)) if has_sequence else indexes[:]
    pending_updates = []
    while unsubmitted or pending_updates:
        if unsubmitted and (not pending_updates or rng.random() < 0.5):
            index = unsubmitted.pop(0)
            order.update(build_entry(index, 0, None), 0)
            pending_updates.append(build_entry(index, 1, [channels[index]]))
            pending_updates.append(build_entry(index, 0, None))  # a client's retry
        else:
            order.update(pending_updates.pop(rng.randrange(len(pending_updates))), 0)
        order = convert_to_type(to_builtins(order), ThreadOrder)  # as in a continue-as-new
        for entry, permit in order.grant_permits(0):
            index = get_request_index(entry)
            assert permit.channels == [channels[index]]
            in_flight = [get_request_index(update) for update in pending_updates if update.version == 2]
            assert not [other for other in in_flight if channels[other] == channels[index]]
            sent_indexes.append(index)
            pending_updates.append(build_entry(index, 2, []))
    assert_sent_in_order(sent_indexes, channels)
    assert order.members == {}


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(st.sampled_from("ab"), min_size=1, max_size=8), st.booleans(), st.randoms(use_true_random=False))
def test_permit_offers_keep_order_with_any_acceptance_and_update_delay(channels, has_sequence, rng):
    order, sent_indexes, eager_run_ids = ThreadOrder(), [], set()
    offers, permit_holders, pending_updates = {}, [], []
    indexes = list(range(len(channels)))
    unsubmitted = rng.sample(indexes, len(indexes)) if has_sequence else indexes[:]
    unrouted = []
    build_entry = partial(build_queue_entry, has_sequence)

    def submit_request():
        unrouted.append(index := unsubmitted.pop(0))
        order.update(build_entry(index, 0, None), 0)

    def route_request():
        index = unrouted.pop(rng.choice([0, 0, 0, rng.randrange(len(unrouted))]))
        offer = offers.get(f"r{index}")
        is_channel_free = offer and offer.blocked_channels is not None and channels[index] not in offer.blocked_channels
        if (
            not is_channel_free
            or (offer.predecessor_run_id and offer.predecessor_run_id not in eager_run_ids)
            or rng.random() < 0.2
        ):
            pending_updates.append(build_entry(index, 3, [channels[index]]))
        elif rng.random() < 0.2:  # the eager send fails, and the request keeps its permit
            pending_updates.append(build_entry(index, 3, [channels[index]], True))
            permit_holders.append((index, True))
        else:
            sent_indexes.append(index)
            eager_run_ids.add(f"r{index}")
            pending_updates.extend([build_entry(index, 1, [channels[index]], True), build_entry(index, 2, [], True)])

    def send_with_permit():
        index, has_send_permit = permit_holders.pop(rng.randrange(len(permit_holders)))
        sent_indexes.append(index)
        pending_updates.append(build_entry(index, 4, [], has_send_permit))

    def apply_update():
        order.update(pending_updates.pop(rng.randrange(len(pending_updates))), 0)

    actions = [
        (submit_request, unsubmitted),
        (route_request, unrouted),
        (send_with_permit, permit_holders),
        (apply_update, pending_updates),
    ]
    while enabled_actions := [action for action, inputs in actions if inputs]:
        rng.choice(enabled_actions)()
        offers |= {offer.run_id: offer for offer in order.create_offers()}
        permit_holders += [
            (get_request_index(entry), False) for entry, permit in order.grant_permits(0) if permit.channels
        ]
    assert_sent_in_order(sent_indexes, channels)
    assert (order.members, order.size_bytes) == ({}, 0)


def test_long_callback_urls_count_against_queue_capacity():
    order = ThreadOrder()
    for index in range(1000):
        order.update(QueueEntry(f"k{index}", f"r{index}"), 0)
    for index in range(1000):
        order.update(
            QueueEntry(f"k{index}", f"r{index}", 3, ["a"], response_channels=["a"], callback_url=f"{index:02000}"), 0
        )
    assert 600 < len(order.members) < 700
    assert sum(permit.refusal is not None for _, permit in order.grant_permits(0)) == 1000 - len(order.members)


def test_callback_flood_neither_fills_saga_history_nor_blocks_its_response():
    member = QueueMember(QueueEntry("saga", "run", 3, [], response_channels=["a"], step=1, receives_callbacks=True), 0)
    large_record = EventRecord(Event("id", "callback", "thread", data="x" * 250_000, channel="a"), step=0)
    assert sum(member.reserve_forward_capacity(large_record) for _ in range(200)) < 50
    assert member.reserve_forward_capacity(EventRecord(large_record.event, step=1))
    assert member.reserve_forward_capacity(
        EventRecord(Event("no", "callback", "thread", channel="a", verdict="rejected"))
    )


def test_workflow_ids_and_keyword_lists_fit_temporal_limits():
    workflow_ids = {derive_thread_workflow_id("bot", "t" * 254 + suffix) for suffix in "ab"}
    assert len(workflow_ids) == 2 and max(map(len, workflow_ids)) <= 255
    keywords = [f"{index:064}" for index in range(100)]
    assert truncate_keyword_list(keywords) == keywords[-29:]


def build_record(event_id, push=False):
    return EventRecord(Event(event_id, "callback", "thread"), push=push)


def test_duplicate_event_is_detected_for_72_hours_across_continue_as_new():
    log = EventLog()
    log.add(build_record("first"), 1000)
    for now, is_duplicate in ((1000 + RETENTION_SECONDS, True), (1000 + RETENTION_SECONDS + 3600, False)):
        log.prune_expired(now)
        assert convert_to_type(to_builtins(log), EventLog).is_duplicate(build_record("first")) is is_duplicate


def test_pushing_later_events_does_not_mark_unpushed_event_read():
    log = EventLog()
    log.add(build_record("for polling"), 1)
    log.add(build_record("for pushing", push=True), 2)
    log.mark_pushed(PushResult(log.last_cursor))
    assert log.read_cursor == 0
    log.mark_read(log.last_unpushed_cursor)
    assert log.read_cursor == log.last_cursor


def test_full_queue_rejects_ordered_requests_but_accepts_unordered():
    order = ThreadOrder()
    for index in range(4800):
        order.update(QueueEntry(f"{index:0255}", f"r{index}"), 0)
    order.update(QueueEntry("urgent", "p0", version=1, ordered_channels=[]), 0)
    refusals = {entry.run_id: permit.refusal for entry, permit in order.grant_permits(0)}
    assert refusals.pop("p0") is None and len(order.members) + len(refusals) == 4800
    assert 0 < len(refusals) < 100 and all("queue of its thread is full" in refusal for refusal in refusals.values())
