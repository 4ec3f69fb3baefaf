"""Matches a provider's callback to its request or thread, and stores it there as an event."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

from ..channels.interactions import compute_choice_id
from ..core import names, search_attributes
from ..core.delivery import Callback
from ..core.errors import Conflict, Expired, NotFound
from ..core.ids import compute_hash, derive_receipt_tag
from ..core.observability.logs import log_event
from ..core.observability.metrics import CALLBACKS
from ..core.observability.tracing import get_current_traceparent, start_span
from ..core.security.tokens import DecisionClaims, ReplyClaims
from ..core.status import Action
from ..core.threads import Event, EventRecord, ThreadUpdate, UnmatchedCallback
from ..core.validation import HOUR_SECONDS
from ..stores.redis.connection import RedisConnection, build_redis_key
from ..stores.redis.permit_relay import PermitRelay
from ..stores.temporal.calls import start_workflow_once
from .decisions import DecisionService
from .event_publisher import EventPublisher
from .live_config import LiveConfig
from .request_queries import RequestRecord
from .request_services import RequestServices

REPLY_GRACE_SECONDS = 72 * HOUR_SECONDS  # how long a closed request's links and `reply_url` stay valid


@dataclass
class CallbackService:
    """Every method needs no worker, and returns once the callback is stored, or raises `Unavailable`."""

    live_config: LiveConfig
    requests: RequestServices
    publisher: EventPublisher
    decisions: DecisionService
    redis: RedisConnection

    async def ingest_callback(self, channel: str, callback: Callback) -> None:
        """Store a `callback` from `channel`. If its reference is not indexed yet, a workflow retries the match.

        Raises `NotFound` if its IDs match nothing on `channel`, and `Conflict` if they match several agents.
        """
        if callback.thread_id or callback.envelope_id:
            await self._match_by_id(channel, callback)
        elif not await self.match_by_reference(channel, callback):
            await start_workflow_once(
                self.requests.client,
                names.UNMATCHED_CALLBACK_WORKFLOW,
                UnmatchedCallback(channel, callback),
                id=f"reach:parked:{channel}:{compute_hash(callback.event_id)}",
                task_queue=self.live_config.config.temporal.task_queue,
            )

    async def ingest_reply_url_call(self, claims: ReplyClaims, callback: Callback) -> None:
        """Store a `callback` that was posted to the `reply_url` with `claims`. Raises `Expired`."""
        key, agent_id = claims.envelope_id, claims.agent_id
        record = await self._find_record(key, agent_id)
        record = record or await self.requests.batches.search_for_item(key, agent_id, REPLY_GRACE_SECONDS)
        if not record or (record.closed_at and time.time() > record.closed_at + REPLY_GRACE_SECONDS):
            raise Expired("this reply_url has expired: its request closed more than 72 hours ago")
        # Two requests may get identical responses, which must not be deduplicated.
        callback.event_id = compute_hash([key, claims.step, callback.event_id])
        await self._store_event(claims.channel, callback, agent_id, record, claims.step)

    async def ingest_browser_reply(self, channel: str, agent_id: str, reply: Callback) -> None:
        """Store a `reply` that arrived over a WebSocket of `channel` for a thread of `agent_id`."""
        await self._store_event(channel, reply, agent_id, await self._find_record(reply.envelope_id, agent_id))

    async def match_by_reference(self, channel: str, callback: Callback) -> bool:
        """Store `callback` for the newest request that has its reference on `channel`. Return False if none has."""
        tag = derive_receipt_tag(channel, callback.reference or "")
        page = await self.requests.index.search_requests(f"{search_attributes.RECEIPT} = '{tag}'", 100)
        if not page.requests:
            return False
        key = max(page.requests, key=lambda summary: summary.accepted_at).envelope_id
        if callback.kind == "reply":
            key = await self._pin_reply_target(channel, callback, key)
        record = await self.requests.queries.get_record(key)
        if callback.kind == "click":
            await self._handle_click(channel, callback, record)
        else:
            await self._store_event(channel, callback, record.owner.agent_id, record)
        return True

    async def _find_record(self, key: str | None, agent_id: str | None) -> RequestRecord | None:
        with suppress(NotFound):
            return await self.requests.queries.get_record(key, agent_id) if key else None
        return None

    async def _pin_reply_target(self, channel: str, reply: Callback, newest_key: str) -> str:
        """Return the key that `reply` first matched, so that a redelivery cannot answer a message sent since."""
        redis_key = build_redis_key(compute_hash([channel, reply.event_id]), "reply")
        if await self.redis.try_command("SET", redis_key, newest_key, "NX", "EX", int(REPLY_GRACE_SECONDS)):
            return newest_key
        return (await self.redis.try_command("GET", redis_key) or b"").decode() or newest_key

    async def _match_by_id(self, channel: str, callback: Callback) -> None:
        record, thread_id = await self._find_record(callback.envelope_id, callback.agent_id), callback.thread_id
        is_in_thread = record and thread_id in (None, record.owner.thread_id or callback.envelope_id)
        if record and is_in_thread and await self._was_sent_on_channel(record, channel):
            return await self._store_event(channel, callback, record.owner.agent_id, record)
        if not thread_id:
            raise NotFound(f"there is no request {callback.envelope_id!r} on the channel {channel!r}")
        agent_ids = [callback.agent_id] if callback.agent_id else [*self.live_config.config.agents]
        usages = await asyncio.gather(*(self._has_used_channel(agent_id, thread_id, channel) for agent_id in agent_ids))
        if not (owner_ids := list(compress(agent_ids, usages))):
            raise NotFound(f"the thread {thread_id!r} is unknown on the channel {channel!r}")
        if len(owner_ids) > 1:
            raise Conflict(f"the thread {thread_id!r} is shared by several agents; add agent_id or envelope_id")
        await self._store_event(channel, callback, owner_ids[0], None)

    async def _has_used_channel(self, agent_id: str, thread_id: str, channel: str) -> bool:
        if channel in await self.requests.threads.list_channels(agent_id, thread_id):
            return True
        return await PermitRelay(self.redis).is_channel_in_use(agent_id, thread_id, channel)

    async def _was_sent_on_channel(self, record: RequestRecord, channel: str) -> bool:
        """A channel's secret authorizes callbacks only for the conversations on that channel."""
        if record.channels:
            return channel in record.channels
        if thread_id := record.owner.thread_id:
            return await self._has_used_channel(record.owner.agent_id, thread_id, channel)
        used_channels = await self.requests.threads.list_channels(record.owner.agent_id, record.summary.envelope_id)
        # A callback made during an eager send arrives before any search attribute names the channel.
        return channel in used_channels if used_channels else not record.closed_at

    async def _store_event(
        self, channel: str, callback: Callback, agent_id: str, record: RequestRecord | None, step: int | None = None
    ) -> None:
        key = record.summary.envelope_id if record else callback.envelope_id
        event = Event(
            compute_hash([channel, callback.event_id]),
            callback.kind,
            (record.owner.thread_id or key if record else callback.thread_id) or "",
            key,
            record.summary.task_id if record else None,
            callback.data,
            # The thread gives a reply with no key to any request that waits on its channel, which may have asked
            # another person. So such a reply gets no channel.
            None if callback.kind == "reply" and not key else channel,
            callback.type or None,
            callback.user,
        )
        person = self.live_config.config.find_person_by_account(channel, callback.user)
        event_record = EventRecord(event, record.owner.callback_url if record else None, step=step, person=person)
        with start_span("callback", record.owner.traceparent if record else None, key=key, channel=channel):
            event_record.traceparent = get_current_traceparent() if record else None
            await self.publisher.ingest_events(ThreadUpdate(agent_id, event.thread_id, records=[event_record]))
        CALLBACKS.add(channel=channel)
        log_event("callback", channel=channel, agent=agent_id, key=key, kind=callback.kind)

    async def _handle_click(self, channel: str, click: Callback, record: RequestRecord) -> None:
        """Signal the decision without querying a worker. The workflow counts it only if its person was asked."""
        key = record.summary.envelope_id
        if click.type == Action.ACK:
            await self._store_event(channel, replace(click, kind="receipt"), record.owner.agent_id, record)
        if click.round and not record.closed_at:
            person = self.live_config.config.find_person_by_account(channel, click.user)
            answer = await self._get_clicked_answer(click, key)
            claims = DecisionClaims(key, person or "", click.round, click.type, time.time(), answer=answer)
            await self.decisions.signal_claims(claims, f"a click in {channel}")

    async def _get_clicked_answer(self, click: Callback, key: str) -> str | None:
        data = click.data if isinstance(click.data, dict) else {}
        if "choice" not in data:
            return data.get("text")
        request = await self.requests.queries.get_stored_request(key)
        expects = [message.get("expect", {}) for message in (request, *request.get("steps", []))]
        choices = (choice for expect in expects for choice in expect.get("choices", []))
        return next((choice for choice in choices if compute_choice_id(choice) == data["choice"]), None)
