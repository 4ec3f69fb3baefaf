"""The routes that providers and receivers call back."""

import hashlib

from fastapi import APIRouter, Request, Response

from ...channels.base import Inbound
from ...core.delivery import MAX_CALLBACK_BYTES, Callback
from ...core.errors import NotFound
from ...core.security.tokens import ReplyClaims
from ...core.validation import MAX_ENCODING_OVERHEAD_FACTOR, parse_json, validate_json
from ..auth import count_call
from ..bodies import read_body
from ..dependencies import ContainerDependency, build_json_response

router = APIRouter(prefix="/v1")

# Large enough for an e-mail with attachments. `MAX_CALLBACK_BYTES` limits each event that is stored from it.
MAX_INBOUND_BYTES = 10_000_000
_ACCEPTED_BODY = {"status": "accepted"}
_EVENT_ID_HEADERS = ("webhook-id", "idempotency-key", "x-idempotency-key")
_STANDARD_CALLBACK_FIELDS = {"type", "data", "event_id", "thread_id", "envelope_id"}


@router.get("/callbacks/{name:text}", include_in_schema=False)
@router.post("/callbacks/{name:text}", name="callback")
async def receive_callback(name: str, request: Request, container: ContainerDependency) -> Response:
    """Receive a provider's callback, in that provider's own protocol."""
    if not (channel := container.live_config.channels.get(name)):
        raise NotFound("there is no such channel")
    query = request.scope["query_string"].decode("latin-1")
    url = container.config.public_url + request.scope["path"] + (f"?{query}" if query else "")
    body = await read_body(request, MAX_INBOUND_BYTES)
    received = await channel.receive(Inbound(request.method, url, request.query_params, request.headers, body))
    for callback in received.callbacks:
        count_call(container.config, "channel", name)
        validate_json(callback.data, "the callback", MAX_CALLBACK_BYTES)
        await container.callbacks.ingest_callback(name, callback)
    if received.body is None:
        return build_json_response(_ACCEPTED_BODY)
    return Response(received.body, media_type=received.content_type)


@router.post("/replies/{token}", name="reply")
async def receive_reply(token: str, request: Request, container: ContainerDependency) -> Response:
    """Receive a reply at a message's `reply_url`. It accepts any JSON, and needs no other credential."""
    claims = container.live_config.tokens.decode(ReplyClaims, token)
    count_call(container.config, "reply", claims.envelope_id)
    body = await read_body(request, MAX_CALLBACK_BYTES, MAX_ENCODING_OVERHEAD_FACTOR)
    data = parse_json(body, "the body", MAX_CALLBACK_BYTES)
    fields = data if isinstance(data, dict) else {}
    event_ids = fields.get("event_id"), *map(request.headers.get, _EVENT_ID_HEADERS)
    event_id = next(filter(None, event_ids), None) or hashlib.sha256(body).hexdigest()
    callback_type = fields["type"][:255] if isinstance(fields.get("type"), str) else ""
    # Unwrap the standard callback format, so that a body yields the same event here as at `/v1/callbacks`.
    is_standard = "data" in fields and fields.keys() <= _STANDARD_CALLBACK_FIELDS
    callback = Callback("callback", str(event_id), callback_type, fields["data"] if is_standard else data)
    await container.callbacks.ingest_reply_url_call(claims, callback)
    return build_json_response(_ACCEPTED_BODY)
