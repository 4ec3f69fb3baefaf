"""The `agent` channel, which delivers a message as an event in a thread of another configured agent."""

from ...core.channel_settings import DAY_RETRY_DELAYS_SECONDS, ChannelSettings
from ...core.delivery import Delivery, Kind, Outcome
from ...core.fields import Duration, suggest_name
from ...core.serialization import to_builtins
from ...core.validation import HOUR_SECONDS
from ..base import Channel


class AgentSettings(ChannelSettings):
    """The common settings, with defaults for a destination that deduplicates by delivery ID."""

    retry: list[Duration] = DAY_RETRY_DELAYS_SECONDS
    dedup_window: Duration = 72 * HOUR_SECONDS


class AgentChannel(Channel[AgentSettings]):
    """Sends to the agent that `to` names."""

    Settings = AgentSettings
    for_people = False
    carries_links = False

    async def send(self, delivery: Delivery) -> Outcome:
        """Publish `delivery` as a `message` event. Refuses an unknown agent or an oversized event."""
        agents, envelope = self.services.config.agents, delivery.envelope
        name = next(iter(delivery.to or self.settings.to), "")
        if name not in agents:
            return Outcome(Kind.REFUSED, "no_agent", f"to: there is no agent {name!r}; {suggest_name(name, agents)}")
        reach = {**to_builtins(envelope), "reply_url": delivery.reply_url, "compensates": delivery.compensates}
        del reach["traceparent"]
        # The default is predictable, so that the receiving agent knows which thread to poll.
        thread_id = envelope.thread_id or f"agent:{envelope.agent_id}"
        data = {"reach": reach, "payload": delivery.payload}
        return await self.services.publish_message(name, thread_id, delivery.id, data)
