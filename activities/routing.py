"""The routing activities. They read the configuration, and the history keeps their results."""

from dataclasses import dataclass

from temporalio import activity

from ..core import names
from ..core.delivery import Envelope
from ..core.errors import Forbidden, InvalidRequest
from ..core.ids import SYSTEM_AGENT
from ..core.observability.metrics import ACCEPTED
from ..core.observability.tracing import get_current_traceparent, start_span
from ..core.plan import DeliveryTarget, Plan, RerouteInput, RouteInput, RouteResult
from ..core.request import Request
from ..routing.planner import build_envelope
from ..routing.targets import rebuild_target
from ..services.live_config import LiveConfig
from ..services.planning import PlanningService
from .delivery.eager_send import EagerSender


@dataclass
class RoutingActivities:
    """The activities `route` and `reroute`."""

    live_config: LiveConfig
    planning: PlanningService
    eager_sender: EagerSender

    @activity.defn(name=names.ROUTE)
    async def route_request(self, route_input: RouteInput) -> RouteResult:
        """Return the request's plan, and the result of its first attempt if that can be made at once."""
        key = activity.info().workflow_id
        with start_span("route", route_input.submission.traceparent, key=key):
            plan = await self._build_plan(key, route_input)
            plan.envelope.traceparent = get_current_traceparent()
        ACCEPTED.add(form="saga" if plan.saga else "message")
        return await self.eager_sender.try_send(route_input, plan)

    @activity.defn(name=names.REROUTE)
    async def reroute_delivery(self, reroute_input: RerouteInput) -> DeliveryTarget:
        """Return the target for a replay, from the current configuration."""
        return rebuild_target(await self.live_config.load_policy(), reroute_input)

    async def _build_plan(self, key: str, route_input: RouteInput) -> Plan:
        envelope = Envelope(key, SYSTEM_AGENT)
        try:
            request = Request.parse(route_input.submission.request | {"envelope_id": key}, InvalidRequest)
            envelope = build_envelope(request)
            # Quotas count by the time of acceptance, so that the backlog after an outage is not treated as a burst.
            return await self.planning.plan_request(request, route_input.accepted_at)
        except (Forbidden, InvalidRequest) as error:
            return Plan(envelope, refusal=str(error))
