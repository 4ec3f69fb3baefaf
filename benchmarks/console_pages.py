"""Stores many requests, then measures the console's page load times: `python benchmarks/console_pages.py [COUNT]`."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import click
import httpx
from tqdm import tqdm

from agent_reach.core.signing import new_secret
from agent_reach.testing.receiver import MockReceiver
from agent_reach.testing.stack import Stack
from agent_reach.testing.waiting import wait_until

MAX_LOAD_SECONDS = 1.0
# One request in 100 is refused and becomes `dead`. One in 10 belongs to a thread, which has 10 requests.
DEAD_REQUEST_STRIDE, THREAD_REQUEST_STRIDE, THREAD_LENGTH = 100, 10, 10


def create_requests(stack: Stack, count: int) -> None:
    """Send `count` requests, and wait until the visibility index lists none as pending."""
    agent = stack.client()

    def send_request(number: int) -> None:
        thread_number = number // (THREAD_REQUEST_STRIDE * THREAD_LENGTH)
        thread_id = None if number % THREAD_REQUEST_STRIDE else f"chat-{thread_number}"
        payload = {"text": f"Order {number} has shipped", "refuse": number % DEAD_REQUEST_STRIDE == 1}
        status = agent.send(payload, key=f"order-{number}", thread_id=thread_id).wait(300).status
        assert status == ("dead" if payload["refuse"] else "delivered"), (number, status)

    with ThreadPoolExecutor(30) as pool:
        list(tqdm(pool.map(send_request, range(count)), "Storing", count, disable=None))
    wait_until(lambda: not agent.list(status="pending", limit=1).requests, 300, 1)


def measure_load_seconds(http: httpx.Client, path: str, expected_text: str) -> float:
    started_at = time.perf_counter()
    response = http.get(path)
    duration_seconds = time.perf_counter() - started_at
    assert response.status_code == 200 and expected_text in response.text, (path, response.status_code)
    return duration_seconds


@click.command()
@click.argument("count", type=click.IntRange(2), default=10_000)
@click.option("--loads", "load_count", type=click.IntRange(1), default=20, show_default=True, help="Loads per page.")
def main(count: int, load_count: int) -> None:
    """Store COUNT requests and load each page. Exit with 1 if any list or timeline load takes 1 s or more."""
    with MockReceiver([new_secret()]) as receiver:
        receiver.respond = lambda call: 400 if call.json["payload"]["refuse"] else 200
        webhook_settings = {"type": "webhook", "url": receiver.url, "secrets": receiver.secrets}
        config = {"channels": {"hook": webhook_settings}, "default_channel": "hook"}
        with Stack(config) as stack, httpx.Client(base_url=f"{stack.url}/console", timeout=60) as http:
            create_requests(stack, count)
            csrf_token = next(iter(http.get("/sign-in").cookies.values()))
            http.post("/sign-in", data={"csrf": csrf_token, "key": stack.get_key("ada")})
            keys = [f"order-{number}" for number in random.Random(0).choices(range(count), k=load_count)]
            loads_by_page = {
                "list": [("/requests", "order-")] * load_count,
                "list by status": [("/requests?status=dead", "order-")] * load_count,
                "list by channel": [("/requests?channel=hook", "order-")] * load_count,
                "list by thread": [("/requests?thread_id=chat-0", "order-0")] * load_count,
                "timeline": [(f"/requests/{key}", "attempt 1") for key in keys],
                "conversation": [("/threads/bot/chat-0", "Order 0 has shipped")] * load_count,
                "queue": [("/queue", "has shipped")] * load_count,
                "overview": [(f"{stack.url}/console", "Need an operator")] * load_count,
            }
            click.echo(f"{count:,} requests stored; {load_count} loads per page, without warm-up")
            slowest_seconds = 0.0
            for page_name, loads in loads_by_page.items():
                durations = [measure_load_seconds(http, path, expected_text) for path, expected_text in loads]
                median_ms, max_ms = 1000 * statistics.median(durations), 1000 * max(durations)
                click.echo(f"{page_name:<16} median {median_ms:6.0f} ms   max {max_ms:6.0f} ms")
                if page_name.startswith(("list", "timeline")):
                    slowest_seconds = max(slowest_seconds, *durations)
    raise SystemExit(slowest_seconds >= MAX_LOAD_SECONDS)


if __name__ == "__main__":
    main()
