"""The attempt loop of one delivery: attempt, handle the result, back off, and repeat."""

from dataclasses import replace

from msgspec import structs
from temporalio import workflow
from temporalio.exceptions import FailureError

from ...core import names
from ...core.attempts import (
    AdmitInput,
    Admitted,
    AttemptResult,
    Completed,
    Deferred,
    Diverted,
    LedgerQuery,
    NotStarted,
    SendInput,
    Wait,
    narrow_input,
    parse_result,
)
from ...core.delivery import Kind
from ...core.status import Status
from ...core.validation import HOUR_SECONDS
from ..scheduler import NO_RETRY, add_jitter, get_earliest
from .context import RequestContext
from .delivery_state import DeliveryState
from .delivery_waits import DeliveryOwner, DeliveryWaiter
from .digest_client import send_in_digest
from .provider_calls import query_provider

MAX_HISTORY_LENGTH = 20_000  # far below Temporal's limit of 51,200 events


class DeliveryLoop:
    """One run of `delivery`, which stops when `owner` says so or at the time `give_up_at`. A replay is a new run."""

    def __init__(
        self, context: RequestContext, delivery: DeliveryState, owner: DeliveryOwner, give_up_at: float | None
    ) -> None:
        self._context = context
        self._delivery = delivery
        self._policy = delivery.retry_policy
        self._waiter = DeliveryWaiter(context, delivery, owner, give_up_at)
        self._waiting_since = workflow.time()

    async def run(self) -> None:
        """Leave the delivery `delivered`, `dead` or `unknown`; or `cancelled`, if stopped before anything arrived."""
        delivery, policy, waiter = self._delivery, self._policy, self._waiter
        delivery.status, policy.retry_count, policy.throttle_count = Status.PENDING, 0, 0
        if delivery.target.error:
            return delivery.mark_failed(delivery.target.error)
        await waiter.wait_for_send_permit()
        if delivery.target.digest_window_seconds and not waiter.should_stop():
            return await send_in_digest(self._context, delivery, waiter.owner)
        eager_result, delivery.eager_result = delivery.eager_result, None
        if isinstance(eager_result, Completed | Deferred):
            await self._handle_result(eager_result, self._context.accepted_at, wakeup_count=0)
        while not delivery.is_finished and not waiter.should_stop():
            if workflow.info().get_current_history_length() > MAX_HISTORY_LENGTH and not policy.is_repeat_authorized:
                delivery.mark_failed(f"abandoned: its attempts and waits exceed {MAX_HISTORY_LENGTH:,} history events")
            elif policy.may_attempt_at(delivery.target, workflow.time()):
                started_at, wakeup_count = workflow.time(), waiter.count_wakeups()
                await self._handle_result(await self._execute_attempt(), started_at, wakeup_count)
            elif await self._query_arrival() is None and not self._take_extra_repeat():
                delivery.mark_failed(delivery.detail)
        if not delivery.is_finished:
            await self._finish_after_stop()

    async def _execute_attempt(self) -> AttemptResult:
        delivery, scheduler = self._delivery, self._context.scheduler
        delivery.attempt_id_count += 1
        send_input, timeout_seconds = self._build_send_input(), delivery.activity_timeout_seconds
        try:
            if send_input.local_since:
                delivery.status = Status.SENDING
                raw_result = await scheduler.execute_local_activity(
                    names.SEND, send_input, dict, timeout_seconds, NO_RETRY
                )
                # With any other result the ledger is unavailable, so only a regular activity can record the attempt.
                if isinstance(result := parse_result(raw_result, NotStarted), Completed | Deferred):
                    return result
            raw_result = await scheduler.execute_local_activity(names.ADMIT, narrow_input(send_input, AdmitInput), dict)
            if not isinstance(admission := parse_result(raw_result, Admitted), Admitted):
                return admission
            delivery.status = Status.SENDING
            send_input.admitted, send_input.reserved = True, admission.reserved
            return parse_result(
                await scheduler.execute_activity(names.SEND, send_input, dict, timeout_seconds), NotStarted
            )
        except FailureError:
            send_input.admitted = True
            return await self._look_up_ledger(send_input)

    def _build_send_input(self) -> SendInput:
        delivery, policy = self._delivery, self._policy
        message = delivery.build_message()
        message.attempt_id = f"{workflow.info().run_id}/{delivery.attempt_id_count}"
        message.last_outcome = message.last_outcome and replace(message.last_outcome, response=None, detail="")
        return SendInput(
            **structs.asdict(message),
            attempt=delivery.attempt_count + 1,
            recall=delivery.content.recall,
            waiting_since=self._waiting_since,
            is_retry=policy.retry_count > 0,
            has_fallback=delivery.may_fall_back,
            fallback_channels=delivery.fallback_channels,
            may_repeat=policy.is_repeat_authorized or delivery.target.dedup_window_seconds > 0,
            not_after=get_earliest(self._context.expires_at, policy.get_repeat_deadline(delivery.target)),
            local_since=self._context.accepted_at if delivery.may_send_locally and not delivery.attempt_count else None,
        )

    async def _look_up_ledger(self, send_input: SendInput) -> AttemptResult:
        query = narrow_input(send_input, LedgerQuery)
        raw_result = await self._context.scheduler.execute_local_activity(names.LOOK_UP_LEDGER, query, dict)
        return parse_result(raw_result, NotStarted)

    async def _handle_result(self, result: AttemptResult, started_at: float, wakeup_count: int) -> None:
        """Act on `result`. `wakeup_count` is from before the attempt, so that a wake-up during it is not missed."""
        match result:
            case Completed():
                self._record_outcome(result, started_at)
                if result.outcome.kind not in (Kind.SENT, Kind.PART):
                    await self._back_off(result)
            case Deferred(wait):
                await self._waiter.wait_for_admission(wait, wakeup_count)
            case Diverted():
                await self._waiter.leave_wait_queue()
                if self._delivery.may_fall_back:
                    self._delivery.mark_failed("not tried, since its recent attempts failed or were slow")
                else:
                    await self._waiter.wait_for_admission(Wait(), wakeup_count)
            case NotStarted():
                await self._waiter.wait_for_admission(Wait(), wakeup_count)

    def _record_outcome(self, result: Completed, started_at: float) -> None:
        delivery, policy, outcome = self._delivery, self._policy, result.outcome
        delivery.attempt_count += 1
        delivery.is_in_wait_queue = policy.is_repeat_authorized = False
        self._waiter.wait_count = 0
        outcome.progress = outcome.progress or (delivery.last_outcome.progress if delivery.last_outcome else {})
        delivery.last_outcome, delivery.detail = outcome, outcome.detail or outcome.code
        duration_ms = round(result.duration_seconds * 1000, 1)
        attributes = {"attempt": delivery.attempt_count, "code": outcome.code or None, "duration_ms": duration_ms}
        delivery.add_timeline_entry(
            Status.SENDING, at=max(started_at, self._waiting_since), attempt=delivery.attempt_count
        )
        if outcome.kind in (Kind.SENT, Kind.PART):
            policy.outcome_unknown_since, policy.retry_count = None, 0
            if outcome.kind is Kind.SENT:
                delivery.status = Status.DELIVERED
                detail = "already sent, according to the ledger" if result.deduplicated else outcome.detail
                delivery.add_timeline_entry(Status.DELIVERED, detail, None, **attributes)
        else:
            if outcome.kind is Kind.UNKNOWN or result.has_unknown_earlier_attempt:
                policy.outcome_unknown_since = policy.outcome_unknown_since or started_at
            prefix = "may have arrived: " if outcome.kind is Kind.UNKNOWN else ""
            delivery.add_timeline_entry(Status.FAILED, prefix + delivery.detail, None, **attributes)

    async def _back_off(self, result: Completed) -> None:
        """After the failure `result`, wait until the next attempt is due, or finish the delivery if there is none."""
        delivery, policy, outcome = self._delivery, self._policy, result.outcome
        should_fall_back = result.is_channel_unhealthy and delivery.may_fall_back
        backoff = None if should_fall_back else policy.take_backoff(delivery.target, outcome)
        delay_seconds = add_jitter(*backoff) if backoff else None
        will_repeat = delay_seconds is not None and policy.may_attempt_at(
            delivery.target, workflow.time() + delay_seconds
        )
        if delivery.is_outcome_unknown and not will_repeat:
            if has_arrived := await self._query_arrival():
                return
            if has_arrived is None:
                delay_seconds = (
                    (delay_seconds or 0.0) if outcome.kind is not Kind.REFUSED and self._take_extra_repeat() else None
                )
        if delay_seconds is None:
            return delivery.mark_failed(delivery.detail)
        is_outage = result.is_channel_down and not delivery.is_outcome_unknown
        await self._wait_for_retry(delay_seconds, policy.list_skippable_delays(delivery.target) if is_outage else [])
        if outcome.kind is not Kind.THROTTLED:
            self._waiting_since = workflow.time()

    async def _wait_for_retry(self, delay_seconds: float, skipped_delays: list[float]) -> None:
        """Wait `delay_seconds` plus `skipped_delays`. With any of those, the channel's recovery ends the wait."""
        delivery, waiter = self._delivery, self._waiter
        delivery.status = Status.RETRYING
        delay_seconds, wakeup_count = delay_seconds + add_jitter(sum(skipped_delays)), waiter.count_wakeups()
        schedule = f"in {delay_seconds:.3g} s" if delay_seconds < 1000 else f"in {delay_seconds / HOUR_SECONDS:.2g} h"
        delivery.add_timeline_entry(
            Status.RETRYING, f"{schedule}, or when {delivery.target.channel} is back" if skipped_delays else schedule
        )
        await waiter.wait_until(
            lambda: bool(skipped_delays) and waiter.count_wakeups() != wakeup_count, workflow.time() + delay_seconds
        )
        if waiter.count_wakeups() == wakeup_count:
            self._policy.retry_count += len(skipped_delays)

    def _take_extra_repeat(self) -> bool:
        if is_repeated := self._policy.take_extra_repeat():
            self._delivery.add_timeline_entry("note", "a P0 to a person is repeated once")
        return is_repeated

    async def _query_arrival(self) -> bool | None:
        """Ask the provider whether the unknown attempt arrived, and apply the answer. None: it cannot tell."""
        report = await query_provider(self._context, self._delivery)
        if report.arrived:
            self._delivery.mark_delivered(f"the provider confirms it {report.detail}".strip())
        elif report.arrived is False:
            self._policy.outcome_unknown_since, self._policy.is_repeat_authorized = None, True
            self._delivery.add_timeline_entry("note", f"the provider never received it {report.detail}".strip())
        return report.arrived

    async def _finish_after_stop(self) -> None:
        delivery = self._delivery
        await self._waiter.leave_wait_queue()
        if delivery.may_send_locally and not delivery.attempt_count:
            # A signal can void the workflow task in which a local attempt ran, so only the ledger knows of it.
            result = await self._look_up_ledger(self._build_send_input())
            if isinstance(result, Completed) and result.outcome.kind is Kind.SENT:
                return self._record_outcome(result, workflow.time())
            if isinstance(result, Completed) and result.outcome.kind is Kind.UNKNOWN:
                self._policy.outcome_unknown_since = workflow.time()
        if not delivery.is_outcome_unknown:
            delivery.status = Status.CANCELLED
        elif not await self._query_arrival():
            delivery.mark_failed("stopped while the outcome of an attempt was unknown")
