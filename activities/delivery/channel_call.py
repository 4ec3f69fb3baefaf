"""Calls a channel, and turns whatever happens into an outcome that is safe to store and display."""

import asyncio
from typing import Any

from ...channels.base import Channel
from ...channels.transport import TransportFault
from ...core.delivery import Delivery, Kind, Outcome
from ...core.observability.logs import log_exception
from ...core.security.redaction import mask_secrets, redact_response_secrets
from ...core.serialization import encode_json

TIMEOUT_GRACE_SECONDS = 2.0  # lets a channel report its own timeout, of which it knows more
MAX_RESPONSE_BYTES = 32_000
MAX_DETAIL_LENGTH, MAX_REFERENCE_LENGTH = 500, 1000


async def call_channel(channel: Channel[Any], delivery: Delivery, recall: Outcome | None = None) -> Outcome:
    """Send `delivery` on `channel`, or recall the message whose outcome is `recall`. A failure is an outcome."""
    call = channel.recall(delivery, recall) if recall else channel.send(delivery)
    try:
        if channel.enforces_own_timeout:
            outcome = await call
        else:
            async with asyncio.timeout(channel.settings.timeout + TIMEOUT_GRACE_SECONDS):
                outcome = await call
    except TransportFault as error:
        outcome = error.outcome
    except TimeoutError:
        outcome = Outcome(Kind.UNKNOWN, "timeout", f"no response within {channel.settings.timeout:g} s")
    except Exception as error:
        log_exception("channel_failed", key=delivery.envelope.envelope_id, channel=channel.name)
        outcome = Outcome(Kind.UNKNOWN, "channel_error", f"the channel raised {type(error).__name__}")
    outcome.detail = mask_secrets(outcome.detail)[:MAX_DETAIL_LENGTH]
    outcome.receipt = outcome.receipt and outcome.receipt[:MAX_REFERENCE_LENGTH]
    outcome.references = [reference[:MAX_REFERENCE_LENGTH] for reference in outcome.references]
    outcome.response = sanitize_response(outcome.response, channel)
    if delivery.prompt and not channel.for_people:
        # A receiver can echo the link in any encoding, and the agent that asked can read what is stored here.
        outcome.detail, outcome.response = outcome.code, None
    elif delivery.prompt:
        token = delivery.prompt.link.rpartition("/")[2]
        outcome.detail = mask_secrets(outcome.detail, [token])
        outcome.response = redact_response_secrets(outcome.response, None, [token])
    return outcome


def sanitize_response(response: Any, channel: Channel[Any]) -> Any:
    """Return the `response` of `channel` without secrets, or a note in its place if it is too large to store."""
    response = redact_response_secrets(response, channel.services.config.channels.get(channel.name))
    if response is not None and (size_bytes := len(encode_json(response))) > MAX_RESPONSE_BYTES:
        return {"left_out": f"the response has {size_bytes:,} bytes; up to {MAX_RESPONSE_BYTES:,} are kept"}
    return response
