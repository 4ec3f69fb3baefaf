"""Pushes a thread's events to its agent: as signed webhooks, or into a Dify conversation."""

import time
from dataclasses import dataclass

from ...channels.classify import classify
from ...channels.transport import TransportFault
from ...core.channel_settings import get_secret_values
from ...core.config.models import AgentConfig
from ...core.delivery import Kind, Outcome
from ...core.observability.logs import log_event
from ...core.observability.metrics import PUSHES
from ...core.observability.tracing import build_trace_headers, start_span
from ...core.serialization import encode_json
from ...core.signing import build_signed_headers
from ...core.threads import EventRecord, PushInput, PushResult
from ...services.live_config import LiveConfig
from ...stores.redis.connection import RedisConnection
from ...stores.temporal.threads import ThreadStore
from .dify_push import find_conversation, push_to_dify

HTTP_TIMEOUT_SECONDS = 15.0
# No push starts later than this, so that the activity ends well within its own timeout.
MAX_RUN_SECONDS = 5.0


@dataclass
class EventPusher:
    """Pushes events one at a time, in order."""

    live_config: LiveConfig
    threads: ThreadStore
    redis: RedisConnection

    async def push_events(self, push_input: PushInput) -> PushResult:
        """Push the events of `push_input` until one fails or `MAX_RUN_SECONDS` have passed."""
        config, started_at = self.live_config.config, time.monotonic()
        agent = config.agents.get(push_input.agent_id, AgentConfig())
        result = PushResult(push_input.after, retry_delays_seconds=config.threads.push_retry)
        for record in await self.threads.load_records(push_input.event_slice, push_input.after):
            key, cursor = record.event.envelope_id, int(record.event.cursor)
            with start_span("push", record.traceparent, key=key, type=record.event.type):
                outcome = await self._push_event(agent, record)
            if outcome:
                PUSHES.add(outcome=outcome.kind.value)
                log_event("push", agent=push_input.agent_id, key=key, outcome=outcome.kind, code=outcome.code)
            # A forbidden URL stays forbidden, whereas any response from the agent's server can change.
            if not outcome or (outcome.kind is Kind.REFUSED and not outcome.code.startswith("http_")):
                result.last_unpushed_cursor = cursor
            elif outcome.kind is not Kind.SENT:
                result.failed_cursor, result.retry_after = cursor, outcome.retry_after
                break
            result.cursor = cursor
            if time.monotonic() - started_at > MAX_RUN_SECONDS:
                break
        return result

    async def _push_event(self, agent: AgentConfig, record: EventRecord) -> Outcome | None:
        """Return the outcome of the push, or None if the event has no destination."""
        http, event = self.live_config.http, record.event
        if agent.dify and not record.callback_url and (conversation := find_conversation(agent.dify, event.thread_id)):
            return await push_to_dify(http, self.redis, conversation, event, HTTP_TIMEOUT_SECONDS)
        url = record.callback_url or agent.callback_url
        if not url or not agent.secrets:
            return None
        body = encode_json(event)
        headers = build_signed_headers(get_secret_values(agent.secrets), event.event_id, body) | build_trace_headers()
        try:
            response = await http.request(
                "POST", url, headers=headers, body=body, timeout=HTTP_TIMEOUT_SECONDS, guarded=url != agent.callback_url
            )
        except TransportFault as error:
            return error.outcome
        return classify(response)
