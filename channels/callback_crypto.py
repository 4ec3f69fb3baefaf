"""Decrypts the callbacks of WeCom and Feishu. Every error has the same message, which prevents a padding oracle."""

import base64
import hashlib
from contextlib import suppress

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.padding import PKCS7

from ..core.errors import Unauthorized

KEY_MISMATCH_MESSAGE = "the callback does not match this channel's keys"


def _decrypt_aes_cbc(key: bytes, iv: bytes, ciphertext: bytes, padding_block_bytes: int) -> bytes:
    decryptor = Cipher(algorithms.AES(key), modes.CBC(iv)).decryptor()
    unpadder = PKCS7(8 * padding_block_bytes).unpadder()
    return unpadder.update(decryptor.update(ciphertext) + decryptor.finalize()) + unpadder.finalize()


def compute_wecom_signature(*values: str) -> str:
    """Return WeCom's `msg_signature` of `values`: the token, timestamp, nonce and ciphertext, in any order."""
    return hashlib.sha1("".join(sorted(values)).encode(errors="replace")).hexdigest()


def decrypt_wecom_callback(aes_key: str, corp_id: str, ciphertext: str) -> bytes:
    """Return the message in the base64 `ciphertext`. Raises `Unauthorized` if `aes_key` or `corp_id` is wrong."""
    with suppress(ValueError):
        key = base64.b64decode(aes_key + "=")
        # It consists of 16 random bytes, the message's length in 4 bytes, the message, and the corp ID.
        plaintext = _decrypt_aes_cbc(key, key[:16], base64.b64decode(ciphertext), 32)
        end = 20 + int.from_bytes(plaintext[16:20])
        if plaintext[end:] == corp_id.encode():
            return plaintext[20:end]
    raise Unauthorized(KEY_MISMATCH_MESSAGE)


def decrypt_feishu_callback(encrypt_key: str, ciphertext: str) -> bytes:
    """Decrypt the base64 `ciphertext`, which starts with its IV, with `encrypt_key`. Raises `Unauthorized`."""
    with suppress(ValueError):
        data = base64.b64decode(ciphertext)
        return _decrypt_aes_cbc(hashlib.sha256(encrypt_key.encode()).digest(), data[:16], data[16:], 16)
    raise Unauthorized(KEY_MISMATCH_MESSAGE)
