"""Plans the items of a batch. Items that differ only in fields which routing does not read share one plan."""

from operator import attrgetter

from msgspec.structs import replace

from ..core.plan import Plan, RecipientPlan, StepPlan
from ..core.request import Request
from ..core.templates import get_by_path
from .planning import PlanningService

# These affect the route of a single message only through a rule or the router.
_ITEM_FIELDS = ("envelope_id", "task_id", "payload")
_get_routing_fields = attrgetter(*(name for name in Request.__fields__ if name not in (*_ITEM_FIELDS, "to")))


class PlanCache:
    """For one chunk, and for requests without steps. A shared plan has the envelope of the first request."""

    def __init__(self, planning: PlanningService) -> None:
        self._planning = planning
        self._policy = policy = planning.live_config.policy
        paths = {path for rule in policy.rules for path in rule.match}
        self._matched_paths = [path for path in paths if path.partition(".")[0] in _ITEM_FIELDS]
        self._rules_match_to = "to" in paths
        self._known_addresses = {
            address.casefold() for person in policy.people.values() for address in person.addresses.values()
        }
        self._plans: dict[str, Plan] = {}

    async def draft_plan(self, request: Request) -> Plan:
        """Return what `PlanningService.draft_plan` would for `request`, from the cache if possible."""
        if self._planning.live_config.policy is not self._policy:
            return await self._planning.draft_plan(request)
        is_address_irrelevant = self._is_address_irrelevant(request)
        matched_values = [get_by_path(request.__dict__, path) for path in self._matched_paths]
        cache_key = repr((_get_routing_fields(request), is_address_irrelevant or request.to, matched_values))
        if plan := self._plans.get(cache_key):
            return _replace_address(plan, request.to) if is_address_irrelevant else plan
        planner = await self._planning.create_planner(request)
        plan = planner.build_plan()
        keeps_address = (target := plan.single_target) and target.to == request.to
        if planner.selector.depends_only_on_rules and (keeps_address or not is_address_irrelevant):
            self._plans[cache_key] = plan
        return plan

    def _is_address_irrelevant(self, request: Request) -> bool:
        """Return whether `request` has one address that no rule, allow-list or person's preference can refer to."""
        if len(request.to) != 1 or self._rules_match_to or request.to[0].strip().casefold() in self._known_addresses:
            return False
        agent = self._policy.config.agents.get(request.agent_id)
        return agent is not None and agent.recipients is None


def _replace_address(plan: Plan, to: list[str]) -> Plan:
    [recipient] = plan.steps[0].recipients
    target = replace(recipient.targets[0], to=to)
    return replace(plan, steps=[StepPlan([RecipientPlan(recipient.delivery_id_part, [target])])])
