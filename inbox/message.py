"""A handler's input and output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pydantic.json import pydantic_encoder
from starlette.responses import Response

from ..core import signing
from ..core.errors import ConfigError, InvalidRequest, TooLarge
from ..core.fields import parse_identifier
from ..core.ids import compute_hash
from ..core.validation import parse_json

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# The largest request still fits when all of its text is sent as \u escapes.
MAX_BODY_BYTES = 5_000_000


@dataclass
class Message:
    """A delivery or a pushed event whose signature is verified."""

    id: str
    payload: Any = field(repr=False)  # for an event, its `data`
    envelope_id: str | None = None
    agent_id: str | None = None
    thread_id: str | None = None
    task_id: str | None = None
    sequence: int | None = None
    compensates: str | None = None  # the delivery ID of the step that this message compensates
    event_type: str | None = None  # None unless it is an event
    to: str | None = field(default=None, repr=False)
    reply_url: str | None = field(default=None, repr=False)
    prompt: dict[str, Any] | None = field(default=None, repr=False)  # set if a person's response is expected
    session: "Session | None" = field(default=None, repr=False)

    @property
    def db(self) -> "Session":
        """The session whose writes commit atomically with this message's inbox record. Raises `ConfigError`."""
        if self.session is None:
            raise ConfigError("message.db exists only inside a handler, and only with a SqlStore")
        return self.session

    @property
    def fingerprint(self) -> str:
        """A hash of the content. It excludes fields that can change between attempts, such as `reply_url`."""
        return compute_hash([self.payload, self.envelope_id, self.compensates, self.event_type])


def validate_body_size(size_bytes: int) -> None:
    """Raise `TooLarge` if `size_bytes` exceeds `MAX_BODY_BYTES`."""
    if size_bytes > MAX_BODY_BYTES:
        raise TooLarge(f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")


def _parse_delivery_id(value: object, field_name: str) -> str:
    try:
        return parse_identifier(value)
    except ValueError as error:
        raise InvalidRequest(f"{field_name} {error}") from None


def parse_signed_message(secrets: Sequence[str], headers: Mapping[str, str], body: bytes) -> Message:
    """Return the message in `body`. Raises `Unauthorized` unless one of `secrets` signed it, or `InvalidRequest`."""
    validate_body_size(len(body))
    headers = {name.lower(): value for name, value in headers.items()}
    if not headers.get("webhook-id"):
        raise InvalidRequest("the delivery ID is missing; send it in the header webhook-id")
    delivery_id = _parse_delivery_id(signing.verify_signature(secrets, headers, body), "webhook-id")
    match parse_json(body, "the body", MAX_BODY_BYTES):
        case {"reach": dict(metadata), "payload": payload}:
            message = Message(delivery_id, payload)
        case {"event_id": _, "type": str(event_type)} as metadata:
            message = Message(delivery_id, metadata.get("data"), event_type=event_type)
        case _:
            raise InvalidRequest("the body must have the fields reach and payload, or for an event, event_id and type")
    for name in ("envelope_id", "agent_id", "thread_id", "task_id", "sequence", "to", "reply_url", "prompt"):
        setattr(message, name, metadata.get(name))
    if metadata.get("compensates") is not None:
        message.compensates = _parse_delivery_id(metadata["compensates"], "reach.compensates")
        if message.compensates == delivery_id:
            raise InvalidRequest("the webhook-id of a compensation must differ from reach.compensates")
    return message


@dataclass(frozen=True)
class Reply:
    """An HTTP response. Only a 2xx is stored, and only a 2xx commits the handler's writes."""

    status: int
    body: bytes
    headers: dict[str, str]

    @classmethod
    def json(cls, data: Any, status: int = 200) -> Self:
        """Return a response whose body is `data` as JSON. Raises `TypeError` or `ValueError` if it has no such form."""
        body = json.dumps(data, default=pydantic_encoder, allow_nan=False).encode()
        return cls(status, body, {"content-type": "application/json"})

    @classmethod
    def from_handler_result(cls, result: Any) -> "Reply":
        """Convert `result`, which is a Starlette `Response`, a `Reply`, JSON data, or None for `{}`."""
        if isinstance(result, Response):
            return cls(result.status_code, result.body, dict(result.headers))
        return result if isinstance(result, Reply) else cls.json({} if result is None else result)

    @property
    def ok(self) -> bool:
        """Whether `status` is 2xx."""
        return 200 <= self.status < 300
