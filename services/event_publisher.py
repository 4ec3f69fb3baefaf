"""Writes updates and events to threads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from temporalio.client import Client

from ..core.config.models import AgentConfig
from ..core.threads import Event, EventRecord, ThreadUpdate
from ..stores.temporal.thread_backlog import enforce_backlog_limit
from ..stores.temporal.threads import ThreadStore


@dataclass
class EventPublisher:
    """The channels' `EventSink`. Every method returns once the update is stored, or raises `Unavailable`."""

    client: Client
    threads: ThreadStore
    get_agents: Callable[[], Mapping[str, AgentConfig]]

    async def update_thread(self, update: ThreadUpdate) -> None:
        """Store `update`, with its events marked for pushing if the agent has a push destination."""
        agent = self.get_agents().get(update.agent_id)
        for record in update.records:
            record.push = bool(agent and (agent.callback_url or agent.dify))
        await self.threads.signal_thread(update)

    async def ingest_events(self, update: ThreadUpdate) -> None:
        """Store an `update` from outside the thread, under the backlog limit: those can outpace the workers."""
        async with enforce_backlog_limit(self.client, update):
            await self.update_thread(update)

    async def publish_event(self, agent_id: str, thread_id: str, event_id: str, type: str, data: Any) -> None:
        """Store an event of `type` with `data` in an agent's thread, once for each `event_id`."""
        record = EventRecord(Event(event_id, type, thread_id, data=data))
        await self.ingest_events(ThreadUpdate(agent_id, thread_id, records=[record]))
