"""The health check and the Prometheus endpoint."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ...core.errors import Unavailable
from ...services.health_checks import can_accept_requests, run_health_checks
from ...services.telemetry import PROMETHEUS_REGISTRY
from ..dependencies import ContainerDependency, build_json_response

router = APIRouter()


@router.get("/healthz", name="health")
async def get_health(container: ContainerDependency) -> Response:
    """Return 200 while requests can be accepted, else 503. `status` is ok, degraded or down."""
    checks = await run_health_checks(container.client, container.config.temporal.task_queue, container.redis)
    parts = {check.part: {"status": check.status, "detail": check.detail} for check in checks}
    failures = "; ".join(f"{check.part}: {check.detail}" for check in checks if check.status != "ok")
    if not can_accept_requests(checks):
        body = {"status": "down", "parts": parts, "error": Unavailable.code, "detail": failures}
        return build_json_response(body, Unavailable.http_status)
    return build_json_response({"status": "degraded" if failures else "ok", "parts": parts})


@router.get("/metrics", include_in_schema=False)
async def get_metrics() -> Response:
    """Return this process's metrics in Prometheus's text format."""
    return Response(generate_latest(PROMETHEUS_REGISTRY), headers={"content-type": CONTENT_TYPE_LATEST})
