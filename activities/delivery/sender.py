"""One attempt at one delivery: admit it, claim it in the ledger, call the channel, and record the outcome."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...channels.base import Channel
from ...core.attempts import (
    AdmissionResult,
    AdmitInput,
    Admitted,
    AttemptResult,
    Completed,
    Deferred,
    DeliveryRef,
    LedgerQuery,
    NotStarted,
    SendInput,
    Wait,
    narrow_input,
)
from ...core.batch import KEY_REUSED_DETAIL
from ...core.delivery import Delivery, Kind, Outcome
from ...core.errors import ReachError
from ...core.ids import encode_canonical_json
from ...core.observability.logs import log_event
from ...core.observability.tracing import start_span
from ...core.security.encryption import PayloadCipher
from ...core.templates import TemplateError
from ...services.live_config import LiveConfig
from ...services.request_queries import RequestQueries
from ...stores.redis.connection import RedisUnavailable
from ...stores.redis.ledger import ClaimResult, ClaimStatus, Ledger
from ...stores.redis.limiter import ChannelLimiter
from .admission import AdmissionController
from .attempt_metrics import record_attempt_metrics
from .channel_call import call_channel
from .message_builder import MessageBuilder, NotSendable
from .recovery import INTERRUPTED, AttemptRecovery


def _refuse_removed_channel(ref: DeliveryRef) -> Completed:
    return Completed(Outcome(Kind.REFUSED, "no_channel", f"the channel {ref.channel!r} is no longer configured"))


@dataclass
class Sender:
    """Makes attempts, for a request's own workflow and for a batch."""

    live_config: LiveConfig
    admission: AdmissionController
    builder: MessageBuilder
    limiter: ChannelLimiter
    ledger: Ledger
    recovery: AttemptRecovery
    queries: RequestQueries
    cipher: PayloadCipher

    async def reserve_attempt(self, attempt: AdmitInput) -> AdmissionResult:
        """Admit `attempt`, and record it in the ledger if that is available."""
        if not (channel := self.live_config.channels.get(attempt.channel)):
            return _refuse_removed_channel(attempt)
        if rejection := await self.admission.acquire_permit(attempt, channel):
            return rejection
        with suppress(RedisUnavailable):
            await self.ledger.reserve_attempt(attempt)
            return Admitted(reserved=True)
        return Admitted()

    async def send_message(self, send_input: SendInput) -> AttemptResult:
        """Make the attempt `send_input`, admitting it first unless `reserve_attempt` has, and release its permit."""
        if not (channel := self.live_config.channels.get(send_input.channel)):
            return _refuse_removed_channel(send_input)
        attempt, envelope = narrow_input(send_input, AdmitInput), send_input.envelope
        if not send_input.admitted and (rejection := await self.admission.acquire_permit(attempt, channel)):
            return rejection
        attributes = {"key": envelope.envelope_id, "channel": channel.name, "attempt": send_input.attempt}
        with start_span("compensate" if send_input.compensates else "send", envelope.traceparent, **attributes):
            result = await self._execute_attempt(send_input, channel)
            record_attempt_metrics(send_input, result)
        # An earlier run of a local activity may have left no record. That matters only if this run failed.
        may_have_run_before = send_input.local_since and send_input.may_repeat
        if may_have_run_before and isinstance(result, Completed) and result.outcome.kind is not Kind.SENT:
            query = narrow_input(send_input, LedgerQuery)
            result.has_unknown_earlier_attempt = (
                result.has_unknown_earlier_attempt or await self.recovery.may_have_lost_record(query)
            )
        await self.admission.record_result(attempt, channel, result)
        await self.limiter.release_delivery(send_input, channel.settings)
        return result

    async def send_batch_item(self, send_input: SendInput, channel: Channel[Any], item_ref: str) -> AttemptResult:
        """Make the first attempt at the item `item_ref`. Its batch holds the permit, and records the metrics.

        Call `ledger.flush` before reporting the result. Raises `RedisUnavailable`, with nothing sent.
        """
        attempt = narrow_input(send_input, AdmitInput)
        if rejection := await self.admission.check_admission(attempt):
            return rejection
        result = await self._execute_attempt(send_input, channel, item_ref)
        await self.admission.record_result(attempt, channel, result)
        return result

    async def _execute_attempt(self, send_input: SendInput, channel: Channel[Any], item_ref: str = "") -> AttemptResult:
        try:
            delivery = await self.builder.build_delivery(send_input, channel)
        except (NotSendable, TemplateError) as error:
            return Completed(Outcome(Kind.REFUSED, "not_sendable", str(error)))
        except ReachError:
            return Deferred(Wait(1.0))
        if wait_seconds := await self.limiter.wait_for_token(send_input, channel.settings):
            return Deferred(Wait(wait_seconds))
        if send_input.not_after and time.time() > send_input.not_after:
            return NotStarted()

        claim = await (self.ledger.claim_item(send_input, item_ref) if item_ref else self._claim_attempt(send_input))
        if claim.status is ClaimStatus.VOID:
            return NotStarted()
        if claim.item_ref and await self.queries.has_different_content(send_input.envelope.envelope_id, claim.item_ref):
            return Completed(Outcome(Kind.REFUSED, "key_reused", KEY_REUSED_DETAIL))
        if claim.status in (ClaimStatus.KNOWN, ClaimStatus.UNKNOWN):
            self._log_attempt(send_input, delivery, "deduplicated")
            return Completed(claim.outcome or INTERRUPTED, deduplicated=True)

        started_at, is_repeat = time.monotonic(), claim.status is ClaimStatus.REPEAT
        with self.admission.health.track_in_flight(send_input):
            outcome = await call_channel(channel, delivery, send_input.recall)
        duration_seconds = time.monotonic() - started_at
        if item_ref and outcome.kind is Kind.SENT:
            self.ledger.record_item_sent(send_input, outcome)  # a batch logs its successes once for each chunk
        else:
            with suppress(RedisUnavailable):
                await self.ledger.record_outcome(send_input, outcome, is_repeat)
            self._log_attempt(send_input, delivery, outcome.kind, code=outcome.code, ms=round(duration_seconds * 1000))
        return Completed(outcome, duration_seconds, has_unknown_earlier_attempt=is_repeat)

    async def _claim_attempt(self, send_input: SendInput) -> ClaimResult:
        """Without Redis, void an attempt that depends on the ledger. The workflow's next one does not."""
        try:
            return await self.ledger.claim_attempt(send_input)
        except RedisUnavailable:
            return ClaimResult(ClaimStatus.VOID if send_input.requires_ledger else ClaimStatus.CLAIMED)

    def _log_attempt(self, send_input: SendInput, delivery: Delivery, outcome: str, **attributes: Any) -> None:
        fingerprint = self.cipher.compute_fingerprint(encode_canonical_json(delivery.payload))
        attributes |= {"channel": send_input.channel, "attempt": send_input.attempt, "fingerprint": fingerprint}
        log_event("send", key=send_input.envelope.envelope_id, outcome=outcome, **attributes)
