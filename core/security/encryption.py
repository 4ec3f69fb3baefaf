"""Encrypts what is stored in Temporal and Redis, with `payload_keys`."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ..errors import ReachError

FORMAT_VERSION = b"\x01"
_HEADER_BYTES, _NONCE_BYTES = 1 + 4, 12


class UnreadableRecord(ReachError):
    """A stored record is corrupt, or has an unknown format."""

    code = "unreadable"


class MissingPayloadKey(UnreadableRecord):
    """The key that encrypted a record, `key_id`, is not in `payload_keys`."""

    code = "missing_key"
    http_status = 503
    key_id = ""


def derive_key(secret: str, purpose: str) -> bytes:
    """Return a 32-byte key derived from `secret`. Stored data depends on each `purpose`, so never change one."""
    return hmac.digest(secret.encode(), f"agent-reach {purpose}".encode(), hashlib.sha256)


class PayloadCipher:
    """Encrypts with the first of `keys`, and decrypts with any of them.

    A record is the format version (1 byte), the key ID (4), the nonce (12) and the AES-256-GCM ciphertext.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._ciphers = {derive_key(key, "key id")[:4]: AESGCM(derive_key(key, "payloads")) for key in keys}
        self._current_key_id = next(iter(self._ciphers))
        self._fingerprint_key = derive_key(keys[0], "fingerprints")
        self.key_id = self._current_key_id.hex()

    def encrypt(self, data: bytes) -> bytes:
        """Return `data` as an encrypted record."""
        header, nonce = FORMAT_VERSION + self._current_key_id, os.urandom(_NONCE_BYTES)
        return header + nonce + self._ciphers[self._current_key_id].encrypt(nonce, data, header)

    def decrypt(self, record: bytes) -> bytes:
        """Return the plaintext of `record`. Raises `UnreadableRecord` or `MissingPayloadKey`."""
        header, body = record[:_HEADER_BYTES], record[_HEADER_BYTES:]
        if header[:1] != FORMAT_VERSION:
            raise UnreadableRecord("a stored record has an unknown format; it may come from a later release")
        if not (cipher := self._ciphers.get(header[1:])):
            error = MissingPayloadKey(f"the payload key {header[1:].hex()} is missing; add it to payload_keys")
            error.key_id = header[1:].hex()
            raise error
        try:
            return cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], header)
        except (InvalidTag, ValueError):
            raise UnreadableRecord("a stored record is corrupt") from None

    def compute_fingerprint(self, data: bytes) -> str:
        """Return a hash that identifies `data` in logs. It is keyed, so short content cannot be guessed from it."""
        return hmac.digest(self._fingerprint_key, data, hashlib.sha256)[:8].hex()
