"""Places an order as a saga: reserve, approve, charge, notify."""

import os

import click

from agent_reach import Reach


def build_steps(item: str = "lamp", card: str = "valid", email: str = "buyer@example.com") -> list[dict]:
    reservation_reference = {"reservation_id": "{{ steps.reserve.response.reservation_id }}"}
    charge_reference = {"charge_id": "{{ steps.charge.response.charge_id }}"}
    # It references no response, so a step whose response was lost can be compensated without an operator.
    compensation = {"payload": {}}
    return [
        {"name": "reserve", "channel": "stock", "payload": {"item": item}, "compensate": compensation},
        {
            "name": "approve",
            "channel": "approvals",
            "payload": {"text": f"Sell one {item}?"},
            "expect": {"type": "approval", "timeout": "30m", "approvers": ["manager"]},
        },
        {
            "name": "charge",
            "channel": "billing",
            "payload": {"card": card, "cents": 4900, **reservation_reference},
            "compensate": compensation,
        },
        {"name": "notify", "channel": "customers", "payload": {"email": email, **charge_reference}},
    ]


@click.command()
@click.argument("key")
@click.option("--item", default="lamp", help="The item 'unicorn' is out of stock.")
@click.option("--card", default="valid", help="The card 'expired' is declined.")
@click.option("--email", default="buyer@example.com", help="An address without an @ is rejected.")
def main(key: str, **order_options: str) -> None:
    reach = Reach(os.environ.get("REACH_URL", "http://127.0.0.1:8080"), api_key=os.environ["REACH_API_KEY"])
    print(reach.saga(build_steps(**order_options), key=key).wait(30).status)


if __name__ == "__main__":
    main()
