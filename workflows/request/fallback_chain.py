"""One recipient's copy of a message: it tries each target in turn, and escalates if none succeeds."""

from dataclasses import dataclass
from typing import Protocol

from temporalio import workflow

from ...core import names
from ...core.ids import derive_delivery_id
from ...core.plan import DeliveryTarget, RecipientPlan, RerouteInput
from ...core.security.tokens import DecisionClaims
from ...core.status import Action, Status
from ..scheduler import is_past_deadline
from .context import RequestContext
from .delivery import DeliveryLoop
from .delivery_state import DeliveryState, MessageContent
from .interventions import Intervention, InterventionManager

# After an outage a timed fallback can be overdue. The first target still gets this long.
MIN_FIRST_TARGET_SECONDS = 10.0


class ChainOwner(Protocol):
    """The step or compensation that a chain belongs to."""

    def should_stop_chain(self, chain: "FallbackChain") -> bool:
        """Return whether `chain` must make no further attempt."""

    def needs_operator(self, chain: "FallbackChain", delivery: DeliveryState) -> bool:
        """Return whether an operator must decide about the dead or unknown `delivery` before `chain` can end."""

    def is_acknowledged(self) -> bool:
        """Return whether the message was acknowledged, which cancels the timed fallbacks."""


@dataclass
class FallbackOptions:
    """How a chain runs."""

    timer_started_at: float = 0.0  # timed fallbacks count from this time
    may_send_locally: bool = False  # the first attempt may be a local activity, if the channel deduplicates
    is_reminder: bool = False  # a reminder is never escalated


@dataclass(eq=False)
class FallbackChain:
    """Delivers `content` to one of the targets of `plan`. It is the `DeliveryOwner` of its deliveries."""

    context: RequestContext
    interventions: InterventionManager
    owner: ChainOwner
    plan: RecipientPlan
    content: MessageContent
    options: FallbackOptions

    def __post_init__(self) -> None:
        self._created_at = workflow.time()
        self.intervention: Intervention | None = None  # set while it waits for an operator
        self.deliveries: list[DeliveryState] = []
        self.has_ended = False
        self._add_delivery(0, self.plan.targets[0].reason)

    async def run(self) -> None:
        """Run deliveries until one succeeds and no timed fallback follows, or nothing is left to try."""
        delivery: DeliveryState | None = self.deliveries[0]
        while delivery:
            _, fallback_at = self._find_timed_fallback()
            await DeliveryLoop(self.context, delivery, self, give_up_at=fallback_at).run()
            resolution = self._close_intervention()
            if resolution and delivery.status is not Status.DELIVERED:
                await self._prepare_replay(delivery, resolution)
            elif delivery.status is Status.DEAD and delivery.fallback_channels and not self._is_stopped():
                reason = f"fallback: {delivery.target.channel} failed ({delivery.detail})"
                delivery = self._add_delivery(self._target_index + 1, reason)
            else:
                delivery = await self._wait_for_fallback_or_operator(*self._find_timed_fallback())
        self.has_ended = True

    @property
    def successful_delivery(self) -> DeliveryState | None:
        """The first delivery that succeeded."""
        return next((delivery for delivery in self.deliveries if delivery.status is Status.DELIVERED), None)

    @property
    def status(self) -> Status:
        """`delivered` if any delivery succeeded; otherwise the status of the current or failed one."""
        return Status.DELIVERED if self.successful_delivery else self._get_failed_delivery().status

    def should_stop_delivery(self) -> bool:
        """Return whether the owner has stopped the chain, or an operator has resolved its intervention."""
        return self._is_stopped() or self._get_resolution() is not None

    def report_stuck(self, delivery: DeliveryState) -> None:
        """Open an intervention for `delivery`, unless the chain is a reminder or has already delivered."""
        if not self.options.is_reminder and not self.successful_delivery:
            detail = f"still unsent: {delivery.detail or 'waiting for a send permit'}"
            self._open_intervention(Intervention(Status.STUCK, delivery.target.channel, detail=detail))

    def _is_stopped(self) -> bool:
        return self.owner.should_stop_chain(self)

    def _get_failed_delivery(self) -> DeliveryState:
        """Return the last delivery. An earlier unknown one takes precedence over a dead or cancelled fallback."""
        unknown = [delivery for delivery in self.deliveries if delivery.status is Status.UNKNOWN]
        last = self.deliveries[-1]
        return unknown[-1] if unknown and last.status in (Status.DEAD, Status.CANCELLED) else last

    def _add_delivery(self, target_index: int, reason: str) -> DeliveryState:
        self._target_index, envelope, targets = target_index, self.context.plan.envelope, self.plan.targets
        part = self.plan.delivery_id_part + (f"/fallback{target_index}" if target_index else "")
        delivery = DeliveryState(
            self.context,
            derive_delivery_id(envelope.agent_id, envelope.envelope_id, part),
            targets[target_index],
            self.content,
            fallback_channels=[target.channel for target in targets[target_index + 1 :]],
            may_send_locally=self.options.may_send_locally
            and len(targets) == 1
            and targets[0].dedup_window_seconds > 0,
        )
        delivery.add_timeline_entry(Status.ROUTING, reason)
        self.deliveries.append(delivery)
        return delivery

    def _find_timed_fallback(self) -> tuple[int, float | None]:
        """Return the index of the next timed fallback and when it starts. The time is None if there is none."""
        for index, target in enumerate(self.plan.targets):
            if index > self._target_index and (delay_seconds := target.start_after_seconds) is not None:
                earliest_start = self._created_at + min(delay_seconds, MIN_FIRST_TARGET_SECONDS)
                due_at = max(self.options.timer_started_at + delay_seconds, earliest_start)
                return index, due_at + sum(delivery.held_seconds for delivery in self.deliveries)
        return self._target_index, None

    async def _wait_for_fallback_or_operator(self, timed_index: int, fallback_at: float | None) -> DeliveryState | None:
        """Wait for an operator or until `fallback_at`, where either applies. Return the delivery to run next."""
        context, owner, failed = self.context, self.owner, self._get_failed_delivery()
        has_failed = not self.successful_delivery and failed.status in (Status.DEAD, Status.UNKNOWN)
        if has_failed and owner.needs_operator(self, failed) and not is_past_deadline(fallback_at):
            await context.thread.release_channel()
            code = failed.last_outcome.code if failed.last_outcome else ""
            self._open_intervention(Intervention(failed.status, failed.target.channel, code, failed.detail))
            deadline = None if self._is_stopped() else fallback_at
            await context.wait_until(lambda: self._get_resolution() or not owner.needs_operator(self, failed), deadline)
            if (resolution := self._close_intervention()) and resolution.action == Action.REPLAY:
                await self._prepare_replay(failed, resolution)
                return failed
            if resolution:
                failed.mark_delivered(f"confirmed by {resolution.person}")
            elif self._is_stopped() and owner.needs_operator(self, failed):
                return await self._wait_for_fallback_or_operator(timed_index, None)
        if fallback_at is None:
            return None
        if self.successful_delivery:
            await context.thread.release_channel(self.plan.targets[0].channel)
        if await context.wait_until(lambda: self._is_stopped() or owner.is_acknowledged(), fallback_at):
            return None
        delay_seconds = self.plan.targets[timed_index].start_after_seconds
        return self._add_delivery(timed_index, f"fallback: not acknowledged within {delay_seconds:g} s")

    def _open_intervention(self, intervention: Intervention) -> None:
        self.intervention = intervention
        self.interventions.open(intervention)

    def _get_resolution(self) -> DecisionClaims | None:
        return self.intervention.resolution if self.intervention else None

    def _close_intervention(self) -> DecisionClaims | None:
        resolution = self._get_resolution()
        self.interventions.close(self.intervention)
        self.intervention = None
        return resolution

    async def _prepare_replay(self, delivery: DeliveryState, resolution: DecisionClaims) -> None:
        context = self.context
        reroute_input = RerouteInput(delivery.target, self.plan.person, resolution.channel, resolution.to)
        target = await context.scheduler.execute_local_activity(names.REROUTE, reroute_input, DeliveryTarget)
        if target.channel != delivery.target.channel:
            await context.thread.release_channel(delivery.target.channel)
            await context.thread.add_channel(target.channel)
        delivery.prepare_replay(target)
        is_out_of_order = context.plan.ordered and not context.thread.holds_position(target.channel)
        delivery.add_timeline_entry(Status.ROUTING, "replayed, out of order" if is_out_of_order else "replayed")
