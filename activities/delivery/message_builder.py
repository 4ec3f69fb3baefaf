"""Builds the `Delivery` that a channel sends. Links are created here, so that they appear in no history."""

from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache
from temporalio.client import Client

from ...channels.base import Channel
from ...core import names
from ...core.attempts import MessageSpec, PromptSpec
from ...core.delivery import Delivery, Prompt
from ...core.observability.tracing import build_trace_headers
from ...core.security.tokens import LinkClaims, ReplyClaims
from ...core.step_references import QUERY_WORKFLOW_MARKER, REFERENCES_TOO_LARGE, resolve_references
from ...core.templates import TemplateError, get_by_path
from ...routing.targets import find_link_address
from ...services.live_config import LiveConfig
from ...services.request_queries import RequestQueries
from ...stores.temporal.calls import guard_temporal_call
from ...stores.temporal.workarounds import query_with_retry


class NotSendable(ValueError):
    """The message cannot be built, and a retry would not change that."""


@dataclass
class MessageBuilder:
    """Builds deliveries, and reads from Temporal whatever was too large for an activity's input."""

    live_config: LiveConfig
    client: Client
    queries: RequestQueries
    _large_requests: TTLCache[str, dict[str, Any]] = field(default_factory=lambda: TTLCache(maxsize=8, ttl=60))

    async def build_delivery(self, message: MessageSpec, channel: Channel[Any]) -> Delivery:
        """Return the delivery of `message` on `channel`, with its payload, reply URL and prompt.

        Raises `NotSendable` or `TemplateError` if it can never be built, and `ReachError` if Temporal fails.
        """
        live_config, envelope = self.live_config, message.envelope
        claims = ReplyClaims(envelope.agent_id, envelope.envelope_id, envelope.thread_id, channel.name, message.step)
        delivery = Delivery(
            message.delivery_id,
            envelope,
            await self._load_payload(message),
            message.to,
            message.trusted_to,
            reply_url=f"{live_config.config.public_url}/v1/replies/{live_config.tokens.encode(claims)}",
            compensates=message.compensates,
            trace_headers=build_trace_headers(),
            progress=message.last_outcome.progress if message.last_outcome else {},
        )
        if message.prompt:
            self._add_prompt(delivery, message.prompt, channel)
        return delivery

    async def _load_payload(self, message: MessageSpec) -> Any:
        payload, step_results, key = message.payload, message.step_results, message.envelope.envelope_id
        if payload is None:
            if (request := self._large_requests.get(key)) is None:
                request = self._large_requests[key] = await self.queries.get_stored_request(key)
            payload = get_by_path(request, message.payload_path)
        if step_results == QUERY_WORKFLOW_MARKER:
            async with guard_temporal_call("request"):
                handle = self.client.get_workflow_handle(key)
                if (
                    step_results := await query_with_retry(handle, names.STEP_RESULTS_QUERY, message.payload_path)
                ) is None:
                    raise TemplateError(REFERENCES_TOO_LARGE)
        return resolve_references(payload, step_results) if step_results else payload

    def _add_prompt(self, delivery: Delivery, spec: PromptSpec, channel: Channel[Any]) -> None:
        live_config = self.live_config
        if spec.person:
            # Looked up again, because the input comes from Temporal, whose users are not trusted with links.
            if not (address := find_link_address(live_config.policy, spec.person, channel.name)):
                raise NotSendable(f"{spec.person} has no private address on {channel.name}")
            delivery.to, delivery.trusted_to = [address], True
        elif not channel.carries_links:
            return
        token = live_config.tokens.encode(LinkClaims(delivery.envelope.envelope_id, spec.person or "", spec.round))
        delivery.prompt = Prompt(spec.type, f"{live_config.config.public_url}/a/{token}", spec.round, spec.choices)
