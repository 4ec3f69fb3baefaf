"""Creates and verifies Standard Webhooks signatures."""

import base64
import hmac
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache

from .errors import Unauthorized
from .validation import is_decimal

MAX_CLOCK_SKEW_SECONDS = 300.0


def new_secret() -> str:
    """Return a random `whsec_` signing secret."""
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


@lru_cache(maxsize=256)
def decode_secret(secret: str) -> bytes:
    """Return the key bytes of the `whsec_` `secret`. Raises `ValueError` if it is malformed or too short."""
    try:
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        key = b""
    if len(key) < 16:
        raise ValueError(
            "a secret is whsec_ followed by at least 16 bytes in base64; generate one with: "
            'echo "whsec_$(openssl rand -base64 32)"'
        )
    return key


def _compute_signature(secret: str, message_id: str, timestamp: str, body: bytes) -> str:
    content = f"{message_id}.{timestamp}.".encode(errors="replace") + body
    return "v1," + base64.b64encode(hmac.digest(decode_secret(secret), content, "sha256")).decode()


def build_signed_headers(
    signing_secrets: Sequence[str], message_id: str, body: bytes, at: float | None = None
) -> dict[str, str]:
    """Return the headers for posting the JSON `body` at the Unix time `at`, with a signature for each secret."""
    timestamp = str(int(time.time() if at is None else at))
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "idempotency-key": message_id,
        "x-idempotency-key": message_id,
    }
    if signing_secrets:
        signatures = [_compute_signature(secret, message_id, timestamp, body) for secret in signing_secrets]
        headers["webhook-signature"] = " ".join(signatures)
    return headers


def compare_constant_time(received: str, expected: str) -> bool:
    """Return whether `received`, which may contain any characters, equals `expected`, in constant time."""
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode())


def validate_timestamp(timestamp: str, max_skew_seconds: float = MAX_CLOCK_SKEW_SECONDS) -> None:
    """Raise `Unauthorized` unless `timestamp` is in Unix seconds and within `max_skew_seconds` of now."""
    if not is_decimal(timestamp, max_length=15):
        raise Unauthorized("the timestamp must be Unix seconds")
    if abs(time.time() - int(timestamp)) > max_skew_seconds:
        raise Unauthorized(f"the timestamp is more than {max_skew_seconds:.0f} s from now; check the clock")


def verify_signature(
    signing_secrets: Sequence[str],
    headers: Mapping[str, str],
    body: bytes,
    max_skew_seconds: float = MAX_CLOCK_SKEW_SECONDS,
) -> str:
    """Return the message ID in the lower-case `headers` if any secret signed `body`, or raise `Unauthorized`."""
    message_id, timestamp, signatures = (headers.get(f"webhook-{name}") for name in ("id", "timestamp", "signature"))
    if not (message_id and timestamp and signatures):
        raise Unauthorized("the headers webhook-id, webhook-timestamp and webhook-signature are required")
    validate_timestamp(timestamp, max_skew_seconds)
    expected = [_compute_signature(secret, message_id, timestamp, body) for secret in signing_secrets]
    if not any(compare_constant_time(received, valid) for received in signatures.split() for valid in expected):
        raise Unauthorized("the signature matches no current secret")
    return message_id
