"""Deduplication and compensation, on every store."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from agent_reach.core.errors import Conflict
from agent_reach.inbox import Reply


@contextmanager
def hold_handler_open(shop, delivery_id, handler, **metadata):
    """Deliver `delivery_id` in another thread, and call `handler` only after the block ends."""
    handler_started, release_handler = threading.Event(), threading.Event()

    def block_until_released(message):
        handler_started.set()
        assert release_handler.wait(20)
        return handler(message)

    with ThreadPoolExecutor() as pool:
        future = pool.submit(
            shop.deliver_message, delivery_id, handler=block_until_released, undo=block_until_released, **metadata
        )
        assert handler_started.wait(20)
        try:
            yield future
        finally:
            release_handler.set()


def raise_runtime_error(message):
    raise RuntimeError("the handler failed")


def test_duplicate_gets_first_response_from_any_process(shop):
    first = shop.deliver_message("a", reply_url="http://127.0.0.1/old")
    for inbox in (shop.inbox, shop.create_inbox()):
        duplicate = shop.deliver_message("a", inbox=inbox, reply_url="http://127.0.0.1/rotated")
        assert (duplicate.status, duplicate.body) == (200, first.body)
        assert duplicate.headers == first.headers | {"idempotent-replayed": "true"}
    assert shop.deliver_message("b", 7).body != first.body
    assert shop.sales == [5, 7]


def test_same_id_with_different_content_is_rejected(shop):
    shop.deliver_message("a", 5)
    assert shop.deliver_message("a", 500).status == 422
    assert shop.sales == [5]


def test_inboxes_with_different_names_share_no_records(shop):
    shop.deliver_message("a")
    shop.deliver_message("a", inbox=shop.create_inbox(name=f"{shop.name}_2"))
    assert shop.sales == [5, 5]


def test_concurrent_duplicate_gets_409(shop):
    with hold_handler_open(shop, "a", shop.record_sale) as first:
        assert shop.deliver_message("a").status == 409
    assert shop.deliver_message("a").body == first.result().body
    assert shop.sales == [5]


@pytest.mark.parametrize("store_type", ["postgres", "redis", "layered"])
def test_other_process_gets_409_only_for_locked_key(create_shop, store_type):
    shop = create_shop(store_type)
    other_inbox = shop.create_inbox()
    with hold_handler_open(shop, "a", shop.record_sale):
        assert shop.deliver_message("a", inbox=other_inbox).status == 409
        assert shop.deliver_message("undo", inbox=other_inbox, compensates="a").status == 409
        assert shop.deliver_message("b", 7, inbox=other_inbox).status == 200


def test_racing_processes_apply_one_effect(shop):
    inboxes = [shop.create_inbox() for _ in range(4)]

    def deliver_copy(index):
        return shop.deliver_message(f"k{index // 8}", index // 8, inbox=inboxes[index % 4])

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(deliver_copy, range(40)))
    assert {reply.status for reply in replies} <= {200, 409}
    assert len({reply.body for reply in replies if reply.ok}) == 5
    assert shop.sales == [0, 1, 2, 3, 4]


def test_handler_exception_or_rejection_leaves_key_unused(shop):
    def raise_conflict(message):
        raise Conflict("the resource is locked")

    with pytest.raises(RuntimeError):
        shop.deliver_message("a", handler=raise_runtime_error)
    assert shop.deliver_message("a", handler=lambda message: Reply.json({"error": "declined"}, 402)).status == 402
    assert shop.deliver_message("a", handler=raise_conflict).status == 409
    assert shop.deliver_message("a").status == 200
    assert shop.sales == [5]


def test_applied_step_is_compensated_once_and_never_reapplied(shop):
    sale_reply, refund_reply = shop.deliver_message("a"), shop.deliver_message("undo", compensates="a")
    assert shop.deliver_message("undo", compensates="a").body == refund_reply.body
    assert json.loads(shop.deliver_message("undo-2", compensates="a").body) == {"skipped": "already_undone"}
    assert shop.deliver_message("a").body == sale_reply.body
    assert shop.sales == [-5, 5]


def test_early_compensation_is_skipped_and_blocks_step(shop):
    reply = shop.deliver_message("undo", compensates="a")
    assert (reply.status, json.loads(reply.body)) == (200, {"skipped": "never_applied"})
    assert shop.deliver_message("a").status == shop.deliver_message("a", inbox=shop.create_inbox()).status == 410
    assert shop.sales == []


@pytest.mark.parametrize("step_succeeds", [True, False])
def test_compensation_gets_409_until_running_step_finishes(shop, step_succeeds):
    with hold_handler_open(shop, "a", shop.record_sale if step_succeeds else raise_runtime_error):
        assert shop.deliver_message("undo", compensates="a").status == 409
    assert shop.deliver_message("undo", compensates="a").status == 200
    assert shop.sales == ([-5, 5] if step_succeeds else [])


def test_step_racing_its_compensation_leaves_no_effect(shop):
    other_inbox = shop.create_inbox()

    def deliver_until_no_conflict(delivery_id, **options):
        return next(reply for _ in range(5000) if (reply := shop.deliver_message(delivery_id, **options)).status != 409)

    with ThreadPoolExecutor(2) as pool:
        for index in range(8):
            step = pool.submit(deliver_until_no_conflict, f"s{index}")
            undo = pool.submit(deliver_until_no_conflict, f"u{index}", compensates=f"s{index}", inbox=other_inbox)
            assert (step.result().status, b"skipped" in undo.result().body) in [(200, False), (410, True)]
    assert sum(shop.sales) == 0


def test_failed_undo_handler_can_run_again(shop):
    shop.deliver_message("a")
    with pytest.raises(RuntimeError):
        shop.deliver_message("undo", compensates="a", undo=raise_runtime_error)
    shop.deliver_message("undo", compensates="a")
    assert shop.sales == [-5, 5]
