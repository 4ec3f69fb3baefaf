"""Temporal's remote codec protocol, with which its UI and CLI decrypt payloads. For operators only."""

import time

from fastapi import APIRouter, Request, Response
from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads
from yarl import URL

from ...core.config.models import Config
from ...core.errors import Forbidden, InvalidRequest, NotFound, ReachError, TooLarge
from ...core.security.encryption import MissingPayloadKey
from ...core.validation import parse_json
from ...services.container import Container
from ...stores.temporal.codec import EncryptionCodec
from ..auth import admit_call, authenticate_operator
from ..bodies import read_body
from ..dependencies import ContainerDependency, build_error_response, build_json_response
from .session import authenticate_session

MAX_BODY_BYTES, MAX_FIELD_COUNT = 16_000_000, 30_000
# One page of the UI makes dozens of calls, so an operator's decoding is audited once in each interval.
AUDIT_INTERVAL_SECONDS = 900

router = APIRouter(prefix="/codec")


def _build_cors_headers(config: Config, request: Request) -> dict[str, str]:
    """Return no headers unless the origin of `request` is the Temporal UI."""
    ui_url, origin = config.temporal.ui_url, request.headers.get("origin")
    if not ui_url or not origin or origin != str(URL(ui_url).origin()):
        return {}
    return {
        "access-control-allow-origin": origin,
        "access-control-allow-credentials": "true",
        "access-control-allow-headers": "content-type, x-namespace, authorization",
        "access-control-max-age": "600",
    }


async def _authenticate_codec_call(container: Container, request: Request) -> tuple[str, str]:
    """Return the operator's name, and the authentication method for the audit log."""
    if key := request.headers.get("authorization"):
        return await authenticate_operator(container, request, key.removeprefix("Bearer ")), "a key"
    session = await authenticate_session(container, request)
    if not _build_cors_headers(container.config, request):
        raise Forbidden("the console's session cookie is accepted only from the origin of temporal.ui_url")
    return session.person, "the Temporal UI"


async def _decode_if_key_is_known(codec: EncryptionCodec, payload: Payload) -> Payload:
    try:
        return (await codec.decode([payload]))[0]
    except MissingPayloadKey:
        return payload


async def _run_codec(container: Container, request: Request, direction: str) -> list[Payload]:
    person, auth_method = await _authenticate_codec_call(container, request)
    admit_call(container.config, request, person)
    if direction not in ("encode", "decode"):
        raise NotFound("the codec has /codec/encode and /codec/decode")
    body = await read_body(request, MAX_BODY_BYTES)
    # Parsing time grows with the number of fields. Payloads are base64, so each comma starts one.
    if body.count(b",") > MAX_FIELD_COUNT:
        raise TooLarge(f"the body has more than the limit of {MAX_FIELD_COUNT:,} fields")
    data = parse_json(body, "the body", MAX_BODY_BYTES)
    try:
        payloads = json_format.ParseDict({**data}, Payloads(), ignore_unknown_fields=True).payloads
    except (json_format.ParseError, ValueError, TypeError):
        raise InvalidRequest('the body must be {"payloads": [...]}, in Temporal\'s JSON format') from None
    codec = EncryptionCodec(container.cipher)
    if direction == "encode":
        return await codec.encode(payloads)
    detail = f"via: {auth_method}; stands for up to {AUDIT_INTERVAL_SECONDS // 60} minutes of reading"
    dedup_key = [auth_method, time.time() // AUDIT_INTERVAL_SECONDS]
    await container.audit.record_entry(person, "decode", "payloads", detail, dedup_key=dedup_key)
    return [await _decode_if_key_is_known(codec, payload) for payload in payloads]


@router.options("/{direction}")
async def handle_preflight(request: Request, container: ContainerDependency) -> Response:
    """Answer a CORS preflight request. Only the Temporal UI's origin is allowed."""
    return Response(status_code=204, headers=_build_cors_headers(container.config, request) | {"vary": "origin"})


@router.post("/{direction}")
async def convert_payloads(direction: str, request: Request, container: ContainerDependency) -> Response:
    """Encrypt or decrypt the payloads in the body. `direction` is `encode` or `decode`."""
    try:
        payloads = await _run_codec(container, request, direction)
        response = build_json_response({"payloads": [json_format.MessageToDict(payload) for payload in payloads]})
    except ReachError as error:
        response = build_error_response(error)  # it needs the CORS headers too, or the UI cannot show it
    cors_headers = _build_cors_headers(container.config, request)
    response.headers.update(cors_headers | {"cache-control": "no-store", "vary": "origin"})
    return response
