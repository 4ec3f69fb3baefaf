"""Agent A: records a payment and adds its request to the outbox, in one transaction."""

import os
import sys

import sqlalchemy as sa

from agent_reach import Reach
from agent_reach.starter.outbox import Outbox

payments = sa.Table("payments", sa.MetaData(), sa.Column("invoice", sa.Text), sa.Column("cents", sa.Integer))


def open_outbox(database: str) -> Outbox:
    outbox = Outbox(database, agent_id="payer")
    payments.create(outbox.engine, checkfirst=True)
    return outbox


def record_payment(outbox: Outbox, invoice: str, cents: int) -> str:
    """Return the request's key. It is derived from `invoice`, so a repeated call does not pay again."""
    payment = {"invoice": invoice, "cents": cents}
    with outbox.engine.begin() as connection:
        if not connection.scalar(sa.select(payments.c.invoice).filter_by(invoice=invoice)):
            connection.execute(payments.insert().values(payment))
        request = {"envelope_id": f"pay-{invoice}", "channel": "ledger", "payload": payment}
        return outbox.add(connection, request)


if __name__ == "__main__":
    outbox = open_outbox("sqlite:///payer.db")
    reach = Reach(os.environ.get("REACH_URL", "http://127.0.0.1:8080"), api_key=os.environ["REACH_API_KEY"])
    key = record_payment(outbox, sys.argv[1], int(sys.argv[2]))
    outbox.flush(reach)
    for row in outbox.parked() + outbox.waiting():
        if row.envelope_id == key:
            sys.exit(f"{key} was not submitted: {row.error}")
    view = reach.status(key, wait=30)
    print(view.status, view.response)
