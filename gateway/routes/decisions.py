"""The routes for operators' decisions and the audit log."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from ...core.decision import DecisionRequest
from ...core.errors import InvalidRequest, ReachError
from ...core.fields import StrictModel
from ...core.status import OPERATOR_ACTIONS_BY_STATUS
from ...starter.backends.temporal import validate_identifier
from ..auth import Operator
from ..bodies import read_json_object
from ..dependencies import ContainerDependency, build_json_response

router = APIRouter(prefix="/v1")

MAX_BODY_BYTES = 64_000
SET_PAGE_SIZE, MAX_CONCURRENT_DECISIONS = 50, 10


class SetDecision(StrictModel):
    """One `decision` for all requests that match the filters in `where`, which must include `status`."""

    where: dict[str, str | None]
    decision: DecisionRequest
    cursor: str | None = None


@router.post("/reach/{key:text}/decision", name="decide")
async def decide_request(
    key: str, request: Request, operator: Operator, container: ContainerDependency, sign_only: bool = False
) -> Response:
    """Decide on a request. With `sign_only`, get the signal to paste into the Temporal UI instead."""
    decision = DecisionRequest.parse(await read_json_object(request, MAX_BODY_BYTES), InvalidRequest)
    claims = await container.decisions.build_claims(validate_identifier(key, "key"), operator.name, decision)
    if sign_only:
        signal_input = await container.decisions.sign_claims(claims, "a signal to paste")
        return build_json_response({"envelope_id": claims.envelope_id, "input": signal_input})
    return build_json_response(await container.decisions.submit_claims(claims, "API"))


@router.post("/decisions")
async def decide_set(request: Request, operator: Operator, container: ContainerDependency) -> Response:
    """Decide on every request that matches a filter, one page per call. Repeat it with the response's `cursor`."""
    body = SetDecision.parse(await read_json_object(request, MAX_BODY_BYTES), InvalidRequest)
    if (status := body.where.get("status")) not in OPERATOR_ACTIONS_BY_STATUS:
        raise InvalidRequest(f"where.status: must be one of: {', '.join(OPERATOR_ACTIONS_BY_STATUS)}")
    page = await operator.list_requests(body.where, SET_PAGE_SIZE, body.cursor)
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_DECISIONS)

    async def apply_decision(key: str) -> dict[str, Any]:
        try:
            async with semaphore:
                view = await container.decisions.submit_decision(
                    key, operator.name, body.decision, status, "API, in a set"
                )
            return {"envelope_id": key, "status": view.status}
        except ReachError as error:
            return {"envelope_id": key, "error": str(error)}

    results = await asyncio.gather(*(apply_decision(summary.envelope_id) for summary in page.requests))
    return build_json_response({"results": results, "cursor": page.cursor})


@router.get("/audit")
async def list_audit(
    operator: Operator,
    container: ContainerDependency,
    who: str | None = None,
    action: str | None = None,
    target: str | None = None,
    limit: int = 100,
    cursor: str | None = None,
) -> Response:
    """List the audit log's entries, newest first."""
    return build_json_response(await container.audit.list_entries(who, action, target, limit, cursor))
