"""The routes that agents use. A batch is submitted, read and cancelled like any other request."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from ...core.errors import InvalidRequest
from ...routing.targets import build_target
from ...starter.backends.base import MAX_WAIT_SECONDS
from ...starter.backends.temporal import validate_identifier
from ..auth import Caller
from ..bodies import read_json_object
from ..dependencies import ContainerDependency, build_json_response

router = APIRouter(prefix="/v1")

WaitSeconds = Annotated[float, Query(ge=0)]
_KEY_HEADER_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The request's key, unless `envelope_id` holds it.",
    "schema": {"type": "string", "pattern": r"^[^\x00-\x1f\x7f]*$"},
}


def _get_idempotency_key(request: Request, envelope_id: object) -> object:
    # The IETF draft of the header quotes the key. Agent platforms send an unset header as an empty one.
    headers = (request.headers.get(name, "") for name in ("idempotency-key", "x-idempotency-key"))
    values = (header.encode("latin-1").decode(errors="replace") for header in headers)
    unquoted = [value[1:-1] if len(value) > 2 and value[0] == value[-1] == '"' else value for value in values]
    keys = [key for key in (*unquoted, envelope_id) if key not in (None, "")]
    if not keys:
        raise InvalidRequest("a key is required; send the header Idempotency-Key, or envelope_id in the body")
    if len({str(key) for key in keys}) > 1:
        raise InvalidRequest("the Idempotency-Key headers and envelope_id differ; send one key")
    return keys[0]


@router.post("/reach", name="submit", openapi_extra={"parameters": [_KEY_HEADER_PARAMETER]})
async def submit_request(request: Request, caller: Caller, container: ContainerDependency) -> Response:
    """Submit a request. A repeat with the same key and content returns the first request."""
    body, policy = await read_json_object(request), container.live_config.policy
    # An invalid channel that a batch's items share would otherwise dead-letter every item.
    channel = body.get("messages") and body.get("channel")
    if channel and isinstance(channel, str) and (error := build_target(policy, channel, [], False, "").error):
        raise InvalidRequest(error)
    body["envelope_id"] = _get_idempotency_key(request, body.get("envelope_id"))
    return build_json_response(await caller.submit(body))


@router.get("/reach")
async def list_requests(
    caller: Caller,
    status: str | None = None,
    thread_id: str | None = None,
    task_id: str | None = None,
    channel: str | None = None,
    priority: str | None = None,
    agent_id: str | None = None,
    limit: int = 100,
    cursor: str | None = None,
) -> Response:
    """List requests, newest first."""
    filters = {"status": status, "thread_id": thread_id, "task_id": task_id, "channel": channel}
    filters |= {"priority": priority and priority.upper(), "agent_id": agent_id}
    return build_json_response(await caller.list_requests(filters, limit, cursor))


@router.get("/reach/{key:text}")
async def get_status(
    key: str, caller: Caller, wait: WaitSeconds = 0, until: Literal["rest", "closed"] = "rest"
) -> Response:
    """Get a request's status and timeline. `wait` long-polls until it is settled (`rest`) or `closed`."""
    return build_json_response(await caller.get_status(key, min(wait, MAX_WAIT_SECONDS), until == "closed"))


@router.post("/reach/{key:text}/cancel", name="cancel")
async def cancel_request(key: str, caller: Caller, container: ContainerDependency) -> Response:
    """Cancel a request, and run its compensations."""
    if not caller.agent_id:
        await container.requests.queries.get_record(validate_identifier(key, "key"))
        await container.audit.record_entry(caller.name, "cancel", key, "via: API")
    return build_json_response(await caller.cancel(key))


@router.get("/threads/{thread_id:text}/events")
async def get_events(
    thread_id: str, caller: Caller, after: str | None = None, wait: WaitSeconds = 0, agent_id: str | None = None
) -> Response:
    """Get a thread's events after a cursor. `wait` long-polls until there is one."""
    return build_json_response(await caller.read_events(thread_id, after, min(wait, MAX_WAIT_SECONDS), agent_id))


@router.get("/reach/{key:text}/items")
async def list_items(
    key: str, caller: Caller, status: str | None = None, limit: int = 100, cursor: str | None = None
) -> Response:
    """List a batch's items, in the batch's order."""
    return build_json_response(await caller.list_items(key, status, limit, cursor))
