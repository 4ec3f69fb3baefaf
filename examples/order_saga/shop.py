"""The three services that an order uses. Each rejects one input, to demonstrate compensation."""

import os

import sqlalchemy as sa
from fastapi import Depends, FastAPI, HTTPException

from agent_reach.inbox import Inbox, Incoming, Message, SqlStore

engine = sa.create_engine(os.environ.get("SHOP_DATABASE", "sqlite:///shop.db"))
metadata = sa.MetaData()
reservations, charges, notices = (
    sa.Table(
        name,
        metadata,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("order", sa.Text),
        sa.Column("details", sa.JSON),
        sqlite_autoincrement=True,
    )
    for name in ("reservations", "charges", "notices")
)
metadata.create_all(engine)
inbox = Inbox(os.environ["REACH_WEBHOOK_SECRET"], SqlStore(engine))
app = FastAPI()


def insert_row(table: sa.Table, message: Message) -> int:
    insert = table.insert().values(order=message.envelope_id, details=message.payload)
    return message.db.execute(insert).inserted_primary_key.id


def reserve_item(message: Message) -> dict[str, int]:
    if message.payload["item"] == "unicorn":
        raise HTTPException(422, "out of stock")
    return {"reservation_id": insert_row(reservations, message)}


def release_item(message: Message) -> None:
    message.db.execute(reservations.delete().filter_by(order=message.envelope_id))


def charge_card(message: Message) -> dict[str, int]:
    if message.payload["card"] == "expired":
        raise HTTPException(402, "the card was declined")
    return {"charge_id": insert_row(charges, message)}


def refund_charge(message: Message) -> None:
    message.db.execute(charges.delete().filter_by(order=message.envelope_id))


def notify_customer(message: Message) -> None:
    if "@" not in message.payload["email"]:
        raise HTTPException(422, "no such address")
    insert_row(notices, message)


@app.post("/stock")
async def receive_stock_step(incoming: Incoming = Depends(inbox.dependency)):
    return await incoming.once(reserve_item, undo=release_item)


@app.post("/billing")
async def receive_billing_step(incoming: Incoming = Depends(inbox.dependency)):
    return await incoming.once(charge_card, undo=refund_charge)


@app.post("/customers")
async def receive_customer_step(incoming: Incoming = Depends(inbox.dependency)):
    return await incoming.once(notify_customer)


@app.get("/books")
def list_orders_by_table() -> dict[str, list[str]]:
    """Return the keys of the orders that have a row in each table."""
    with engine.connect() as connection:
        return {name: connection.scalars(sa.select(table.c.order)).all() for name, table in metadata.tables.items()}
