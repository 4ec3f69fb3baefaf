"""The stack under test, the proxies in front of its stores, and its unreliable receivers."""

import random
import tempfile
from contextlib import ExitStack

from redis import Redis
from support.helpers import build_email_settings, build_webhook_settings

from agent_reach.core.signing import new_secret
from agent_reach.inbox import Inbox, Reply, SqlStore
from agent_reach.testing.receiver import Answer, MockReceiver
from agent_reach.testing.smtp import SmtpServer
from agent_reach.testing.stack import Stack
from chaos.proxy import FaultInjectionProxy

SEND_TIMEOUT_SECONDS = 3
RETRY_DELAYS = ["100ms", "500ms", *["2s"] * 40]


class ChaosEnvironment(ExitStack):
    def __init__(self, seed):
        super().__init__()
        self._rng = random.Random(seed)
        self._failed_delivery_ids = set()
        self.is_receiver_unreliable = False
        self.effects = []  # (key, payload) of each message that the inbox's handler applied

    def __enter__(self):
        super().__enter__()
        secret, inbox_directory = new_secret(), self.enter_context(tempfile.TemporaryDirectory())
        self._inbox = Inbox(secret, SqlStore(f"sqlite:///{inbox_directory}/inbox.db"), log_successes=0)
        self.receiver = self.enter_context(MockReceiver(secrets=[secret]))
        self.receiver.respond = self._handle_webhook
        self.smtp = self.enter_context(SmtpServer())
        retry_settings = {"timeout": SEND_TIMEOUT_SECONDS, "retry": RETRY_DELAYS}
        channels = {
            "hook": build_webhook_settings(self.receiver, safe_compensation=True, **retry_settings),
            "mail": build_email_settings(self.smtp, **retry_settings),
        }
        people = {"ada": {"addresses": {"mail": "ada@example.com"}}}
        self.stack = stack = Stack({"channels": channels, "people": people}, workers=2, gateways=2)
        self.proxies = [
            self.enter_context(FaultInjectionProxy(server.port)) for server in (stack.temporal, stack.redis)
        ]
        temporal_address, redis_address = (f"127.0.0.1:{proxy.port}" for proxy in self.proxies)
        stack.rewrite_config({"temporal": {"address": temporal_address}, "redis": {"url": f"redis://{redis_address}"}})
        self.enter_context(stack)
        return self

    def delete_ledger_records(self):
        """Simulate a system without a ledger. Workers detect a flush of Redis, but not this deletion."""
        with Redis.from_url(self.stack.redis.url) as redis:
            redis.delete(*redis.keys("*}:ledger"))

    def _handle_webhook(self, call):
        """While unreliable, fail 2% of calls with 500 and 0.2% with 429; apply, then reset 1.3% and time out 0.5%."""
        random_value = self._rng.random() if self.is_receiver_unreliable else 1
        if call.json["payload"].get("fail_once") and call.delivery_id not in self._failed_delivery_ids:
            self._failed_delivery_ids.add(call.delivery_id)
            return Answer(503, headers={"Retry-After": "2"})
        if random_value < 0.02:
            return 500
        if random_value < 0.022:
            return Answer(429, headers={"Retry-After": "1"})
        reply = self._inbox.receive(call.headers, call.body, self._apply_message, self._apply_message)
        delay_seconds = SEND_TIMEOUT_SECONDS + 1 if 0.035 <= random_value < 0.04 else 0
        return Answer(reply.status, body=reply.body, reset=random_value < 0.035, delay=delay_seconds)

    def _apply_message(self, message):
        if message.payload.get("refuse"):
            return Reply.json({}, 422)
        self.effects.append((message.envelope_id, message.payload))
        return {}
