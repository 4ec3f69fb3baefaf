"""The tokens in links, reply URLs and decisions, authenticated with `link_keys`."""

import base64
import hmac
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from ..errors import Unauthorized
from ..serialization import encode_json
from .encryption import derive_key

T = TypeVar("T", bound="Claims")

_MAC_BYTES = 16


class Claims:
    """The base of a dataclass that a token carries.

    A token holds the fields by position, and is bound to `token_tag`. Outstanding tokens depend on both, so never
    change a tag, and add a field only at the end, with a default.
    """

    token_tag: ClassVar[bytes]


@dataclass
class ReplyClaims(Claims):
    """Authorizes the receiver of one message to post a callback to its `reply_url`."""

    agent_id: str
    envelope_id: str
    thread_id: str | None
    channel: str
    step: int


@dataclass
class LinkClaims(Claims):
    """Authorizes one person to view one question and respond to it."""

    token_tag = b"LinkGrant"

    envelope_id: str
    person: str
    round: str


@dataclass
class DecisionClaims(Claims):
    """One person's decision, for one round of one request."""

    token_tag = b"Verdict"

    envelope_id: str
    person: str
    round: str
    action: str
    at: float
    comment: str = ""
    answer: str | None = None
    channel: str | None = None  # corrections, for a replay
    to: list[str] | None = None


class TokenCodec:
    """Encodes with the first of `keys`, and decodes with any. It is deterministic, so a retry sends the same bytes.

    Claims are encrypted, except `ReplyClaims`. Those hold only IDs and every message needs them, so they are only
    signed, which is many times faster.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._ciphers = [AESSIV(derive_key(key, "links")) for key in keys]
        self._reply_keys = [derive_key(key, "replies") for key in keys]

    def encode(self, claims: Claims) -> str:
        """Return `claims` as a URL-safe token."""
        plaintext = encode_json([*vars(claims).values()])
        if isinstance(claims, ReplyClaims):
            token_bytes = _prepend_mac(self._reply_keys[0], plaintext)
        else:
            token_bytes = self._ciphers[0].encrypt(plaintext, [claims.token_tag])
        return base64.urlsafe_b64encode(token_bytes).decode().rstrip("=")

    def decode(self, claims_type: type[T], token: str) -> T:
        """Return the claims in `token`. Raises `Unauthorized` unless it is a valid token of `claims_type`."""
        for cipher, reply_key in zip(self._ciphers, self._reply_keys, strict=True):
            with suppress(InvalidTag, ValueError):
                token_bytes = base64.urlsafe_b64decode(token + "==")
                if not (plaintext := token_bytes[_MAC_BYTES:]):
                    break
                if claims_type is not ReplyClaims:
                    return claims_type(*json.loads(cipher.decrypt(token_bytes, [claims_type.token_tag])))
                if hmac.compare_digest(token_bytes, _prepend_mac(reply_key, plaintext)):
                    return claims_type(*json.loads(plaintext))
        raise Unauthorized("this link or token is not valid")


def _prepend_mac(key: bytes, plaintext: bytes) -> bytes:
    return hmac.digest(key, plaintext, "sha256")[:_MAC_BYTES] + plaintext
