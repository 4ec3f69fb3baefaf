"""Explains how a request would be routed. Nothing is sent, and nothing counts against a quota."""

import time
from typing import Any

from ..core.attempts import DeliveryRef
from ..core.errors import Forbidden, InvalidRequest
from ..core.plan import DeliveryTarget, Plan, RecipientPlan
from ..core.request import parse_request
from ..core.views import format_timestamp
from ..routing.holds import find_hold
from ..routing.policy import Policy
from .admin import parse_rules
from .channel_health import HealthTracker
from .planning import PlanningService


async def build_route_explanation(
    planning: PlanningService, health: HealthTracker, fields: dict[str, Any], rules: object = None
) -> dict[str, Any]:
    """Return the API's JSON for the route of a request with `fields`, under the unsaved `rules` if given.

    `fields` needs `agent_id`, but no key or payload. Raises `InvalidRequest` if `fields` or `rules` is malformed.
    """
    request = parse_request({"envelope_id": "explain", "payload": {}} | fields)
    draft_rules = None if rules is None else parse_rules(planning.live_config.config, rules)
    try:
        plan = await planning.draft_plan(request, draft_rules)
    except (Forbidden, InvalidRequest) as error:
        refusal = {"refusal": str(error), "reason": str(error), "notes": [], "steps": []}
        return {"channel": None, "priority": None, "send_at": None, **refusal}
    policy = planning.live_config.policy
    first_target = plan.steps[plan.approval_step_count].recipients[0].targets[0]
    return {
        "refusal": None,
        "channel": first_target.channel or None,
        "reason": first_target.error or first_target.reason,
        "priority": plan.envelope.priority,
        "send_at": plan.send_at and format_timestamp(plan.send_at),
        "notes": plan.notes,
        "steps": [
            {
                "name": step.name,
                "waits_for": step.expect.type if step.expect else None,
                "copies": [_describe_recipient(policy, health, plan, recipient) for recipient in step.recipients],
            }
            for step in plan.steps
        ],
    }


def _describe_recipient(policy: Policy, health: HealthTracker, plan: Plan, recipient: RecipientPlan) -> dict[str, Any]:
    def describe_target(target: DeliveryTarget) -> dict[str, Any]:
        channel_health, ref = health.get_health(target.channel), DeliveryRef(
            "", plan.envelope, target.channel, target.to
        )
        hold = find_hold(policy, ref, max(plan.send_at or 0, time.time()))
        return {
            "channel": target.channel or None,
            "person": recipient.person or target.user,
            "reason": target.reason,
            "problem": target.error,
            "after": target.start_after_seconds,
            "digest": target.digest_window_seconds,
            "held": hold.reason if hold else None,
            "score": round(channel_health.score, 3),
            "breaker_open": channel_health.is_open,
        }

    primary, *fallbacks = map(describe_target, recipient.targets)
    return primary | {"fallbacks": fallbacks}
