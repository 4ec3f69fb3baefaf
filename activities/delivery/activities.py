"""The activities that a delivery runs."""

import asyncio
from dataclasses import dataclass

from temporalio import activity

from ...core import names
from ...core.attempts import (
    AdmissionResult,
    AdmitInput,
    Admitted,
    AttemptResult,
    Deferred,
    DeliveryRef,
    LedgerQuery,
    MessageSpec,
    PromptUpdate,
    SendInput,
)
from ...core.delivery import Report
from ...core.observability.logs import log_exception
from ...core.security.redaction import mask_secrets
from ...services.live_config import LiveConfig
from ...stores.redis.limiter import ChannelLimiter
from .admission import AdmissionController
from .channel_call import TIMEOUT_GRACE_SECONDS, sanitize_response
from .message_builder import MessageBuilder
from .recovery import INTERRUPTED, AttemptRecovery
from .sender import Sender


@dataclass
class DeliveryActivities:
    """The activities around `send`, which makes one attempt."""

    live_config: LiveConfig
    admission: AdmissionController
    sender: Sender
    recovery: AttemptRecovery
    builder: MessageBuilder
    limiter: ChannelLimiter

    @activity.defn(name=names.ADMIT)
    async def admit_attempt(self, admit_input: AdmitInput) -> AdmissionResult:
        """Admit and reserve an attempt. It runs locally before a regular `send`, so a wait costs the server nothing."""
        return await self.sender.reserve_attempt(admit_input)

    @activity.defn(name=names.SEND)
    async def send_message(self, send_input: SendInput) -> AttemptResult:
        """Make the attempt that `send_input` describes."""
        return await self.sender.send_message(send_input)

    @activity.defn(name=names.LOOK_UP_LEDGER)
    async def look_up_ledger(self, query: LedgerQuery) -> AttemptResult:
        """Return what became of an attempt whose worker returned no result."""
        return await self.recovery.look_up_attempt(query)

    @activity.defn(name=names.CHECK_HOLD)
    async def check_hold(self, ref: DeliveryRef) -> AdmissionResult:
        """Return `Deferred` if an agent's pause or quiet hours apply to the delivery `ref`, and else `Admitted`."""
        hold = await self.admission.find_hold(ref)
        return Deferred(hold) if hold else Admitted()

    @activity.defn(name=names.LEAVE_WAIT_QUEUE)
    async def leave_wait_queue(self, ref: DeliveryRef) -> bool:
        """Remove the delivery `ref` from its channel's wait queue, and release any permit that it was granted."""
        if channel := self.live_config.channels.get(ref.channel):
            await self.limiter.release_delivery(ref, channel.settings)
        return True

    @activity.defn(name=names.QUERY_PROVIDER)
    async def query_provider(self, message: MessageSpec) -> Report:
        """Ask the provider about the last attempt at `message`. Any failure gives an empty report."""
        try:
            channel = self.live_config.channels[message.channel]
            async with asyncio.timeout(channel.settings.timeout + TIMEOUT_GRACE_SECONDS):
                delivery = await self.builder.build_delivery(message, channel)
                report = await channel.status(delivery, message.last_outcome or INTERRUPTED)
        except Exception:
            log_exception("status_failed", key=message.envelope.envelope_id, channel=message.channel)
            return Report()
        return Report(report.arrived, mask_secrets(report.detail), report.type, sanitize_response(report.data, channel))

    @activity.defn(name=names.UPDATE_PROMPT)
    async def update_prompt(self, update: PromptUpdate) -> bool:
        """Replace the buttons of a delivered prompt with its outcome. The channel's exceptions fail the activity."""
        message = update.message
        channel = self.live_config.channels[message.channel]
        delivery = await self.builder.build_delivery(message, channel)
        await self.limiter.wait_for_token(message, channel.settings)
        await channel.show_outcome(delivery, message.last_outcome or INTERRUPTED, update.text)
        return True
