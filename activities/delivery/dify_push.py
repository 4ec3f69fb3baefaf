"""Pushes an event into a Dify conversation, as the next user message.

Dify does not deduplicate, and a duplicate would make the agent act twice. So an event that may have arrived is
never pushed again: it stays in its thread, for polling.
"""

import os
import re
from typing import NamedTuple

from ...channels.classify import classify
from ...channels.transport import HttpClient, TransportFault
from ...core.config.dify import DifyConfig
from ...core.delivery import Kind, Outcome
from ...core.ids import compute_hash
from ...core.serialization import encode_json
from ...core.templates import get_by_path
from ...core.threads import Event
from ...core.validation import DAY_SECONDS
from ...stores.redis.connection import RedisConnection, RedisUnavailable, build_redis_key

_THREAD_ID_PATTERN = re.compile(r"(?:(.+):)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_ERROR_EVENT_PATTERN = re.compile(rb'^data: ?\{"event": ?"error"', re.MULTILINE)
_MARKER_TTL_SECONDS = int(7 * DAY_SECONDS)


class DifyConversation(NamedTuple):
    """One user's conversation with a Dify app."""

    app: DifyConfig
    user: str
    conversation_id: str


def find_conversation(app: DifyConfig, thread_id: str) -> DifyConversation | None:
    """Return the conversation of `app` that `thread_id` names as `CONVERSATION` or `USER:CONVERSATION`, if any."""
    match = _THREAD_ID_PATTERN.fullmatch(thread_id)
    user = match and (match[1] or app.user)
    return DifyConversation(app, user, match[2]) if match and user else None


async def push_to_dify(
    http: HttpClient, redis: RedisConnection, conversation: DifyConversation, event: Event, timeout_seconds: float
) -> Outcome:
    """Post `event` to `conversation` at most once. A `REFUSED` outcome leaves the event for polling."""
    # The marker is written first, so that the next worker knows of a push during which this one dies.
    marker_key = build_redis_key("dify", compute_hash([event.thread_id, event.event_id, event.cursor]))
    try:
        async with redis.use_client() as client:
            # The client repeats a command whose response was lost, and then finds its own nonce.
            nonce = os.urandom(8)
            is_new = await client.set(marker_key, nonce, nx=True, ex=_MARKER_TTL_SECONDS)
            if not is_new and await client.get(marker_key) != nonce:
                return Outcome(Kind.REFUSED, "dify_unknown")
    except RedisUnavailable:
        return Outcome(Kind.RETRY, "redis_down")
    outcome = await _post_message(http, conversation, event, timeout_seconds)
    if outcome.kind is Kind.UNKNOWN:
        return Outcome(Kind.REFUSED, "dify_unknown")
    if outcome.kind is not Kind.SENT:
        await redis.try_command("DEL", marker_key)
    return outcome


async def _post_message(
    http: HttpClient, conversation: DifyConversation, event: Event, timeout_seconds: float
) -> Outcome:
    app = conversation.app
    message = {
        "inputs": app.inputs,
        "query": f"[Agent-Reach event] {encode_json(event).decode()}",
        "user": conversation.user,
        "conversation_id": conversation.conversation_id,
        "response_mode": "streaming",  # agent apps support no other mode
    }
    url, headers = f"{app.url.rstrip('/')}/chat-messages", {"Authorization": f"Bearer {app.key.get_secret_value()}"}
    try:
        response = await http.request("POST", url, headers=headers, json=message, timeout=timeout_seconds)
    except TransportFault as error:
        return error.outcome
    if response.status == 404 or get_by_path(response.json(), "code") == "conversation_completed":
        return Outcome(Kind.REFUSED, "dify_no_conversation")
    return Outcome(Kind.UNKNOWN) if _ERROR_EVENT_PATTERN.search(response.body) else classify(response)
