"""The clients of a chaos run: they submit requests, decide approvals and record the reported statuses."""

import random
import time
from dataclasses import dataclass, field
from itertools import cycle

import httpx
from support.helpers import extract_link, http_client, map_in_parallel

from agent_reach import Reach

TIMEOUT_SECONDS = 240
THREAD_LENGTH, SAGA_STEP_COUNT, BATCH_COUNT = 10, 3, 8
# The remaining messages are batch items.
REQUEST_TYPE_RATIOS = {"single": 0.06, "ordered": 0.06, "mail": 0.04, "saga": 0.02, "approval": 0.02}


@dataclass
class Observations:
    """The input of the invariant checks. It holds only what a client or a receiver can observe."""

    request_types: dict = field(default_factory=dict)  # by key
    p0_keys: set = field(default_factory=set)
    keys_by_thread: dict = field(default_factory=dict)  # in order of acceptance
    decisions: dict = field(default_factory=dict)  # by key, the expected status once the approval page has confirmed
    statuses: dict = field(default_factory=dict)  # by key
    effects: list = field(default_factory=list)  # (key, payload), in order of application
    email_keys: list = field(default_factory=list)  # one entry for each e-mail received


def _extract_key(email):
    """The text of every e-mail starts with its request's key."""
    return email.text.split()[0]


class LoadGenerator:
    def __init__(self, environment, seed, message_count, is_ordered):
        self._environment, self._is_ordered = environment, is_ordered
        self._rng = random.Random(seed)
        self._counts = {name: max(round(message_count * ratio), 10) for name, ratio in REQUEST_TYPE_RATIOS.items()}
        self._counts["item"] = max(message_count - sum(self._counts.values()), 20)
        self._batches = []
        stack = environment.stack
        self._clients = [Reach(url, api_key=stack.get_key(), retry_for=TIMEOUT_SECONDS) for url in stack.urls]
        self._clients.append(Reach.temporal(stack.config_path, agent_id="bot", retry_for=TIMEOUT_SECONDS))
        self._round_robin_clients = cycle(self._clients)
        self._observations = Observations()

    def submit_load(self, min_duration_seconds):
        """Spread the submissions over `min_duration_seconds`, so that even a small load overlaps every fault."""
        counts = self._counts
        tasks = [(self._send_thread, number) for number in range(counts["ordered"] // THREAD_LENGTH)]
        tasks += [(self._send_batch, range(index, counts["item"], BATCH_COUNT)) for index in range(BATCH_COUNT)]
        tasks += [(self._send_webhook, number) for number in range(counts["single"])]
        tasks += [(self._send_email, number) for number in range(counts["mail"])]
        tasks += [(self._send_saga, number) for number in range(counts["saga"])]
        tasks += [(self._send_approval, number) for number in range(counts["approval"])]
        self._rng.shuffle(tasks)
        started_at = time.monotonic()

        def run_task(index):
            send, argument = tasks[index]
            time.sleep(max(started_at + min_duration_seconds * index / len(tasks) - time.monotonic(), 0))
            send(argument)

        map_in_parallel(run_task, range(len(tasks)), 12)

    def _send_request(self, request_type, key_suffix, content=None, **fields):
        key = f"{request_type}-{key_suffix}."
        next(self._round_robin_clients).send(content, key=key, **{"channel": "hook"} | fields)
        self._observations.request_types[key] = request_type
        return key

    def _send_webhook(self, number):
        self._send_request("single", number, {})

    def _send_thread(self, number):
        fields = {"thread_id": f"thread-{number}", "ordered": self._is_ordered}
        # One request in every thread is retried, so that ordering is tested independently of the faults. The requests
        # before it pass the send permit through Redis, and those after it through Temporal.
        retried_index = number % THREAD_LENGTH
        self._observations.keys_by_thread[number] = [
            self._send_request("ordered", f"{number}-{index}", {"fail_once": index == retried_index}, **fields)
            for index in range(THREAD_LENGTH)
        ]

    def _send_email(self, number):
        priority = "P0" if number % 5 == 0 else "P2"
        key = self._send_request("mail", number, f"mail-{number}.", channel="mail", priority=priority)
        if priority == "P0":
            self._observations.p0_keys.add(key)

    def _send_saga(self, number):
        refused_index = number % (SAGA_STEP_COUNT + 1)  # out of range for every fourth saga, which completes
        steps = [
            {"payload": {"step": index, "refuse": index == refused_index}, "compensate": {"payload": {"undo": index}}}
            for index in range(SAGA_STEP_COUNT)
        ]
        self._send_request("saga", number, steps=steps)

    def _send_approval(self, number):
        expect = {"type": "approval", "approvers": ["ada"], "timeout": "1h"}
        self._send_request("approval", number, f"approval-{number}.", channel="mail", expect=expect)

    def _send_batch(self, numbers, request_type="item", channel="hook"):
        keys = [f"{request_type}-{number}." for number in numbers]
        items = [{"envelope_id": key, "payload": {"text": key}} for key in keys]
        sent = next(self._round_robin_clients).send_many(items, channel=channel)
        self._batches += sent.batches
        self._observations.request_types |= dict.fromkeys(keys, request_type)
        return sent

    def decide_pending_approvals(self):
        """Approve or reject each undecided approval through its e-mail link. The next call retries a failed POST."""
        decisions = self._observations.decisions
        for email in list(self._environment.smtp.messages):
            key = _extract_key(email)
            if key.startswith("approval") and key not in decisions:
                action, expected_status = [("approve", "approved"), ("reject", "rejected")][sum(key.encode()) % 2]
                try:
                    if http_client.post(extract_link(email), data={"action": action}).status_code == 303:
                        decisions[key] = expected_status
                except httpx.TransportError:
                    return

    def send_overlapping_batches(self):
        """Send five e-mails as a batch, then the same batch with one more item."""
        for item_count in (5, 6):
            self._send_batch(range(item_count), "resubmitted", "mail").wait(TIMEOUT_SECONDS)

    def resubmit_batch_item(self):
        """Send the first item of `send_overlapping_batches` again, as a single request."""
        key = "resubmitted-0."
        self._clients[0].send({"text": key}, key=key, channel="mail").wait(TIMEOUT_SECONDS)

    def collect_observations(self):
        """Wait up to `TIMEOUT_SECONDS` for all requests to settle, close the clients, and return the observations."""
        reach, observations, deadline = self._clients[0], self._observations, time.monotonic() + TIMEOUT_SECONDS
        open_keys = [key for key, name in observations.request_types.items() if name not in ("item", "resubmitted")]
        while open_keys and time.monotonic() < deadline:
            self.decide_pending_approvals()
            views = map_in_parallel(lambda key: reach.status(key, wait=2), open_keys)
            observations.statuses |= {view.envelope_id: view.status for view in views}
            open_keys = [view.envelope_id for view in views if not view.is_settled or view.status == "waiting"]
        for batch in self._batches:
            reach.status(batch.envelope_id, wait=max(deadline - time.monotonic(), 0))
            page = None
            while not page or page.cursor:
                page = reach.items(batch.envelope_id, cursor=page and page.cursor)
                observations.statuses |= {item.envelope_id: item.status for item in page.items}
        observations.effects = list(self._environment.effects)
        observations.email_keys = [_extract_key(email) for email in self._environment.smtp.messages]
        for client in self._clients:
            client.close()
        return observations
