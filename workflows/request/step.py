"""One step: it sends a copy to each recipient, and waits for the response. A plain request is a single step."""

import asyncio
from dataclasses import replace
from typing import Any

from msgspec import structs
from temporalio import workflow

from ...core.attempts import PromptSpec
from ...core.plan import RecipientPlan
from ...core.status import Status
from ...core.threads import EventRecord
from ...core.views import StepView
from ..scheduler import get_earliest, is_past_deadline
from .context import RequestContext
from .delivery_state import DeliveryState, PriorAttempt, build_content
from .fallback_chain import FallbackChain, FallbackOptions
from .interventions import InterventionManager
from .pending_response import PendingResponse
from .provider_calls import poll_for_verdict, update_prompt

MAX_REMINDERS = 20


class StepRun:
    """One run of `plan.steps[index]`, after `replay_count` earlier runs. It is the `ChainOwner` of its chains."""

    def __init__(
        self,
        context: RequestContext,
        interventions: InterventionManager,
        index: int,
        step_results: dict[str, Any] | None,
        replay_count: int,
    ) -> None:
        self._context = context
        self._interventions = interventions
        self._delivery_id_suffix = f"/again{replay_count}" if replay_count else ""
        self._tasks: list[asyncio.Task[None]] = []
        self._is_last = index + 1 == len(context.plan.steps)
        self.is_approval_step = index < context.plan.approval_step_count
        self.number = context.plan.get_step_number(index)
        self.plan = plan = context.plan.steps[index]
        due_at = 0 if self.is_approval_step else context.plan.send_at or 0
        self._started_at = max(context.accepted_at, due_at) if index == replay_count == 0 else workflow.time()
        self.content = build_content(context, self.number, plan.payload_path, step_results)
        self.chains: list[FallbackChain] = []
        self._reminders: list[FallbackChain] = []
        self.response = PendingResponse(context, plan.expect, self.number, plan.payload_path) if plan.expect else None
        self.outcome: Status | None = None
        self.was_rejected = False  # by a callback that it did not wait for
        self.compensation_status: str | None = None  # compensating, compensated or not_undone

    def start_deliveries(self, prior_attempt: PriorAttempt | None) -> None:
        """Start a chain for each recipient who is asked at once. The first delivery adopts `prior_attempt`."""
        for recipient in self.plan.recipients:
            if recipient.ask_after_seconds is None:
                self._start_chain(recipient)
        if prior_attempt:
            self.deliveries[0].adopt_attempt(prior_attempt)

    async def wait_for_response(self) -> None:
        """If the step requires a response, wait until it comes or times out, with reminders and escalation tiers."""
        if not self.response or self.response.spec.optional:
            return
        context, response = self._context, self.response
        await context.scheduler.wait_until(
            lambda: response.is_closed() or self._find_delivered() or all(task.done() for task in self._tasks)
        )
        if response.is_closed() or not (delivery := self._find_delivered()):
            return
        spec, asked_at = response.spec, workflow.time()
        response.deadline = deadline = asked_at + spec.timeout_seconds
        delivery.add_timeline_entry(Status.WAITING, f"for the {spec.type}, up to {spec.timeout_seconds:g} s")
        self._tasks.append(asyncio.create_task(self._release_channels_when_sent()))
        if (interval_seconds := delivery.target.poll_interval_seconds) and spec.type == "callback":
            self._tasks.append(asyncio.create_task(poll_for_verdict(context, delivery, response, interval_seconds)))
        for offset_seconds, recipient in self._schedule_follow_ups(response):
            await context.wait_until(response.is_closed, get_earliest(asked_at + offset_seconds, deadline))
            if response.is_closed() or is_past_deadline(deadline):
                break
            if recipient:
                self._start_chain(recipient)
            else:
                self._send_reminders(response, "reminder")
        if not await context.wait_until(response.is_closed, deadline):
            # A decision that was stored in time, while no worker ran, takes precedence over the timeout.
            await context.scheduler.wait_until(lambda: not context.signals.pending)
            response.settle(Status.EXPIRED, f"no {spec.type} within {spec.timeout_seconds:g} s")

    async def finish(self) -> None:
        """Wait until every chain has ended, set `outcome`, and show it in place of the buttons of each prompt."""
        await asyncio.gather(*self._tasks)
        self.outcome = self._determine_outcome()
        response, cause = self.response, self._context.stop_cause
        if response and (response.outcome or not response.spec.optional):
            status = cause.status if cause and not response.outcome else self.outcome
            text = status.capitalize() + (f" by {response.decision.by}" if response.decision else "")
            for delivery in self.deliveries:
                await update_prompt(self._context, delivery, text)

    def handle_callback(self, record: EventRecord) -> None:
        """Pass `record` to the pending response, provided that the message can have reached that channel."""
        outgoing = [item for item in self.deliveries if item.may_have_arrived or item.status is Status.SENDING]
        if self.response and any(delivery.target.channel == record.event.channel for delivery in outgoing):
            self.response.handle_callback(record)

    def reissue_links(self) -> None:
        """Send an open question again to those who have not voted, with links from the current link key."""
        response = self.response
        if response and response.deadline and not response.is_closed() and response.spec.type != "callback":
            self._send_reminders(response, "a fresh link")

    def should_stop_chain(self, chain: FallbackChain) -> bool:
        """Return whether the request is stopping, or a response has made `chain` unnecessary."""
        return self._context.stop_cause is not None or self._is_answered(chain)

    def is_acknowledged(self) -> bool:
        """Return whether the step's response is settled."""
        return self.response is not None and self.response.outcome is not None

    def needs_operator(self, chain: FallbackChain, delivery: DeliveryState) -> bool:
        """Return whether an operator must decide about the dead or unknown `delivery` before `chain` can end."""
        cause, plan = self._context.stop_cause, self._context.plan
        if chain.options.is_reminder or self._is_answered(chain) or (cause and cause.by_operator):
            return False
        if self.is_approval_step:
            return cause is None
        is_abandoned = cause is not None or not plan.escalate_failure
        if delivery.status is not Status.UNKNOWN:
            return not is_abandoned
        if not plan.saga:
            return plan.escalate_failure
        uses_own_result = self.number in self.plan.compensation_referenced_steps
        can_compensate_safely = delivery.target.safe_compensation and self.plan.compensation and not uses_own_result
        return not (is_abandoned and can_compensate_safely)

    @property
    def has_succeeded(self) -> bool:
        """Whether the step has ended, and the plan may continue."""
        return self.outcome in (Status.DELIVERED, Status.ANSWERED, Status.APPROVED)

    @property
    def deliveries(self) -> list[DeliveryState]:
        """The deliveries of every chain, followed by those of the reminders."""
        return [delivery for chain in (*self.chains, *self._reminders) for delivery in chain.deliveries]

    @property
    def status(self) -> Status:
        """The status while the step runs. `InterventionManager` reports dead, unknown and stuck."""
        statuses = {chain.status for chain in self.chains}
        for status in (Status.RETRYING, Status.SENDING, Status.PENDING, Status.HELD):
            if status in statuses:
                return status
        if Status.DELIVERED not in statuses or not self.response or self.response.outcome:
            return Status.SENDING
        return Status.DELIVERED if self.response.spec.optional and self._is_last else Status.WAITING

    def build_view(self) -> StepView:
        """Return the step as callers see it."""
        outcome = Status.REJECTED if self.was_rejected else self.outcome
        view = StepView(self.compensation_status or outcome or self.status, self.plan.name)
        if (delivery := self._find_delivered()) and delivery.last_outcome:
            view.response, view.receipt = delivery.last_outcome.response, delivery.last_outcome.receipt
        if self.response:
            view.answer, view.question = self.response.answer, self.response.build_view()
            view.question.open &= self.outcome is None
        return view

    def _find_delivered(self) -> DeliveryState | None:
        return next((chain.successful_delivery for chain in self.chains if chain.successful_delivery), None)

    def _is_answered(self, chain: FallbackChain) -> bool:
        # The other copies of a fan-out must still be sent after one of them has been answered.
        is_fan_out = len(self.plan.recipients) > 1 and not chain.plan.person and not chain.options.is_reminder
        response = self.response
        return bool(response and not is_fan_out and (response.outcome or response.has_voted(chain.plan.person)))

    def _determine_outcome(self) -> Status:
        if self.response and self.response.outcome:
            if (
                self.response.outcome is not Status.EXPIRED
                and len(self.chains) == 1
                and not self.chains[0].successful_delivery
            ):
                self.chains[0].deliveries[-1].mark_delivered("its answer shows that it arrived")
            return self.response.outcome
        statuses = {chain.status for chain in self.chains}
        if statuses == {Status.DELIVERED} and (not self.response or self.response.spec.optional):
            return Status.DELIVERED
        return next((status for status in (Status.UNKNOWN, Status.DEAD) if status in statuses), Status.CANCELLED)

    def _start_chain(self, recipient: RecipientPlan, is_reminder: bool = False) -> None:
        plan, response, content = self._context.plan, self.response, self.content
        if response and response.spec.type != "callback":
            prompt = PromptSpec(response.spec.type, response.round, recipient.person, response.spec.choices)
            content = replace(content, prompt=prompt)
            if recipient.person and recipient.person not in response.approvers:
                response.approvers.append(recipient.person)
        is_only_delivery = len(plan.steps) == len(self.plan.recipients) == 1
        options = FallbackOptions(
            timer_started_at=self._started_at if recipient.ask_after_seconds is None else workflow.time(),
            # A local activity can run twice, so nothing else may depend on its outcome.
            may_send_locally=plan.is_static and is_only_delivery and not (plan.saga or response),
            is_reminder=is_reminder,
        )
        recipient = structs.replace(recipient, delivery_id_part=recipient.delivery_id_part + self._delivery_id_suffix)
        chain = FallbackChain(self._context, self._interventions, self, recipient, content, options)
        (self._reminders if is_reminder else self.chains).append(chain)
        self._tasks.append(asyncio.create_task(self._run_chain(chain)))

    async def _run_chain(self, chain: FallbackChain) -> None:
        await chain.run()
        if self.response and self.status is Status.WAITING:
            self._context.publish_status()  # the wait for the response began earlier, with the first copy
        channel = chain.plan.targets[0].channel
        open_channels = {other.plan.targets[0].channel for other in self.chains if not other.has_ended}
        if open_channels and channel not in open_channels and len(self._context.plan.steps) == 1:
            await self._context.thread.release_channel(channel)

    def _schedule_follow_ups(self, response: PendingResponse) -> list[tuple[float, RecipientPlan | None]]:
        """Return, in order, the offsets in seconds at which to ask a further approver, or with None to remind."""
        schedule: list[tuple[float, RecipientPlan | None]] = [
            (plan.ask_after_seconds, plan) for plan in self.plan.recipients if plan.ask_after_seconds is not None
        ]
        if interval_seconds := response.spec.reminder_interval_seconds:
            schedule += [(interval_seconds * number, None) for number in range(1, MAX_REMINDERS + 1)]
        return sorted(schedule, key=lambda item: (item[0], item[1] is not None))

    def _send_reminders(self, response: PendingResponse, reason: str) -> None:
        for chain in self.chains:
            if chain.successful_delivery and not response.has_voted(chain.plan.person):
                part = f"{chain.plan.delivery_id_part}/reminder{len(self._reminders)}"
                target = structs.replace(chain.successful_delivery.target, reason=reason)
                self._start_chain(RecipientPlan(part, [target], chain.plan.person), is_reminder=True)

    async def _release_channels_when_sent(self) -> None:
        """Unblock the thread during the wait for a response. A message that awaits approval keeps its position."""
        context, plan = self._context, self._context.plan
        await context.scheduler.wait_until(
            lambda: all(chain.successful_delivery or chain.has_ended for chain in self.chains)
        )
        if not self.is_approval_step:
            return await context.thread.release_channel()
        later_channels = (step.get_primary_channels() for step in plan.steps[plan.approval_step_count :])
        for channel in sorted(self.plan.get_primary_channels().difference(*later_channels)):
            await context.thread.release_channel(channel)
