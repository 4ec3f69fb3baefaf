"""The payloads that Agent-Reach and the baselines send, and the signed POST request that the baselines build."""

import json
import os
import random

from agent_reach.core.signing import build_signed_headers

HOST = "127.0.0.1"


def build_payload(number: int) -> dict:
    return {"number": number, "title": f"Order {number}", "text": f"Order {number} has left the warehouse."}


def build_uniform_messages(count: int) -> list[dict]:
    return [{"payload": build_payload(number)} for number in range(count)]


def build_varied_messages(count: int) -> list[dict]:
    """Return `count` messages of 0.1 to 3 kB, with 12 intents, 3 priorities and a distinct recipient for each."""
    rng = random.Random(count)
    letters = "abcdefghijklmnopqrstuvwxyzéü订单"
    vocabulary = ["".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(3000)]

    def generate_note() -> str:
        return " ".join(rng.choices(vocabulary, k=int(400 ** rng.random())))

    return [
        {
            "payload": build_payload(number) | {"note": generate_note()},
            "intent": rng.choice(vocabulary[:12]),
            "priority": rng.choice(["P1", "P2", "P3"]),
            "to": f"customer-{number}",
        }
        for number in range(count)
    ]


def build_signed_request(key: str, payload: dict) -> tuple[bytes, dict[str, str]]:
    """Return the body and the headers of a webhook request, signed with `BENCH_SECRET`."""
    body = json.dumps({"reach": {"envelope_id": key}, "payload": payload}).encode()
    return body, build_signed_headers([os.environ["BENCH_SECRET"]], key, body)
