"""The I/O around routing: it loads the policy, asks the router and presence, and counts quotas."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..core.config.rules import Rule
from ..core.errors import Forbidden, RateLimited
from ..core.plan import Plan
from ..core.request import Request
from ..routing.agent_limits import AgentLimits
from ..routing.planner import Planner
from ..stores.redis.connection import RedisConnection
from ..stores.redis.presence import Presence
from .live_config import LiveConfig
from .quotas import AgentQuotas


@dataclass
class PlanningService:
    """Every method raises `Forbidden` or `InvalidRequest` if the request is not allowed."""

    live_config: LiveConfig
    quotas: AgentQuotas
    redis: RedisConnection

    async def plan_request(
        self,
        request: Request,
        accepted_at: float | None = None,
        draft_plan: Callable[[Request], Awaitable[Plan]] | None = None,
    ) -> Plan:
        """Count `request` at `accepted_at`, once for each key, and return its plan. `draft_plan` may cache plans."""
        limits, at = AgentLimits(self.live_config.config, request), accepted_at or time.time()
        try:
            await self.quotas.consume_quota(limits, at)
        except RateLimited as error:
            raise Forbidden(str(error)) from None
        plan = await (draft_plan or self.draft_plan)(request)
        await self.quotas.suppress_repeated_content(limits, at)
        return plan

    async def draft_plan(self, request: Request, rules: list[Rule] | None = None) -> Plan:
        """Return the plan of `request`, under `rules` if given, without counting it against its agent."""
        return (await self.create_planner(request, rules)).build_plan()

    async def create_planner(self, request: Request, rules: list[Rule] | None = None) -> Planner:
        """Return a planner for `request`, with the presence and the router's response that its route depends on."""
        policy = await self.live_config.load_policy()
        planner = Planner(policy, request, rules)
        if not (selector := planner.selector).is_static:
            for channel, user in selector.list_presence_checks():
                address = person.addresses.get(channel, user) if (person := policy.people.get(user)) else user
                if await Presence(self.redis).is_online(address, request.agent_id):
                    selector.online_users.add((channel, user))
            if (router := self.live_config.router) and selector.needs_router():
                selector.accept_router_response(await router.request_route(selector.request, self.live_config.http))
        return planner

    async def validate_request(self, request: Request) -> None:
        """Reject at the gateway what a worker could only drop or leave dead. Also raises `RateLimited`."""
        Planner(await self.live_config.load_policy(), request).validate_plan()
        await self.quotas.consume_quota(AgentLimits(self.live_config.config, request), time.time())
