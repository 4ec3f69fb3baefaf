"""The base of the fake chat and phone providers. They sign and verify independently of the channels' code.

    with FakeSlack() as slack:
        settings = slack.build_settings()           # a channel's config, with its callback secrets
        ...                                         # send to `slack.to`
        slack.build_click(slack.messages[-1], "Approve", "U1").send(f"{gateway}/v1/callbacks/NAME")
"""

import itertools
import time
from dataclasses import dataclass, field
from urllib.parse import urlencode

import httpx
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from agent_reach.channels.base import Inbound
from agent_reach.testing.receiver import MockReceiver

CALLBACK_URL = "http://127.0.0.1:8080/v1/callbacks/main"


@dataclass
class StoredMessage:
    """A message that the provider accepted."""

    id: str
    to: str
    text: str  # with the provider's markup
    request: dict
    buttons: dict = field(default_factory=dict)  # values by label
    is_recalled: bool = False
    edited_text: str | None = None


@dataclass
class ProviderCallback:
    """An HTTP request from the provider to a channel's callback URL."""

    body: bytes = b""
    headers: dict = field(default_factory=dict)
    query: dict = field(default_factory=dict)
    method: str = "POST"

    def to_inbound(self, url=CALLBACK_URL):
        full_url = f"{url}?{urlencode(self.query)}" if self.query else url
        return Inbound(self.method, full_url, self.query, self.headers, self.body)

    def send(self, url):
        return httpx.request(self.method, self.to_inbound(url).url, headers=self.headers, content=self.body)


class FakeProvider(MockReceiver):
    """`quota` is (message count, period in seconds). Above it, the fake returns its provider's rate limit error."""

    to = "group"  # a recipient that exists

    def __init__(self, quota=None):
        super().__init__()
        self.respond = self.handle_call
        self.quota = quota
        self.messages = []
        self._accept_times = []
        self._ids = itertools.count(1001)

    @property
    def texts(self):
        return [message.text for message in self.messages]

    def generate_id(self):
        return next(self._ids)

    def is_over_quota(self):
        if not self.quota:
            return False
        max_count, period_seconds = self.quota
        return sum(at > time.monotonic() - period_seconds for at in self._accept_times) >= max_count

    def store_message(self, message_id, to, text, request, buttons=()):
        self._accept_times.append(time.monotonic())
        self.messages.append(StoredMessage(message_id, to, text, request, dict(buttons)))
        return self.messages[-1]

    def find_message(self, message_id):
        return next((stored for stored in self.messages if stored.id == message_id and not stored.is_recalled), None)


class TokenIssuerMixin:
    issued_token_count = 0
    token = None

    def issue_token(self):
        self.issued_token_count += 1
        self.token = f"access-{id(self)}-{self.issued_token_count:03}"
        return self.token

    def expire_token(self):
        self.token = None


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


def encrypt_aes_cbc(key, iv, data, block_bytes):
    padding_bytes = block_bytes - len(data) % block_bytes
    encryptor = Cipher(algorithms.AES(key), modes.CBC(iv)).encryptor()
    return encryptor.update(data + bytes([padding_bytes]) * padding_bytes) + encryptor.finalize()
