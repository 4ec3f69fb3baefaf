"""Agent B: records each payment once, however often it is delivered."""

import os

import sqlalchemy as sa
from fastapi import Depends, FastAPI

from agent_reach.inbox import Inbox, Incoming, Message, Reply, SqlStore

engine = sa.create_engine(os.environ.get("LEDGER_DATABASE", "sqlite:///ledger.db"))
ledger = sa.Table(
    "ledger",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("invoice", sa.Text),
    sa.Column("cents", sa.Integer),
)
ledger.create(engine, checkfirst=True)
inbox = Inbox(os.environ["REACH_WEBHOOK_SECRET"], SqlStore(engine))
app = FastAPI()


def insert_payment(message: Message) -> dict[str, int] | Reply:
    match message.payload:
        case {"invoice": str(invoice), "cents": int(cents)} if cents > 0:
            insert = ledger.insert().values(invoice=invoice, cents=cents)
            return {"entry": message.db.execute(insert).inserted_primary_key.id}
    return Reply.json({"error": "invoice must be a string, and cents a positive integer"}, 422)


@app.post("/pay")
async def receive_payment(incoming: Incoming = Depends(inbox.dependency)):
    return await incoming.once(insert_payment)


@app.get("/count")
def count_payments() -> int:
    with engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(ledger))
