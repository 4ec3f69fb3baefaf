"""The activity of the control workflow."""

import asyncio
from dataclasses import dataclass

from temporalio import activity

from ..core import names, search_attributes
from ..core.status import Status
from ..services.permit_dispatcher import RequestWaker

_STATUSES_WITH_HOLDS = (Status.HELD, Status.COMPENSATING, Status.STUCK, Status.WAITING)
# Two passes, because the visibility index lags, and another worker may learn of the resume a moment later.
_PASS_DELAYS_SECONDS = (0.1, 2.0)


@dataclass
class ControlActivities:
    """The activity `WAKE_HELD_REQUESTS`."""

    waker: RequestWaker

    @activity.defn(name=names.WAKE_HELD_REQUESTS)
    async def wake_held_requests(self, agent_ids: list[str]) -> None:
        """Make the held requests of the resumed `agent_ids` ask for admission again."""
        for delay_seconds in _PASS_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            for agent_id in agent_ids:
                condition = f"{search_attributes.AGENT} = {search_attributes.quote_search_value(agent_id)}"
                await self.waker.wake_requests(_STATUSES_WITH_HOLDS, condition)
