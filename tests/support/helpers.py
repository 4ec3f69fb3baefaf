"""Helpers that the end-to-end tests share."""

import asyncio
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx

from agent_reach.core.config_file import load_client_config
from agent_reach.core.signing import build_signed_headers
from agent_reach.stores.temporal.client import connect_to_temporal
from agent_reach.testing.receiver import Answer
from agent_reach.testing.waiting import wait_until

TIMEOUT_SECONDS = 60
SANDBOX_ENV = {"REACH_SANDBOX": "1"}
http_client = httpx.Client(timeout=TIMEOUT_SECONDS, limits=httpx.Limits(max_connections=None))


def make_unique_id(prefix="key"):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def script_receiver_responses(receiver):
    """Make `receiver` respond to a delivery's attempts with the items of its `payload.answers`, and then with 200.

    An item is an HTTP status, or the keyword arguments of an `Answer`.
    """
    last_attempt_indexes = {}

    def get_response(call):
        index = last_attempt_indexes[call.delivery_id] = last_attempt_indexes.get(call.delivery_id, -1) + 1
        responses = ((call.json or {}).get("payload") or {}).get("answers", [])
        response = responses[index] if index < len(responses) else 200
        return Answer(**response) if isinstance(response, dict) else response

    receiver.respond = get_response
    return receiver


def build_webhook_settings(receiver, path="", **settings):
    defaults = {"type": "webhook", "url": receiver.url + path, "secrets": receiver.secrets}
    return defaults | {"retry": ["50ms"] * 3} | settings


def build_email_settings(smtp, **settings):
    defaults = {"type": "email", "url": smtp.url, "from": "agent@example.com", "to": "ops@example.com"}
    return defaults | {"retry": ["50ms"] * 3} | settings


def get_receiver_calls(receiver, key):
    return [call for call in receiver.calls if (call.json or {}).get("reach", {}).get("envelope_id") == key]


def map_in_parallel(function, items, concurrency=10):
    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(function, items))


def wait_for_status(reach, key, *statuses):
    return wait_until(lambda: (view := reach.status(key)).status in statuses and view or None, TIMEOUT_SECONDS)


def wait_until_closed(reach, key):
    view = reach.status(key, wait=TIMEOUT_SECONDS, until_closed=True)
    assert view.closed, view
    return view


def wait_for_events(reach, thread_id, count):
    """Return all events of `thread_id`, after waiting until there are at least `count`."""
    events, cursor = [], None
    while (page := reach.events(thread_id, after=cursor, wait=50 if len(events) < count else 0)).events:
        events, cursor = events + page.events, page.cursor
    assert len(events) >= count, events
    return events


def post_callback(stack, channel, secrets, body, event_id=None, at=None):
    encoded_body = json.dumps(body).encode()
    headers = build_signed_headers(secrets, event_id or make_unique_id("event"), encoded_body, at)
    return http_client.post(f"{stack.url}/v1/callbacks/{channel}", content=encoded_body, headers=headers)


def wait_for_emails(smtp, substring, count=1):
    """Return the e-mails whose text contains `substring`, after waiting until there are at least `count`."""

    def find_emails():
        emails = [email for email in smtp.messages if substring in email.text]
        return emails if len(emails) >= count else None

    return wait_until(find_emails, TIMEOUT_SECONDS)


def extract_link(email):
    return re.search(r"http://\S+/a/[\w-]+", email.text)[0]


def run_with_temporal_client(stack, operation):
    """Return `await operation(client)`, with a Temporal client that has the payload keys, like an operator's tools."""

    async def run_operation():
        # pytest's timeout cannot interrupt another thread.
        async with asyncio.timeout(3 * TIMEOUT_SECONDS):
            return await operation(await connect_to_temporal(load_client_config(stack.config_path)))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, run_operation()).result()
