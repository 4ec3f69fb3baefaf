"""How values are stored in Temporal: as JSON, compressed when large, then encrypted."""

import json
import logging
import zlib
from collections.abc import Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
    PayloadConverter,
)

from ...core.observability.logs import log_event
from ...core.observability.metrics import FAULTS
from ...core.plan import RouteInput
from ...core.security.encryption import MissingPayloadKey, PayloadCipher, UnreadableRecord
from ...core.serialization import convert_to_type, encode_json
from .workarounds import copy_payload

ENCRYPTED_ENCODING = b"binary/encrypted"
_JSON_METADATA = {"encoding": b"json/plain"}
# A local activity's input never leaves the worker. `RouteInput` contains the whole request, which is slow to encrypt.
_LOCAL_METADATA = {"encoding": b"json/local"}
_COMPRESSION_THRESHOLD_BYTES = 8192


class JsonConverter(PayloadConverter):
    """Serializes values with msgspec, under the stored names of their fields."""

    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        """Return a JSON payload for each of `values`."""
        return [
            Payload(
                metadata=_LOCAL_METADATA if isinstance(value, RouteInput) else _JSON_METADATA, data=encode_json(value)
            )
            for value in values
        ]

    def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        """Return the value of each of `payloads`, converted to its type hint if it has one."""
        hints = dict(enumerate(type_hints or []))
        return [_decode_value(payload, hints.get(index)) for index, payload in enumerate(payloads)]


def _decode_value(payload: Payload, type_hint: type | None) -> Any:
    try:
        value = json.loads(payload.data)
    except (ValueError, RecursionError):
        # A signal has no type type_hint. Raising for a malformed one would block its workflow permanently.
        value = None
    return convert_to_type(value, type_hint) if type_hint else value


class EncryptionCodec(PayloadCodec):
    """Encrypts with `cipher`. It also decodes plaintext payloads, so operators can send a signal from Temporal's UI."""

    def __init__(self, cipher: PayloadCipher) -> None:
        self._cipher = cipher
        self._metadata = {"encoding": ENCRYPTED_ENCODING, "reach-key-id": cipher.key_id.encode()}

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Return `payloads` encrypted, and compressed if they are large."""
        return [*map(self._encrypt_payload, payloads)]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Return `payloads` decrypted. A corrupt one becomes `null`. Raises `MissingPayloadKey`."""
        return [*map(self._decrypt_payload, payloads)]

    def _encrypt_payload(self, payload: Payload) -> Payload:
        if payload.metadata == _LOCAL_METADATA:
            return copy_payload(payload)
        data = payload.SerializeToString()
        framed = b"z" + zlib.compress(data, 1) if len(data) >= _COMPRESSION_THRESHOLD_BYTES else b"-" + data
        return Payload(metadata=self._metadata, data=self._cipher.encrypt(framed))

    def _decrypt_payload(self, payload: Payload) -> Payload:
        if payload.metadata.get("encoding") != ENCRYPTED_ENCODING:
            return copy_payload(payload)
        try:
            framed = self._cipher.decrypt(payload.data)
        except UnreadableRecord as error:
            key_id = payload.metadata.get("reach-key-id", b"").decode(errors="replace")
            if isinstance(error, MissingPayloadKey) and error.key_id == key_id:
                # The task fails and is retried, so nothing is lost while the key is missing.
                log_event("payload_key_missing", level=logging.ERROR, key_id=key_id)
                FAULTS.add(kind="payload_key_missing")
                raise
            return Payload(metadata=_JSON_METADATA, data=b"null")
        return Payload.FromString(zlib.decompress(framed[1:]) if framed[:1] == b"z" else framed[1:])


def create_data_converter(cipher: PayloadCipher) -> DataConverter:
    """Return the data converter that encrypts payloads and failure messages with `cipher`."""
    return DataConverter(JsonConverter, EncryptionCodec(cipher), DefaultFailureConverterWithEncodedAttributes)
