"""The FastAPI dependency, and async handlers."""

import asyncio

import httpx
import pytest
import sqlalchemy as sa
from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import PlainTextResponse

from agent_reach.inbox import Incoming


def create_app(shop, handler):
    app = FastAPI()

    @app.post("/")
    async def receive_webhook(incoming: Incoming = Depends(shop.inbox.dependency)):
        return await incoming.once(handler, undo=shop.record_refund)

    return app


async def post_request(app, headers, body):
    async with httpx.AsyncClient(app=app, base_url="http://127.0.0.1", verify=False) as client:
        return await client.post("/", headers=headers, content=body)


async def test_commit_precedes_response_start(create_shop):
    shop = create_shop("sqlite")
    app, sales_at_response = create_app(shop, shop.record_sale), []

    async def observed_app(scope, receive, send):
        async def observe_send(event):
            sales_at_response.append(shop.sales)
            await send(event)

        await app(scope, receive, observe_send)

    first, duplicate = [await post_request(observed_app, *shop.build_signed_request("a")) for _ in range(2)]
    assert sales_at_response[0] == [5]
    assert (duplicate.json(), duplicate.headers["idempotent-replayed"]) == (first.json(), "true")


async def test_handler_can_use_fastapi_responses_and_exceptions(create_shop):
    shop = create_shop("sqlite")

    def handle_sale(message):
        shop.record_sale(message)
        if message.payload["amount"] > 100:
            raise HTTPException(402)
        return PlainTextResponse("sold", 201, {"location": "/sales/1"})

    app = create_app(shop, handle_sale)
    assert (await post_request(app, *shop.build_signed_request("a", 500))).status_code == 402
    assert (await post_request(app, {"webhook-id": "a"}, b"{}")).status_code == 401
    assert (await post_request(app, {}, b" " * 5_000_001)).status_code == 413
    for _ in range(2):
        response = await post_request(app, *shop.build_signed_request("a"))
        assert (response.status_code, response.text, response.headers["location"]) == (201, "sold", "/sales/1")
    assert shop.sales == [5]


@pytest.mark.parametrize("store_type", ["sqlite", "postgres"])
async def test_more_messages_than_threads_or_connections_all_succeed(create_shop, store_type):
    shop, loop = create_shop(store_type), asyncio.get_running_loop()

    async def handle_sale(message):
        assert asyncio.get_running_loop() is loop
        return await asyncio.to_thread(shop.record_sale, message)

    coroutines = [
        shop.inbox.receive_async(*shop.build_signed_request(f"k{index}", index), handle_sale) for index in range(80)
    ]
    assert {reply.status for reply in await asyncio.gather(*coroutines)} == {200}
    assert shop.sales == list(range(80))


async def test_cancelled_caller_leaves_no_lock(create_shop):
    shop, handler_started, release_handler = create_shop("sqlite"), asyncio.Event(), asyncio.Event()

    async def block_until_released(message):
        handler_started.set()
        await release_handler.wait()
        return shop.record_sale(message)

    task = asyncio.create_task(shop.inbox.receive_async(*shop.build_signed_request("a"), block_until_released))
    await handler_started.wait()
    task.cancel()
    release_handler.set()
    assert (await shop.inbox.receive_async(*shop.build_signed_request("b", 7), shop.record_sale)).ok
    assert shop.sales == [5, 7]


async def test_async_handlers_contending_for_row_do_not_deadlock_event_loop(create_shop):
    shop, row_locked, release_handler = create_shop("postgres"), asyncio.Event(), asyncio.Event()
    shop.deliver_message("seed")

    async def increment_amounts(message):
        message.db.execute(sa.text("UPDATE sales SET amount = amount + 1"))
        row_locked.set()
        await release_handler.wait()

    first = asyncio.create_task(shop.inbox.receive_async(*shop.build_signed_request("a"), increment_amounts))
    await row_locked.wait()
    with pytest.raises(sa.exc.OperationalError, match="lock timeout"):
        await shop.inbox.receive_async(*shop.build_signed_request("b"), increment_amounts)
    release_handler.set()
    assert (await first).ok
    assert (await shop.inbox.receive_async(*shop.build_signed_request("b"), increment_amounts)).ok
    assert shop.sales == [7]


def test_sync_receive_accepts_async_handler(create_shop):
    shop = create_shop("sqlite")

    async def handle_sale(message):
        return shop.record_sale(message)

    assert shop.deliver_message("a", handler=handle_sale).body == shop.deliver_message("a", handler=handle_sale).body
    assert shop.sales == [5]
